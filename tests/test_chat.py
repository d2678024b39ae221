import json
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest

import rustingbrain as rb
from tests.tokenizer_toys import (
    CHATML,
    INSTRUCTIONS,
    OPENS_THOUGHT,
    SYSTEM_LAST,
    THINKING,
    WITH_START,
    byte_level,
    sentencepiece,
    written,
)
from tests.toys import DENSE
from tests.tuning import shown, talk

TALK = talk("The cat", "sat", "and then", "a mat 👍🏽")


@pytest.fixture
def make(tmp_path):
    return lambda template, inner=None: rb.Tokenizer.load(
        written(tmp_path, inner or byte_level(start=True), chat_template=template)
    )


def learnt(tokenizer, messages):
    """The text of each stretch of the mask, once it is known that each follows the very ids that would generate it."""
    ids, is_assistant = tokenizer.chat_example(messages)
    np.testing.assert_array_equal(ids, tokenizer.encode_chat(messages, add_generation_prompt=False))
    stretches = [list(places) for on, places in groupby(range(len(ids)), is_assistant.__getitem__) if on]
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    for turn, places in zip(turns, stretches, strict=True):
        np.testing.assert_array_equal(ids[: places[0]], tokenizer.encode_chat(messages[:turn]))
    return [tokenizer.decode(ids[places]) for places in stretches]


@pytest.mark.parametrize("template", [CHATML, WITH_START, CHATML + "{{ '' if add_generation_prompt else eos_token }}"])
def test_the_mask_is_every_answer_with_its_end_marker_and_no_header(make, template):
    messages = [{"role": "system", "content": "sat"}, *TALK, {"role": "user", "content": "sat"}]
    assert learnt(make(template), messages) == ["sat<|im_end|>", "a mat 👍🏽<|im_end|>"]


@pytest.mark.parametrize("legacy", [True, False])
def test_a_template_without_headers_on_sentencepiece(make, legacy):
    assert learnt(make(INSTRUCTIONS, sentencepiece(legacy)), TALK) == ["sat</s>", "a mat 👍🏽</s>"]


def test_answers_that_are_empty_padded_or_quote_the_marker(make):
    messages = talk("<|im_start|>assistant\n", "", "b", "  sat \n", "c", "a <|im_end|> b")
    assert learnt(make(WITH_START), messages) == ["<|im_end|>", "sat<|im_end|>", "a <|im_end|> b<|im_end|>"]


def as_generated(tokenizer, messages):
    """What each example teaches, once it is known to follow the ids of that answer's own prompt."""
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    answers = []
    for turn, (ids, is_answer) in zip(turns, tokenizer.chat_examples(messages), strict=True):
        prompt = tokenizer.encode_chat(messages[:turn])
        np.testing.assert_array_equal(ids[~is_answer], prompt)
        answers.append(tokenizer.decode(ids).removeprefix(tokenizer.decode(prompt)))
    return answers


def test_a_template_that_rewrites_earlier_answers_gives_an_example_for_each(make):
    messages = talk("a", "<think>\nold</think>sat", "b", "mat")
    messages[-1]["reasoning_content"] = "new"
    wanted = ["<think>\nold</think>sat<|im_end|>", "<think>new</think>mat<|im_end|>"]
    assert as_generated(make(THINKING), messages) == wanted
    with pytest.raises(ValueError, match="call chat_examples"):
        make(THINKING).chat_example(messages)


def test_a_thought_that_the_prompt_opens_is_written_and_closed(make):
    messages = talk("a", "<think>\nold\n</think>\n\nsat", "b", "mat", "c", "cat", "d", "so</think>dog")
    messages[3]["reasoning"] = "new"
    wanted = ["old\n</think>\n\nsat", "new\n</think>\n\nmat", "\n</think>\n\ncat", "so</think>dog"]
    assert as_generated(make(OPENS_THOUGHT), messages) == [text + "<|im_end|>" for text in wanted]


@pytest.mark.parametrize("legacy", [True, False])
def test_a_system_message_that_moves_to_the_last_question(make, legacy):
    tokenizer, messages = make(SYSTEM_LAST, sentencepiece(legacy)), [{"role": "system", "content": "sit"}, *TALK]
    assert as_generated(tokenizer, messages) == [" sat</s>", " a mat 👍🏽</s>"]
    assert all("sit" in text for text in shown(tokenizer, {"messages": messages}))


def test_a_template_that_closes_with_plain_text_is_trained_to_stop(make):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }} END\n{% endfor %}" + (
        "{{ 'assistant:' if add_generation_prompt else '' }}"
    )
    assert as_generated(make(plain), TALK) == [" sat</s>", " a mat 👍🏽</s>"]


def test_a_closing_token_that_is_not_marked_special_ends_an_answer(make):
    inner = sentencepiece()
    inner.add_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = make(CHATML, inner).for_chat()
    ids, is_answer = tokenizer.chat_example(TALK[:2])
    assert ids[is_answer][-1] == inner.token_to_id("<|im_end|>") in tokenizer.end_ids


def test_an_end_token_marked_as_normalized_is_learnt_and_saved(make, tmp_path):
    tokenizer = make(INSTRUCTIONS, sentencepiece(normalized=True))
    ids, is_answer = tokenizer.chat_example(talk("The cat", "sat."))
    assert (ids[0], ids[is_answer][-1]) == (1, 2)
    tokenizer.save(tmp_path)
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["eos_token"] == "</s>"
    assert rb.Tokenizer.load(tmp_path).end_ids == (2,)


@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize(
    "pair", [("Answer: ", "Paris"), ("foo(", ")"), ("The c", "at sat"), ("The", " cat"), ("a", "\n")]
)
def test_a_completion_decodes_to_the_joined_text(make, legacy, pair):
    tokenizer = make(None, sentencepiece(legacy))
    assert shown(tokenizer, {"prompt": pair[0], "completion": pair[1]}) == ["<s> {}[{}</s>]".format(*pair)]


def test_the_template_for_tools_is_taken_when_there_are_tools(tmp_path):
    folder = written(tmp_path, byte_level())
    (folder / "additional_chat_templates").mkdir()
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0] }}")
    tokenizer = rb.Tokenizer.load(folder)
    assert [tokenizer.decode(tokenizer.encode_chat(TALK, tools=x)) for x in (None, ["saw"])] == ["plain", "saw"]


def test_a_template_whose_prompt_is_not_in_its_history_is_refused(make):
    tokenizer = make(CHATML.replace("assistant\\n'", "bot\\n'"))
    with pytest.raises(ValueError, match=r"message 2 .* would not match generation"):
        tokenizer.chat_example(TALK)


def test_the_start_token_comes_once(make):
    tokenizer = make(WITH_START)
    (start,) = tokenizer.start_ids
    default = make(None).for_chat()
    prompts = tokenizer.encode_prompt("The"), tokenizer.encode_prompt("<s>The"), tokenizer.encode_prompt("")
    for ids in (*prompts, tokenizer.encode_chat(TALK), tokenizer.chat_example(TALK)[0], default.encode_chat(TALK)):
        assert np.flatnonzero(ids == start).tolist() == [0]
    assert start not in tokenizer.encode("The")
    assert start not in make(None, byte_level()).encode_prompt("The")


@pytest.mark.parametrize(("kind", "end"), [("bpe", "<|endoftext|>"), ("byte", "\x04")])
def test_the_default_template(kind, end, story, tmp_path):
    plain = rb.Tokenizer.bpe([story], 300) if kind == "bpe" else rb.Tokenizer.byte()
    plain.for_chat().save(tmp_path)
    tokenizer = rb.Tokenizer.load(tmp_path)
    assert tokenizer.decode(tokenizer.encode_chat(TALK[:3])) == (
        f"User:\nThe cat\nAssistant:\nsat{end}\nUser:\nand then\nAssistant:\n"
    )
    assert learnt(tokenizer, TALK) == [f"sat{end}", f"a mat 👍🏽{end}"]
    assert tokenizer.decode(tokenizer.end_ids) == end
    with pytest.raises(ValueError, match="no chat template"):
        plain.encode_chat(TALK)


def test_a_tokenizer_that_cannot_end_an_answer_is_refused():
    with pytest.raises(ValueError, match="no end token"):
        rb.Tokenizer.char(["abc"]).for_chat()


def test_every_end_token_is_known_and_survives_saving(tmp_path):
    inner = byte_level()
    extra = {str(inner.get_vocab_size()): {"content": "<think>", "special": False}}
    folder = written(tmp_path / "a", inner, eos_token={"content": "</s>"}, added_tokens_decoder=extra)
    (folder / "config.json").write_text('{"eos_token_id": 5}')
    (folder / "generation_config.json").write_text('{"eos_token_id": [6, 99999], "top_k": 7}')
    (folder / "chat_template.jinja").write_bytes(("\ufeff{# a comment #}\r\n" + CHATML).encode())
    lm = rb.TransformerLm(replace(DENSE, vocab_size=400), "numpy")
    lm.tokenizer = rb.Tokenizer.load(folder).for_chat()
    lm.save(tmp_path / "b")
    tokenizer = rb.load(tmp_path / "b", "numpy").tokenizer
    assert set(tokenizer.end_ids) == {5, 6, inner.token_to_id("</s>"), inner.token_to_id("<|im_end|>")}
    assert tokenizer.encode("<think>").tolist() == [inner.get_vocab_size()]
    assert tokenizer.decode(tokenizer.encode_chat(TALK)).startswith("<|im_start|>user")
    assert json.loads((tmp_path / "b/generation_config.json").read_text())["top_k"] == 7


def test_the_helpers_that_templates_use(make):
    template = (
        "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
        "{{ strftime_now('%%') }}{{ tools is none }}{{ enable_thinking }}"
    )
    tokenizer = make([{"name": "tool_use", "template": "no"}, {"name": "default", "template": template}])
    ids = tokenizer.encode_chat([{"role": "user", "content": "é<", "name": None}, *TALK], enable_thinking=False)
    assert tokenizer.decode(ids) == '{"role": "user", "content": "é<"}%TrueFalse'


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ 'a' * 1000 * 1000 * 1000 }}", "too large"),
        ("{{ 9 ** 99 }}", "too large"),
        ("{% for %}", "Expected an expression"),
        (INSTRUCTIONS, "Only user and assistant"),
    ],
)
def test_a_template_runs_in_a_sandbox_and_fails_clearly(make, template, reason):
    with pytest.raises(ValueError, match=f"chat template fails.*{reason}"):
        make(template).encode_chat([{"role": "system", "content": "a"}])


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ("Hello", "must be a list"),
        ([], "must be a list"),
        (["Hello"], "Message 1 must be like"),
        ([TALK[0], {"role": "cat", "content": "a"}], "Message 2 has the role 'cat'"),
        ([TALK[0], {"role": "assistant", "content": None}], "Message 2 needs text"),
        (talk("a", "\ud83d"), "half of a character"),
        (TALK[:1], "no message of the assistant"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "needs text.*image_url"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{a"}]}], "calls f .* not JSON"),
    ],
)
def test_bad_messages(make, messages, reason):
    with pytest.raises(ValueError, match=reason):
        make(CHATML).chat_example(messages)

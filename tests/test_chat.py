import json
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest

import rustingbrain as rb
from tests.tokenizer_toys import CHATML, INSTRUCTIONS, THINKING, WITH_START, byte_level, sentencepiece, written
from tests.toys import DENSE


def talk(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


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


def test_a_template_that_rewrites_earlier_answers(make):
    messages = talk("a", "<think>old</think>sat", "b", "mat")
    messages[-1]["reasoning_content"] = "new"
    assert learnt(make(THINKING), messages) == ["sat<|im_end|>", "<think>new</think>mat<|im_end|>"]


def test_a_template_whose_prompt_is_not_in_its_history_is_refused(make):
    tokenizer = make(CHATML.replace("assistant\\n'", "assistant\\n<think>'"))
    assert tokenizer.decode(tokenizer.encode_chat(TALK[:1])).endswith("<think>")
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
        ([TALK[0], {"role": "gpt", "content": "a"}], "Message 2 has the role 'gpt'"),
        ([TALK[0], {"role": "assistant", "content": None}], "Message 2 needs text"),
        (talk("a", "\ud83d"), "Message 2 holds half of a surrogate pair"),
        (TALK[:1], "no message of the assistant"),
        (TALK[1:], "starts with the assistant"),
    ],
)
def test_bad_messages(make, messages, reason):
    with pytest.raises(ValueError, match=reason):
        make(CHATML).chat_example(messages)

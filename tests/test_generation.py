import io
import json
from dataclasses import replace

import numpy as np
import pytest
import tokenizers

import rustingbrain as rb
from rustingbrain import nn
from rustingbrain.backends.operands import BANNED, BFLOAT16, SEEN, Sampling
from rustingbrain.inference.text import TextStream
from rustingbrain.models.transformer import Block
from tests.toys import DENSE, MOE, OPTIONS, SCRIPTS, with_lively_weights

ALPHABET = "abcdefghijklmnopqrstuvwxyz "
PROMPTS = ["a", "a much longer prompt than that", "ab", "middling"]


def model(config=DENSE, backend="cpu", precision="float32", quantize=None, **options):
    weights = with_lively_weights(rb.TransformerLm(config, "numpy", **options)).state_dict()
    lm = rb.TransformerLm(config, backend, precision, weights=lambda x, _: weights[x], quantize=quantize, **options)
    lm.tokenizer = rb.Tokenizer.char([ALPHABET])
    return lm


def by_whole_passes(lm, prompt):
    ids = lm.tokenizer.encode(prompt).tolist()
    while len(ids) <= lm.config.max_seq_len:
        ids.append(lm.logits([ids])[0, -1, : len(ALPHABET)].argmax())
    return lm.tokenizer.decode(ids)[len(prompt) :]


def assert_cached_as_whole(lm, prompt="once upon"):
    wanted = by_whole_passes(lm, prompt)
    assert lm.generate(prompt, len(wanted), temperature=0) == wanted


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("name", ["dense", "untied, wide heads", "bias, window", "moe, qk norm"])
@pytest.mark.parametrize(("prompt", "quantize"), [("a", None), ("ab", "int8"), ("once upon", None)])
def test_the_cache_gives_what_whole_passes_give(name, backend, prompt, quantize):
    assert_cached_as_whole(model(OPTIONS[name][0], backend, quantize=quantize), prompt)


@pytest.mark.parametrize("config", [DENSE, OPTIONS["moe, qk norm"][0]], ids=["dense", "moe"])
def test_the_cpu_runs_the_layers_python_for_one_step_only(config, monkeypatch):
    calls, call = [], Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    assert len(model(config, precision="auto").generate("once", 20)) == 20
    assert len(calls) == 2 * config.n_layers  # the prompt, and the step that is recorded


@pytest.mark.parametrize(("rank", "precision"), [(4, "float32"), (3, "bfloat16")])
def test_an_adapter_takes_part_in_every_step(rank, precision, monkeypatch):
    """An odd rank in bfloat16 has no kernel, which the recording must notice."""
    lm = model(precision=precision)
    lm.add_adapter(rank)
    replayed = with_lively_weights(lm).generate("once", 20, temperature=0)
    monkeypatch.setattr(type(lm.backend), "replayable", False)
    assert replayed == lm.generate("once", 20, temperature=0)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_generation_keeps_no_second_copy_of_narrow_weights(quantize):
    lm = rb.TransformerLm(MOE, "cpu", "bfloat16", weights=lambda _, shape: np.ones(shape, BFLOAT16), quantize=quantize)
    lm.tokenizer = rb.Tokenizer.char([ALPHABET])
    for _ in range(3):
        lm.generate(PROMPTS, 2)
    assert not any(parameter.weight.layouts for parameter in lm.parameters().values())


class ArrayBlock(Block):
    def __call__(self, residual, branch, positions):
        residual, branch = super().__call__(residual, branch, positions)
        return residual, nn.op(lambda xp, x: xp.tanh(x), None)(branch)


def test_code_of_the_users_own_runs_in_every_step():
    assert_cached_as_whole(model(block=ArrayBlock))

    lm = model()
    ffn = lm.layers[0].ffn
    ffn.down = lambda x, down=ffn.down: nn.Tensor(-down(x).data, x.run)
    assert_cached_as_whole(lm)

    class Replaced(type(lm.backend)):
        def swiglu(self, gate_up, row_scale=None):
            return np.tanh(super().swiglu(gate_up, row_scale))

    assert_cached_as_whole(model(backend=Replaced()))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_generation_follows_new_weights(precision):
    lm = model(precision=precision)
    before = lm.generate("once", 20, temperature=0)
    rb.Trainer(lm, rb.SGD(lr=3.0)).step([[1, 2, 3]], [[4, 5, 6]])
    weights = lm.state_dict()
    fresh = rb.TransformerLm(DENSE, "cpu", precision, weights=lambda name, _: weights[name])
    fresh.tokenizer = lm.tokenizer
    assert before != lm.generate("once", 20, temperature=0) == fresh.generate("once", 20, temperature=0)


@pytest.mark.parametrize(
    ("config", "precision", "quantize"),
    [(DENSE, "float32", None), (DENSE, "bfloat16", "int8"), (MOE, "bfloat16", None)],
)
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_prompt_gives_the_same_text_in_a_batch_also_past_max_seq_len(temperature, config, precision, quantize):
    lm, options = (
        model(config, "cpu", precision, quantize),
        dict(temperature=temperature, repetition_penalty=1.2, seed=1),
    )
    alone = [lm.generate(prompt, 70, **options) for prompt in PROMPTS]
    assert lm.generate(PROMPTS, 70, **options) == alone
    assert [len(text) for text in alone] == [70] * 4  # so no id without a token was drawn


def test_sequences_that_end_early_leave_the_others_as_they_were():
    lm = model(replace(DENSE, max_seq_len=200))
    prompts = [ALPHABET[i:] * (1 + i % 5) for i in range(12)]
    whole = lm.generate(prompts, 60, seed=0, repetition_penalty=1.3)
    stopped = lm.generate(prompts, 60, seed=0, repetition_penalty=1.3, stop="e")
    assert stopped == [text.partition("e")[0] for text in whole]
    assert sorted(map(len, stopped))[5] + 10 < min(max(map(len, stopped)), 60)


def test_samples_differ_unless_seeded():
    lm = model()
    assert len({*lm.generate(["a"] * 40, 20, seed=0), lm.generate("a", 20), lm.generate("a", 20)}) == 42
    assert (lm.generate([]), lm.generate("a", 0)) == ([], "")


def test_generation_stops_at_the_end_token(tmp_path):
    files = [tmp_path / f"{i}.txt" for i in range(40)]
    for file in files:
        file.write_text("one two three")
    lm = rb.TransformerLm(replace(DENSE, vocab_size=300), "cpu")
    lm.fit(files, 60, val_fraction=0, progress=False)
    assert lm.generate(["one", "one two"], temperature=0) == [" two three", " three"]


def test_every_end_token_of_config_and_tokenizer_ends_it(tmp_path):
    lm = model()
    whole = lm.generate(PROMPTS, 25, seed=0)
    lm.save(tmp_path)
    ends = whole[0][3], whole[1][5]
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [int(lm.tokenizer.encode(ends[0])[0])]})
    )
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": ends[1]}))
    found = rb.load(tmp_path, "cpu", "float32").generate(PROMPTS, 25, seed=0)
    assert ends[0] != ends[1] and found == [text.partition(ends[0])[0].partition(ends[1])[0] for text in whole]


def pieces_of(decode, ids, prompt=(), stops=()):
    stream = TextStream(decode, prompt, stops)
    return [stream.add(token) for token in ids if not stream.stopped] + [stream.finish()]


def sentencepiece():
    """As Llama 2 has it: a space is part of the next token and dropped at the start, and the rest is bytes."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256, "t": 257, "▁t": 258}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "t")], byte_fallback=True))
    inner.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = tokenizers.decoders
    inner.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return rb.Tokenizer(inner)


@pytest.mark.parametrize("tokenizer", [rb.Tokenizer.byte(), sentencepiece()], ids=["bytes", "sentencepiece"])
@pytest.mark.parametrize("text", [*SCRIPTS.values(), " t  t", "a\ufffd\ufffdb\ufffd"])
def test_pieces_break_no_character_and_drop_no_space(tokenizer, text):
    pieces = pieces_of(tokenizer.decode, tokenizer.encode(text).tolist(), tokenizer.encode("é😀").tolist())
    assert "".join(pieces) == text and len(pieces[-1]) <= 1


@pytest.mark.parametrize("tokenizer", [rb.Tokenizer.byte(), sentencepiece()], ids=["bytes", "sentencepiece"])
def test_a_broken_character_costs_only_itself(tokenizer):
    prompt, (*cut, _), whole = (tokenizer.encode(text).tolist() for text in ("a 語語語", "語", "語t"))
    assert "".join(pieces_of(tokenizer.decode, cut, prompt)) == "\ufffd"
    assert "".join(pieces_of(tokenizer.decode, whole[:3] + cut + whole, prompt)) == "語\ufffd語t"


def test_a_text_says_why_it_ends_and_counts_its_tokens(run, tmp_path):
    lm = model()
    cut = lm.generate("once", 9, temperature=0)
    assert vars(cut) == {"finish_reason": "length", "prompt_tokens": 4, "completion_tokens": 9}
    stopped = {"finish_reason": "stop", "prompt_tokens": 4, "completion_tokens": cut.index(cut[-1]) + 1}
    stream = lm.stream("once", 9, temperature=0, stop=cut[-1])
    assert "".join(stream) == stream.completion and vars(stream.completion) == stopped
    lm.save(tmp_path)
    command = "generate", tmp_path, "once", "--max-new-tokens", 9
    assert json.loads(run(*command, "--json").out).items() > vars(cut).items()
    assert "Cut off after 9 tokens" in run(*command).err
    lm.tokenizer.end_ids = ((ALPHABET.index(cut[-1]) + 1) % len(ALPHABET),)  # the space sorts first
    assert vars(lm.generate(["once"], 9, temperature=0)[0]) == stopped


def test_chat_takes_the_templates_variables_and_a_list_of_conversations():
    lm = model(replace(DENSE, vocab_size=256))
    lm.tokenizer = rb.Tokenizer.byte()
    template = (
        "{{ messages[0].content }}{{ tools | join if tools else '' }}{{ mood }}{{ 'x' * (enable_thinking is false) }}"
    )
    lm.tokenizer = lm.tokenizer.for_chat(template)
    chats = [[{"role": "user", "content": text}] for text in ("once", "a")]
    options = dict(tools=[" up"], mood="o", enable_thinking=False, temperature=0)
    wanted = lm.generate(["once upox", "a upox"], 9, temperature=0)
    assert lm.chat(chats, 9, **options) == wanted
    assert (
        "".join(lm.stream(chats[1], 9, **options))
        == "".join(rb.Conversation(lm, None, 9, **options).say("a"))
        == wanted[1]
    )
    with pytest.raises(TypeError, match="temprature"):
        lm.chat(chats[0], temprature=0)
    with pytest.warns(UserWarning, match="does not write documents"):
        lm.chat(chats[0], 1, documents=["a"])


def test_stop_strings_are_matched_as_text():
    words = ["one", " t", "wo th", "ree", " four"]

    def pieces(*stops):
        return pieces_of(lambda ids: "".join(words[i] for i in ids), range(5), stops=stops)

    assert pieces("o thr") == ["one", " t", "w", "", ""]
    assert pieces("hr", "two three!", "four and") == ["one", " ", "", "two t", ""]
    assert pieces("two three!", "four and") == ["one", " ", "", "", "two three ", "four"]


def test_streams_join_to_the_text_and_do_not_disturb_each_other():
    lm = with_lively_weights(rb.TransformerLm(replace(DENSE, vocab_size=256), "cpu"))
    lm.tokenizer = rb.Tokenizer.byte()
    streams, texts = [lm.stream("é", 60, seed=seed) for seed in range(3)], [""] * 3
    for _ in range(61):
        texts = [text + next(stream, "") for text, stream in zip(texts, streams, strict=True)]
    assert texts == [lm.generate("é", 60, seed=seed) for seed in range(3)]


def drawn(backend, logits, marks, sampling, n):
    marks, tokens = np.tile(np.int8(marks), (n, 1)), np.zeros(n, np.int32)
    shares = (np.arange(n, dtype=np.float32) + 0.5) / n
    rb.get_backend(backend).sample(np.tile(np.float32(logits), (n, 1)), marks, shares, sampling, tokens)
    return np.bincount(tokens, minlength=len(logits)) / n


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [2, 10, 3, 5]),
        (dict(temperature=0.5), [4, 100, 9, 25]),
        (dict(top_k=2), [0, 10, 0, 5]),
        (dict(top_p=0.8), [0, 10, 3, 5]),
        (dict(top_k=3, top_p=0.8), [0, 10, 0, 5]),
        (dict(min_p=0.25), [0, 10, 3, 5]),
        (dict(min_p=1), [0, 1, 0, 0]),
        (dict(top_p=1e-20), [0, 1, 0, 0]),
        (dict(temperature=1e-320), [0, 1, 0, 0]),
        (dict(temperature=1e300, top_k=2), [0, 1, 0, 1]),
        (dict(repetition_penalty=2), [1, 4 * 2.5**0.5, 3, 5]),
    ],
    ids=str,
)
def test_sampling_follows_its_distribution(backend, settings, weights):
    logits, marks = np.log(np.array([2, 10, 3, 5, 99]) / 4), [SEEN, SEEN, 0, 0, BANNED]
    shares = drawn(backend, logits, marks, Sampling(**{"temperature": 1} | settings), 1000)
    np.testing.assert_allclose(shares, np.array([*weights, 0]) / sum(weights), atol=2e-3)


def test_the_repetition_penalty_counts_a_token_once_however_often_it_came():
    lm = model()
    ids = lm.tokenizer.encode("aaaa bbbb").tolist()
    while len(ids) < 32:
        logits, seen = lm.logits([ids])[0, -1, : len(ALPHABET)], list(set(ids))
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 1.5, logits[seen] * 1.5)
        ids.append(logits.argmax())
    text = lm.generate("aaaa bbbb", 23, temperature=0, repetition_penalty=1.5)
    assert lm.tokenizer.decode(ids[9:]) == text != lm.generate("aaaa bbbb", 23, temperature=0)


@pytest.fixture
def assistant():
    lm = with_lively_weights(rb.TransformerLm(replace(DENSE, vocab_size=256, max_seq_len=100), "cpu"))
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"
    lm.tokenizer = rb.Tokenizer.byte().for_chat(template)
    return lm


def test_chat_continues_the_template(assistant):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    answer = assistant.generate("s:Be brief;u:Hi;a:", 9, seed=0)
    assert assistant.chat(messages, 9, seed=0) == "".join(assistant.stream(messages, 9, seed=0)) == answer != ""
    with pytest.raises(ValueError, match="call chat"):
        assistant.generate(messages)
    with pytest.raises(ValueError, match="no chat template"):
        rb.Conversation(model())


def test_a_conversation_forgets_its_earliest_exchanges_only(assistant):
    conversation, question = rb.Conversation(assistant, "S", 4, seed=0), "q" * 25
    first, second, third = ("".join(conversation.say(f"{question}{i}")) for i in range(3))
    assert second == assistant.generate(f"s:S;u:{question}0;a:{first};u:{question}1;a:", 4, seed=0)
    assert third == assistant.generate(f"s:S;u:{question}1;a:{second};u:{question}2;a:", 4, seed=0)
    with pytest.raises(ValueError, match="max_seq_len"):
        list(conversation.say("q" * 100))
    assert len(conversation.messages) == 6


def test_the_command_holds_a_conversation(assistant, run, monkeypatch):
    assistant.save("model")
    conversation = rb.Conversation(rb.load("model", quantize="int8"), "S", 5, seed=0)
    answers = ["".join(conversation.say(line)) for line in ("one", "two")]
    command = "generate", "model", "--chat", "--system", "S", "--max-new-tokens", 5, "--seed", 0, "--quantize", "int8"
    monkeypatch.setattr("sys.stdin", io.StringIO("one\r\n\ntwo\n"))
    report = json.loads(run(*command, "--json").out)
    assert report["messages"] == conversation.messages and report["answers"][1] == vars(conversation.completion)
    assert json.loads(run(*command, "one", "--json").out)["text"] == answers[0]
    assert "Give a PROMPT" in run("generate", "model", code=1).err


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ("a" * 33, {}, "max_seq_len"),
        ("A", {}, "'A'"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"min_p": 2}, "min_p"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"repetition_penalty": 1e-9}, "repetition_penalty"),
        ("a", {"stop": ["b", ""]}, "stop"),
        ("a", {"stop": 5}, "stop"),
    ],
)
def test_bad_requests_are_refused_before_the_first_piece(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        model(backend="numpy").stream(prompt, **options)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_damaged_weights_are_reported(quantize):
    weights = model().state_dict()
    weights["layers.1.ffn.down.weight"][3, 5] = np.nan
    lm = rb.TransformerLm(DENSE, "cpu", weights=lambda name, _: weights[name], quantize=quantize)
    lm.tokenizer = rb.Tokenizer.char([ALPHABET])
    with pytest.raises(ValueError, match="not finite"):
        lm.generate("abc")

from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.inference.sampling import Sampling
from tests.toys import DENSE, OPTIONS, with_lively_weights

ALPHABET = "abcdefghijklmnopqrstuvwxyz "


def model(config=DENSE, backend="cpu"):
    lm = with_lively_weights(rb.TransformerLm(config, backend, "float32"))
    lm.tokenizer = rb.Tokenizer.char([ALPHABET])
    return lm


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("name", ["dense", "untied, wide heads", "window", "moe, qk norm"])
@pytest.mark.parametrize("prompt", ["a", "once upon"])
def test_the_cache_gives_what_whole_passes_give(name, backend, prompt):
    lm = model(OPTIONS[name][0], backend)
    ids = lm.tokenizer.encode(prompt).tolist()
    while len(ids) <= lm.config.max_seq_len:
        ids.append(lm.logits([ids])[0, -1, : len(ALPHABET)].argmax())
    assert prompt + lm.generate(prompt, len(ids) - len(prompt), temperature=0) == lm.tokenizer.decode(ids)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_prompt_gives_the_same_text_in_a_batch_also_past_max_seq_len(temperature):
    lm, prompts = model(), ["a", "a much longer prompt than that", "middling"]
    alone = [lm.generate(prompt, 70, temperature=temperature, seed=1) for prompt in prompts]
    assert lm.generate(prompts, 70, temperature=temperature, seed=1) == alone
    assert [len(text) for text in alone] == [70] * 3  # so no id without a token was drawn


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


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(temperature=0.5), np.array([1, 25, 2.25, 6.25]) / 34.5),
        (Sampling(top_k=2), [0, 2 / 3, 0, 1 / 3]),
        (Sampling(top_p=0.8), [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        (Sampling(temperature=1e-320), [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_its_distribution(sampling, shares):
    rng, logits = np.random.default_rng(0), np.log(np.array([0.1, 0.5, 0.15, 0.25], np.float32))
    counts = np.bincount([sampling.pick(logits, rng) for _ in range(4000)], minlength=4)
    np.testing.assert_allclose(counts / 4000, shares, rtol=0.2)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [("", {}, "empty"), ("a" * 33, {}, "max_seq_len"), ("A", {}, "'A'"), ("a", {"temperature": -1}, "temperature")],
)
def test_bad_requests_are_refused(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        model(backend="numpy").generate(prompt, **options)

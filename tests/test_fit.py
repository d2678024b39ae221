import math
from dataclasses import replace

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing

import rustingbrain as rb
from rustingbrain import nn
from rustingbrain.data.corpus.prepare import Corpus
from tests.toys import DENSE, MOE


@pytest.mark.parametrize("config", [replace(DENSE, vocab_size=500), MOE], ids=["bpe dense", "char moe"])
def test_fit_learns_with_the_defaults(config, corpus, story, tmp_path):
    lm = rb.TransformerLm(config)
    history = lm.fit(corpus, steps=150, progress=False)
    assert (history.steps, history.tokens, list(history.val_losses)) == (150, 150 * 8 * 32, list(range(15, 151, 15)))
    assert history.val_loss < 0.6 * history.losses[0]
    assert set(lm.generate("The cat", 20, temperature=0).replace(".", "").split()[:-1]) <= set(story.split())
    (tmp_path / "end.txt").write_text(story[-int(len(story) * 0.05) :])
    assert lm.evaluate(tmp_path / "end.txt")["loss"] == pytest.approx(history.val_loss, abs=1e-6)


def test_held_out_text_reaches_neither_the_tokenizer_nor_the_weights(corpus, story):
    results = []
    for ending in ("zebra ", "koala "):
        corpus.write_text(story[:9000] + ending * 150)
        lm = rb.TransformerLm(replace(DENSE, vocab_size=500), "cpu")
        lm.fit(corpus, steps=30, val_fraction=0.1, progress=False)
        results.append((lm.tokenizer.inner.get_vocab(), lm.state_dict()))
    np.testing.assert_equal(*results)


def test_evaluate_on_a_model_that_knows_nothing(tmp_path):
    lm = rb.TransformerLm(replace(DENSE, vocab_size=256), "cpu")
    lm.tokenizer = rb.Tokenizer.byte()
    lm.load_state_dict({name: np.zeros_like(value) for name, value in lm.state_dict().items()})
    (tmp_path / "a.txt").write_text("é" * 50, "utf-8")
    wanted = {"loss": math.log(256), "perplexity": 256, "bits_per_byte": 8, "tokens": 99, "bytes": 99}
    assert lm.evaluate(tmp_path / "a.txt") == pytest.approx(wanted, rel=1e-5)


def test_documents_begin_with_the_start_token(tmp_path):
    inner = rb.Tokenizer.char("ab\n").inner
    inner.add_special_tokens(["<s>"])
    inner.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    lm = rb.TransformerLm(DENSE, "numpy")
    lm.tokenizer = rb.Tokenizer(inner)
    (text := tmp_path / "a.jsonl").write_text('{"text": "ab"}\n{"text": "b"}\n')
    assert Corpus.read(text, lm.tokenizer, 4, 0).training.tolist() == [3, 1, 2, 0, 3, 2]
    assert [lm.evaluate(text)[name] for name in ("tokens", "bytes")] == [3, 3]


def test_divergence_stops_with_advice(corpus):
    with pytest.raises(rb.DivergedError, match="learning rate below 1e"):
        rb.TransformerLm(DENSE, "cpu").fit(corpus, steps=60, optimizer=rb.SGD(1e30), progress=False)


def test_a_refused_fit_leaves_the_model_as_it_was(corpus):
    lm = rb.TransformerLm(DENSE, "numpy")
    with pytest.raises(ValueError, match=r"256 tokens, more than vocab_size \(61\)"):
        lm.fit(corpus, tokenizer="byte")
    corpus.write_text("short")
    with pytest.raises(ValueError, match="too short"):
        lm.fit(corpus)
    assert lm.tokenizer is None


scaled_tanh = nn.op(
    lambda xp, x, scale: scale * xp.tanh(x),
    lambda xp, dy, x, scale: (dy * scale / xp.cosh(x) ** 2, (dy * xp.tanh(x)).sum(axis=0)),
)


class TanhBlock(nn.Module):
    def __init__(self, config, layer):
        self.norm, self.attention = nn.RmsNorm(config.d_model), nn.Attention(config.d_model, config.heads)
        self.mix, self.scale = nn.Dense(config.d_model, config.d_model, bias=True), nn.Parameter((config.d_model,), 1.0)

    def __call__(self, residual, branch, positions):
        residual, x = self.norm(residual, branch)
        return residual, self.attention(x, positions) + scaled_tanh(self.mix(x), self.scale)


def test_a_users_own_block_trains_saves_and_samples(corpus, tmp_path):
    lm = rb.TransformerLm(DENSE, "cpu", block=TanhBlock)
    history = lm.fit(corpus, steps=100, progress=False)
    assert history.val_loss < 0.6 * history.losses[0]
    assert (lm.state_dict()["layers.0.scale"] != 1).all()
    lm.save(tmp_path / "model")
    with pytest.raises(ValueError, match="block=TanhBlock"):
        rb.load(tmp_path / "model")
    assert rb.load(tmp_path / "model", "cpu", block=TanhBlock).generate("The", seed=0) == lm.generate("The", seed=0)

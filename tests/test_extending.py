"""The examples that extend the library from outside."""

from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from examples.extending import distil, dpo, own_backend, own_block
from tests.toys import DENSE, batch, with_lively_weights


def test_own_block_trains_saves_and_samples(corpus, story, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history, sample = own_block.main(corpus, steps=100)
    assert history.val_loss < 0.5 * history.losses[0]
    assert len(words := sample.replace(".", "").split()) > 10 and set(words) <= set(story.replace(".", "").split())


def test_own_blocks_gradient_is_the_slope_of_its_loss():
    lm = with_lively_weights(
        rb.TransformerLm(replace(DENSE, d_model=16), "numpy", "float64", block=own_block.GeluBlock)
    )
    trainer, weights = rb.Trainer(lm), lm.state_dict()
    gradients = trainer.gradients(*batch(0))

    def loss(name, change):
        lm.load_state_dict(weights | {name: weights[name] + change})
        return trainer.evaluate(*batch(0))

    for name, parameter in lm.parameters().items():
        step = np.random.default_rng(0).normal(0, 1e-6, parameter.shape)
        assert (loss(name, step) - loss(name, -step)) / 2 == pytest.approx((gradients[name] * step).sum(), 1e-4)


def test_own_backend_passes_the_cases_and_its_kernel_is_the_one_that_runs(corpus):
    backend = own_backend.MyBackend()
    (losses, sample), (wanted, wanted_sample) = (own_backend.train(corpus, each, 20) for each in (backend, "cpu"))
    assert backend.calls >= 2 * (20 + 20)  # in each layer, for each step and each generated token
    np.testing.assert_allclose(losses, wanted, atol=1e-3)
    assert sample == wanted_sample
    assert {outcome.passed for outcome in rb.check(backend, "float32") if "swiglu" in outcome.case} == {True}


def test_dpo_raises_the_held_out_preference_accuracy(corpus):
    lm = rb.TransformerLm(replace(DENSE, vocab_size=300, max_seq_len=64), "cpu")
    lm.fit(corpus, 60, progress=False)
    rng, animals = np.random.default_rng(0), ["cat", "dog"]
    others = ["sat", "ran", "under", "mat", "tree", "slept"]
    drawn = [(" ".join(rng.choice(others, 3)), rng.choice(animals), rng.choice(others)) for _ in range(120)]
    pairs = [dict(prompt=prompt, chosen=f" {chosen}", rejected=f" {rejected}") for prompt, chosen, rejected in drawn]
    before = dpo.accuracy(lm, pairs[100:])
    history = dpo.train(lm, pairs[:100], steps=40, lr=3e-3, progress=False)
    assert history.losses[0] == pytest.approx(np.log(2), abs=1e-2)
    assert before < 0.8 and dpo.accuracy(lm, pairs[100:]) == 1


def test_a_student_learns_what_its_teacher_knows_and_the_text_does_not_say(story, corpus):
    teacher = rb.TransformerLm(replace(DENSE, vocab_size=300), "cpu")
    teacher.fit(corpus, 100, progress=False)
    words = sorted(set(story.split()))
    gibberish = [" ".join(np.random.default_rng(i).choice(words, 200)) for i in range(20)]
    student, history = distil.distil(teacher, gibberish, steps=150, progress=False)
    assert student.n_parameters < teacher.n_parameters and history.val_loss < 0.2 * history.losses[0]
    alone = rb.TransformerLm(student.config, "cpu")
    alone.tokenizer = teacher.tokenizer
    alone.fit(gibberish, 150, progress=False)
    assert student.evaluate(corpus)["loss"] < alone.evaluate(corpus)["loss"] - 0.3

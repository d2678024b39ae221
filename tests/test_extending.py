"""The two examples that extend the library from outside."""

from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from examples.extending import own_backend, own_block
from rustingbrain.nn import Pass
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
    (inputs, targets), weights = lm.check_batch(*batch(0)), lm.state_dict()
    gradients = {parameter: np.zeros(parameter.shape) for parameter in lm.parameters().values()}
    run = Pass(lm.backend, lm.dtype, gradients)
    lm.loss(run, inputs, targets, np.empty(targets.size))
    run.backward()

    def loss(name, change):
        lm.load_state_dict(weights | {name: weights[name] + change})
        lm.loss(Pass(lm.backend, lm.dtype), inputs, targets, losses := np.empty(targets.size))
        return losses.sum()

    for name, parameter in lm.parameters().items():
        step = np.random.default_rng(0).normal(0, 1e-6, parameter.shape)
        assert (loss(name, step) - loss(name, -step)) / 2 == pytest.approx((gradients[parameter] * step).sum(), 1e-4)


def test_own_backend_passes_the_cases_and_its_kernel_is_the_one_that_runs(corpus):
    backend = own_backend.MyBackend()
    (losses, sample), (wanted, wanted_sample) = (own_backend.train(corpus, each, 20) for each in (backend, "cpu"))
    assert backend.calls >= 2 * (20 + 20)  # in each layer, for each step and each generated token
    np.testing.assert_allclose(losses, wanted, atol=1e-3)
    assert sample == wanted_sample
    assert {outcome.passed for outcome in rb.check(backend, "float32") if "swiglu" in outcome.case} == {True}

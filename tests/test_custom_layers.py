"""Layers, kernels and weights of the user's own."""

from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain import nn
from rustingbrain.backends.base import NumpyBackend
from rustingbrain.backends.cpu import CpuBackend
from rustingbrain.diagnostics.cases import CASES
from rustingbrain.inference.custom_layers import cache_is_exact
from rustingbrain.models.transformer import Block
from tests.test_generation import PROMPTS, ArrayBlock, assert_cached_as_whole, model
from tests.toys import DENSE


class SameBackend(CpuBackend):
    pass


class OtherLoss(CpuBackend):
    def cross_entropy(self, *arguments):
        super().cross_entropy(*arguments)

    def helper(self):
        pass


class SameBlock(Block):
    def __init__(self, config, layer):
        super().__init__(config, layer)


class DeclaredBlock(Block):
    replayable = True

    def __call__(self, residual, branch, positions):
        residual, x = self.attention_norm(residual, branch)
        return self.ffn_norm(residual, self.attention(x, positions))


class ActivatedBlock(Block):
    replayable = True

    def __call__(self, residual, branch, positions):
        residual, branch = super().__call__(residual, branch, positions)
        return residual, nn.Tensor(branch.run.backend.activate(branch.data, "relu"), branch.run)


@pytest.mark.parametrize(
    ("backend", "block"),
    [(SameBackend, Block), (OtherLoss, Block), (CpuBackend, SameBlock), (CpuBackend, DeclaredBlock)],
)
def test_a_subclass_that_changes_nothing_in_a_step_keeps_replay(backend, block, monkeypatch):
    lm = model(backend=backend(), block=block)
    assert_cached_as_whole(lm)
    calls = []
    call = nn.Attention.__call__
    monkeypatch.setattr(nn.Attention, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    lm.generate("once", 10)
    assert len(calls) == 2 * DENSE.n_layers  # the prefill, and the step that is recorded


def test_a_declared_layer_may_call_a_kernel_that_numpy_computes():
    assert_cached_as_whole(model(block=ActivatedBlock))


@pytest.mark.parametrize("name", ["dense", "embedding", "rms_norm", "swiglu", "cached_attention", "sample"])
@pytest.mark.parametrize("on_instance", [False, True], ids=["subclass", "instance"])
def test_an_override_runs_in_every_step(name, on_instance):
    calls = []

    def counted(backend, *arguments, **options):
        calls.append(1)
        return getattr(CpuBackend, name)(backend, *arguments, **options)

    if on_instance:
        backend = CpuBackend()
        setattr(backend, name, counted.__get__(backend))
    else:
        backend = type("Counting", (CpuBackend,), {name: counted})()
    model(backend=backend).generate("once", 12)
    assert len(calls) >= 12


def mixing(mix):
    class MixingBlock(Block):
        def __call__(self, residual, branch, positions):
            residual, branch = super().__call__(residual, branch, positions)
            rows = nn.op(lambda xp, x: mix(x.reshape(-1, positions.seq_len, x.shape[1])).reshape(x.shape), None)
            return residual, rows(branch)

    return MixingBlock


def shifted(x, by):
    return np.concatenate([np.zeros_like(x[:, :by]), x[:, :-by]], axis=1)


class TwiceBlock(Block):
    """Its two calls would share one place in the cache."""

    def __call__(self, residual, branch, positions):
        return super().__call__(*super().__call__(residual, branch, positions), positions)


MIXERS = {
    "shift": mixing(lambda x: shifted(x, 1)),
    "far shift": mixing(lambda x: x + shifted(x, 11)),
    "weak shift": mixing(lambda x: x + 0.2 * shifted(x, 1)),
    "running sum": mixing(lambda x: x.cumsum(axis=1)),
    "row number": mixing(lambda x: x + np.arange(x.shape[1])[:, None] % 2),
    "attention twice": TwiceBlock,
}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", MIXERS)
def test_a_block_that_mixes_tokens_generates_what_its_logits_say(name, precision):
    lm = model(replace(DENSE, max_seq_len=24), precision=precision, block=MIXERS[name])
    assert not cache_is_exact(lm, 24)
    assert_cached_as_whole(lm)


def test_without_the_cache_a_prompt_gives_the_same_text_in_a_batch_also_past_max_seq_len():
    lm = model(replace(DENSE, max_seq_len=32), block=MIXERS["shift"])
    options = dict(max_new_tokens=40, seed=0, repetition_penalty=1.3, stop="e")
    assert lm.generate(PROMPTS, **options) == [lm.generate(prompt, **options) for prompt in PROMPTS]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("n_layers", [1, 12])
def test_a_block_that_treats_tokens_alone_keeps_the_cache(precision, n_layers):
    config = replace(DENSE, n_layers=n_layers, max_seq_len=64)
    lm = rb.TransformerLm(config, "cpu", precision, block=ArrayBlock)
    assert all(cache_is_exact(lm, length) for length in (2, 9, 10, 64))


def test_a_kernel_that_raises_or_gives_wild_indices_fails_only_its_own_cases():
    class WildRouter(NumpyBackend):
        def route(self, *arguments):
            routing = super().route(*arguments)
            return replace(routing, experts=routing.experts + 1000, tokens=routing.tokens + 1000)

    outcomes = list(rb.check(WildRouter(), "float32"))
    failed = [outcome for outcome in outcomes if not outcome.passed]
    assert len(outcomes) == len(CASES)
    assert any("routing.tokens must be" in outcome.worst for outcome in failed)
    assert all("route" in outcome.case or "expert" in outcome.case for outcome in failed), failed


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_edit_of_a_matrix_in_place_is_refused_with_a_way_that_works(backend, precision):
    lm = model(backend=backend, precision=precision)
    ids = np.arange(16)[None]
    parameter = lm.layers[0].ffn.down.weight
    before = [lm.logits(ids) for _ in range(3)][-1]  # by now its packed copy is cached
    lm.generate("once", 3)
    for view in (parameter.value, parameter.value[0]):
        with pytest.raises(ValueError, match="load_state_dict"):
            view[...] = 0
        with pytest.raises(ValueError, match="load_state_dict"):
            view *= 0
    assert np.array_equal(lm.logits(ids), before)

    halved = parameter.value.copy()
    halved /= 2
    halved[0] = 0
    lm.load_state_dict(lm.state_dict() | {"layers.0.ffn.down.weight": halved})
    weights = lm.state_dict()
    fresh = rb.TransformerLm(DENSE, backend, precision, weights=lambda name, _: weights[name])
    fresh.tokenizer = lm.tokenizer
    assert np.array_equal(parameter.value, halved)
    assert np.array_equal(lm.logits(ids), fresh.logits(ids)) and not np.array_equal(lm.logits(ids), before)
    assert lm.generate("once", 8, temperature=0) == fresh.generate("once", 8, temperature=0)

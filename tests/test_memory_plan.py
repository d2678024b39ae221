"""The plan's choices, and the recomputation that it can ask for."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.backends.cpu import footprint
from rustingbrain.backends.footprint import Footprint
from rustingbrain.nn import Pass
from tests.test_fit import TanhBlock
from tests.toys import DENSE, MOE, batch


def gradients(lm, recompute):
    totals = {parameter: np.zeros(parameter.shape, np.float32) for parameter in lm.parameters().values()}
    inputs, targets = lm.check_batch(*batch(0, 4, 32))
    run = Pass(lm.backend, lm.dtype, totals, np.array([7], np.int32), recompute=recompute)
    tracemalloc.start()
    lm.loss(run, inputs, targets, np.empty(targets.size, np.float32))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    run.backward()
    return list(totals.values()), held


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("config", "options"),
    [(DENSE, {}), (replace(MOE, qk_norm=True), {}), (DENSE, {"block": TanhBlock})],
    ids=["dense", "moe", "own block"],
)
def test_recomputation_gives_the_same_gradients_from_less_memory(config, options, precision):
    lm = rb.TransformerLm(replace(config, n_layers=4, dropout=0.2), "cpu", precision, **options)
    wanted = [gradients(lm, 0)[0] for _ in range(2)][-1]  # by then every kernel is compiled, and every form is kept
    (_, kept), (some, _), (every, least) = (gradients(lm, recompute) for recompute in (0, 1, 4))
    assert all(np.abs(gradient).max() > 0 for gradient in wanted)
    np.testing.assert_equal(some, wanted)
    np.testing.assert_equal(every, wanted)
    assert least < 0.6 * kept


@pytest.mark.parametrize("config", [DENSE, MOE], ids=["dense", "moe"])
def test_remade_activations_give_the_same_gradients(config, monkeypatch):
    lm = rb.TransformerLm(config, "cpu", "float32")
    wanted, kept = [gradients(lm, 0) for _ in range(3)][-1]
    monkeypatch.setattr(footprint, "REMADE_BYTES", 0)
    found, less = gradients(lm, 0)
    np.testing.assert_equal(found, wanted)
    assert less < 0.9 * kept


def test_less_memory_means_smaller_micro_batches_then_recomputation_then_refusal(monkeypatch):
    monkeypatch.setattr(Footprint, "held", lambda _: 0)
    choices = []
    with pytest.raises(
        MemoryError, match=r"101,671,680 parameters needs .* MiB.* 16-bit state.* gradients 194 MiB.*Try 2 processes"
    ):
        for mib in range(4000, 0, -20):
            monkeypatch.setattr(Footprint, "free", lambda *_, mib=mib: mib << 20)
            plan = rb.plan(preset="base", seq_len=256, backend="cpu", precision="float32", optimizer="adamw")
            assert plan["peak_bytes"] <= mib << 20
            choices.append((plan["micro_batch_size"], plan["recompute"]))
    assert choices[0] == (8, 0) and (2, 0) in choices and any(recompute for _, recompute in choices)
    assert all(size <= 2 for size, recompute in choices if recompute)


def test_processes_share_a_containers_limit(monkeypatch):
    monkeypatch.setattr("rustingbrain.backends.cgroups.memory_limits", lambda: [400 << 20])
    monkeypatch.setattr(Footprint, "held", lambda _: 90 << 20)
    assert (Footprint().free(), Footprint().free(4)) == (310 << 20, 10 << 20)


def test_the_plan_counts_a_given_tokenizer(tmp_path):
    rb.Tokenizer.char("abc").save(tmp_path)
    plan = rb.plan(tokenizer=tmp_path / "tokenizer.json", d_model=64)
    assert plan["embedding_parameters"] == 64 * rb.Tokenizer.load(tmp_path).vocab_size

"""The memory plan beside the simulated card's count, at full size."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.models.presets import PRESETS
from rustingbrain.runs.config import RunConfig
from rustingbrain.training.distributed import PlannedWorld, World
from rustingbrain.training.memory_plan import plan_memory
from tests.toys import DENSE, batch

from .choosers import Nth
from .simulated.gpu import CARDS

BASE = replace(PRESETS["base"].config, n_layers=6)
CASES = {
    "dense": (BASE, "bfloat16", dict(batch_size=8, optimizer="adamw")),
    "dense, muon, 16-bit moments": (BASE, "bfloat16", dict(batch_size=2, optimizer="muon", moments="bfloat16")),
    "float32, recomputed": (BASE, "float32", dict(batch_size=8, micro_batch_size=4, recompute=4)),
    "16-bit state": (BASE, "bfloat16", dict(batch_size=4, micro_batch_size=2, optimizer="adamw", state="bfloat16")),
    "16-bit state, muon": (BASE, "bfloat16", dict(batch_size=1, optimizer="muon", state="bfloat16")),
    "moe": (PRESETS["moe"].config, "bfloat16", dict(batch_size=64)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_plan_is_within_a_tenth_of_the_peak(simulate, case, record_property):
    (config, precision, settings), backend = CASES[case], simulate(sparse=True)
    backend.tuner, settings = Nth(0), RunConfig(**settings).step_settings((settings["batch_size"], config.max_seq_len))
    lm = rb.TransformerLm(config, backend, precision, weights=lambda _, shape: np.zeros(shape, np.float32))
    plan = plan_memory(lm, backend, lm.dtype, settings, World())
    chosen = dict(micro_batch_size=plan.micro_batch_size, recompute=plan.recompute, moments=settings.moments)
    chosen |= dict(state=plan.state)
    trainer, ids = rb.Trainer(lm, settings.optimizer, **chosen), np.zeros((64, settings.seq_len), int)
    for _ in range(2):
        trainer.step(ids[: settings.batch_size], ids[: settings.batch_size])
    trainer.evaluate(*[ids[: 4096 // settings.seq_len]] * 2)
    record_property("planned over counted", plan.peak / backend.peak_memory())
    assert plan.peak == pytest.approx(backend.peak_memory(), rel=0.1)


@pytest.mark.parametrize("state", ["float32", "bfloat16"])
def test_the_plan_for_absent_cards_is_within_a_tenth_of_one_of_four(simulate, monkeypatch, state):
    settings = dict(batch_size=8, micro_batch_size=1, recompute=0, optimizer="adamw", state=state, shard=True)
    plan = rb.plan(preset="base", gpu_memory="80G", processes=4, **settings)
    backend, world = simulate(sparse=True), PlannedWorld(4)
    backend.tuner, idle = Nth(0), lambda *arguments: None
    link = SimpleNamespace(start=lambda *_: idle, sum_for_all=idle, sum_for_owners=idle, copy_from_owners=idle)
    monkeypatch.setattr(world, "connect", lambda _: link)
    lm = rb.TransformerLm(PRESETS["base"].config, backend, weights=lambda _, shape: np.zeros(shape, "f"), lazy=True)
    trainer, ids = rb.Trainer(lm, micro_batch_size=1, state=state, shard=True, world=world), np.zeros((8, 1024), int)
    for _ in range(2):
        trainer.step(ids, ids)
    trainer.evaluate(ids, ids)
    assert plan["peak_bytes"] - plan["memory"]["runtime"] == pytest.approx(backend.peak_memory(), rel=0.1)


def test_a_small_card_gets_a_refusal_before_any_weight(simulate):
    backend = simulate(card=replace(CARDS[86], memory_bytes=8 << 30))
    with pytest.raises(MemoryError, match="parameters needs"):
        rb.plan(preset="7b", backend=backend)
    assert rb.plan(preset="medium", backend=backend, optimizer="adamw")["recompute"] > 0
    assert backend.peak_memory() < 64 << 20


def test_recomputation_replays(card):
    def losses(recompute):
        lm = rb.TransformerLm(replace(DENSE, dropout=0.1), card(), "float32")
        trainer = rb.Trainer(lm, rb.AdamW(3e-3), recompute=recompute)
        return [float(trainer.step(*batch(step))) for step in range(4)]

    np.testing.assert_allclose(losses(2), losses(0), atol=1e-5)

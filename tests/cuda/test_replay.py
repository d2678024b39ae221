"""The step as one graph."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain import nn
from rustingbrain.models.transformer import Block
from rustingbrain.training.schedules import WarmupCosine
from tests.toys import DENSE, MOE, batch

from .simulated.gpu import CARDS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHALLOW = replace(DENSE, n_layers=1)


def eventful_run(backend, config, graphs):
    """A changing learning rate, new data, dropout, accumulation, an evaluation, and a reload of the weights."""
    backend.graphs = graphs
    lm = rb.TransformerLm(replace(config, n_layers=1, dropout=0.1), backend)
    trainer = rb.Trainer(lm, rb.AdamW(lr=3e-3), micro_batch_size=1, schedule=WarmupCosine(20, warmup=5))
    losses = []
    for step in range(20):
        losses.append(trainer.step(*batch(step)))
        if step % 7 == 6:
            losses.append(trainer.evaluate(*batch(100, size=1)))
            lm.load_state_dict({name: 0.9 * value for name, value in lm.state_dict().items()})
    return np.array([float(loss) for loss in losses]), lm.state_dict()


@pytest.mark.parametrize("config", [DENSE, MOE], ids=["dense", "moe"])
def test_replay_equals_eager_execution(card, config):
    backend = card()
    (replayed, weights), (eager, eager_weights) = (eventful_run(backend, config, graphs) for graphs in (True, False))
    if not hasattr(backend, "gpu"):  # a real card's atomic sums vary in their last bits
        np.testing.assert_allclose(replayed, eager, rtol=0, atol=2e-2)
        return
    assert backend.gpu.counts["replay"] == 19
    np.testing.assert_array_equal(replayed, eager)
    np.testing.assert_equal(weights, eager_weights)


@pytest.mark.parametrize("config", [SHALLOW, replace(MOE, n_layers=1)], ids=["dense", "moe"])
def test_a_steady_step_is_one_upload_and_one_replay_in_constant_memory(simulate, config):
    backend = simulate()
    trainer, gpu = rb.Trainer(rb.TransformerLm(config, backend)), backend.gpu
    for step in range(3):
        trainer.step(*batch(step))
    allocated, peak = gpu.allocated, backend.peak_memory()
    gpu.counts.clear()
    for step in range(4):
        trainer.step(*batch(step))
    # The event is that of the upload before last, so the host stays ahead of the card.
    assert gpu.counts == {"H2D": 4, "replay": 4, "wait for an event": 4}
    assert (gpu.allocated, backend.peak_memory()) == (allocated, peak)
    assert peak >= allocated


def test_a_new_shape_gets_a_new_graph_and_frees_the_old(simulate):
    backend, sizes = simulate("cupy"), [2, 2, 2, 3, 1, 1, 1, 2, 2, 2]
    found, wanted = (rb.Trainer(rb.TransformerLm(SHALLOW, b, "float32")) for b in (backend, "numpy"))
    in_graphs, pool = [], backend.xp.get_default_memory_pool()
    gc.disable()  # memory must come back without the collector's help
    try:
        for step, size in enumerate(sizes):
            assert float(found.step(*batch(step, size))) == pytest.approx(float(wanted.step(*batch(step, size))), 1e-5)
            in_graphs.append(backend.gpu.allocated - pool.total_bytes())
    finally:
        gc.enable()
    assert backend.gpu.counts["replay"] == 6
    assert in_graphs[2] == in_graphs[9] > in_graphs[6] > in_graphs[3] == 0


class PeekingBlock(Block):
    def __call__(self, residual, branch, positions):
        peek = nn.op(lambda xp, x: x + 0 * float(x.max()), lambda xp, dy, x: dy)
        return super().__call__(peek(residual), branch, positions)


def test_a_step_that_reads_the_device_runs_eagerly_and_says_so_once(card):
    models = (rb.TransformerLm(SHALLOW, backend, "float32", block=PeekingBlock) for backend in (card(), "numpy"))
    with pytest.warns(UserWarning, match="runs kernel by kernel, not as one CUDA graph: .*captur") as caught:
        found, wanted = (
            [float(trainer.step(*batch(step))) for step in range(4)] for trainer in map(rb.Trainer, models)
        )
    assert len(caught) == 1
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4)


def test_out_of_memory_says_what_to_change_and_the_change_works(simulate):
    backend = simulate("cupy", replace(CARDS[90], memory_bytes=38 << 20))
    lm, ids = rb.TransformerLm(SHALLOW, backend, "float32"), batch(0, size=96, seq_len=32)
    advice = r"out of memory: [\d.]+ MiB more were needed, with [\d.]+ of 38 MiB free.* Lower micro_batch_size"
    with pytest.raises(MemoryError, match=advice):
        rb.Trainer(lm).step(*ids)
    trainer, wanted = rb.Trainer(lm, micro_batch_size=4), rb.Trainer(rb.TransformerLm(SHALLOW, "numpy"))
    for _ in range(3):
        assert float(trainer.step(*ids)) == pytest.approx(float(wanted.step(*ids)), 1e-4)


def test_a_step_is_recorded_again_after_another_trainer_moved_a_frozen_weight(simulate):
    losses = []
    for backend in (simulate(), "cpu"):
        lm = rb.TransformerLm(SHALLOW, backend, "float32")
        lm.embedding.weight.trainable = False
        trainer = rb.Trainer(lm)
        for step in range(3):
            trainer.step(*batch(step))
        lm.embedding.weight.trainable = True
        rb.Trainer(lm).step(*batch(3))
        losses.append(float(trainer.step(*batch(4))))
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)

"""Packed examples train as they would alone."""

from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.data.examples.batches import PackedBatches

from .toys import DENSE, MOE, with_lively_weights
from .tuning import examples, padded

CONFIGS = {
    "dense": DENSE,
    "short window": replace(DENSE, sliding_window=4),
    "window longer than an example": replace(DENSE, sliding_window=12),
    "moe": replace(MOE, qk_norm=True, balance_loss=0),
}


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_packed_step_equals_a_padded_one(name, backend):
    config, some = CONFIGS[name], examples(40)
    batches = PackedBatches(some, 12, config.max_seq_len, config.sliding_window, seed=0)
    members = [some[i] for row in batches.members(0) for i in row]
    assert batches.n_rows > 1 and len(members) > 2 * batches.n_rows and batches.n_scored < batches.seq_len
    assert batches.shared == (0 if name == "short window" else 3)
    results = []
    for batch, micro_batch_size in ((batches(0), 1), (batches(0), None), (padded(members), None)):
        lm = with_lively_weights(rb.TransformerLm(config, backend, "float32"))
        trainer = rb.Trainer(lm, rb.SGD(1.0), None, micro_batch_size=micro_batch_size)
        losses = trainer.evaluate(*batch), float(trainer.step(*batch))
        results.append(np.concatenate([losses, *(w.ravel() for w in lm.state_dict().values())]))
    np.testing.assert_allclose(results[:2], [results[2]] * 2, atol=2e-5)


@pytest.mark.parametrize(
    ("n", "batch_size", "n_shares"), [(1, 8, 1), (7, 1, 1), (300, 8, 1), (300, 200, 1), (50, 8, 3)]
)
def test_an_epoch_has_every_example_once_in_one_shape(n, batch_size, n_shares):
    some = examples(n, longest=60)
    batches, again = (PackedBatches(some, batch_size, 4096, None, 0, n_shares) for _ in range(2))
    orders = []
    for epoch in range(2):
        steps = range(batches.steps(epoch), batches.steps(epoch + 1))
        orders.append([i for step in steps for row in batches.members(step) for i in row])
        assert sorted(orders[-1]) == list(range(n))
        assert {batches(step)[1].shape for step in steps} == {(batches.n_rows, batches.seq_len)}
        n_targets = sum(np.count_nonzero(batches(step)[1] >= 0) for step in steps)
        assert n_targets == sum(np.count_nonzero(x.targets >= 0) for x in some)
    assert (orders[0] != orders[1]) == (n > 1) and batches.n_rows % n_shares == 0
    assert again.members(steps[-1]) == batches.members(steps[-1])


def test_little_is_padding():
    some = examples(1000, longest=120)
    batches = PackedBatches(some, 8, 4096, None, 0)
    needed = sum(len(x.inputs) - batches.shared for x in some) / (batches.seq_len - batches.shared)
    assert batches.n_rows == 1 and batches.steps(1) < 1.03 * needed


def test_packed_inputs_are_checked():
    trainer = rb.Trainer(rb.TransformerLm(DENSE, "numpy"))
    inputs, targets = PackedBatches(examples(9), 4, 32, None, 0)(0)
    wrong = {"positions": inputs.positions + 32, "reach": inputs.reach + 1, "n_scored": 1, "ids": inputs.ids + 61}
    for name, value in wrong.items():
        with pytest.raises(ValueError, match=name):
            trainer.step(replace(inputs, **{name: value}), targets)

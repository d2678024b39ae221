"""`ops`, tensors and losses of one's own on a card."""

import warnings

import numpy as np
import pytest

import rustingbrain as rb
from examples.extending.own_block import GeluBlock
from rustingbrain import ops
from tests import ops_cases
from tests.test_ops import misfits, random
from tests.toys import DENSE, batch, with_lively_weights


@pytest.mark.parametrize("name", ops_cases.CASES)
def test_values_and_gradients_agree_with_float64(card, name):
    backend = card()
    for seed in range(3 if name in ("large_dense", "attention", "moe") else 10):
        function, arrays = ops_cases.draw(name, seed)
        wanted = ops_cases.ours(function, [x.astype(np.float64) for x in arrays], "numpy")
        ops_cases.assert_agree(ops_cases.ours(function, arrays, backend), wanted)


def test_the_arrays_choose_their_card_and_the_result_is_of_their_kind(card):
    backend, x, weight = card(), random(2, 3, 8), random(5, 8)
    there = [backend.asarray(x.T).T, backend.asarray(weight)]
    for asked in (None, backend, "cpu"):
        y = ops.dense(*there, backend=asked)
        assert type(y) is type(there[0])
        np.testing.assert_allclose(backend.to_numpy(y), x @ weight.T, atol=1e-5)
    assert type(ops.dense(x, weight, backend=backend)) is np.ndarray
    assert ops.dense(backend.asarray(x, np.float64), there[1]).dtype == np.float64
    value, (dx, _) = rb.value_and_grad(lambda x, w: ops.dense(x, w).sum())(*there)
    assert type(value) is type(dx) is type(there[0])
    np.testing.assert_allclose(backend.to_numpy(dx)[1, 2], weight.sum(axis=0), atol=1e-5)
    with pytest.raises(ValueError, match="out of range"):
        ops.cross_entropy(there[1], backend.asarray([0, 1, 2, 3, 8]))


@pytest.mark.parametrize("name", ["cuda", "cupy"])
def test_the_backends_methods_refuse_operands_that_do_not_fit(card, name):
    for call in misfits(card(name)):
        with pytest.raises(ValueError, match="The kernel"):
            call()


def own_loss(teacher):
    mixing = random(16, 16)

    def loss(model, inputs, targets, weights):
        theirs = ops.softmax(teacher.logits(inputs))
        distilled = -(theirs * ops.log_softmax(model.logits(inputs))).sum(axis=-1)
        hidden = model.hidden_states(inputs[:, :4])
        likeness = (hidden @ hidden.swapaxes(1, 2)).mean(axis=(1, 2))
        return (distilled @ mixing - model.logprobs(inputs, targets)).sum(axis=1) * weights + likeness

    return loss


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_step_with_own_block_loss_and_teacher_is_one_graph(card, precision):
    losses = []
    for backend in ("numpy", card(precision=precision)):
        teacher = with_lively_weights(rb.TransformerLm(DENSE, backend, precision))
        lm = rb.TransformerLm(DENSE, backend, precision, block=GeluBlock)
        trainer = rb.Trainer(lm, rb.SGD(0.05), loss=own_loss(teacher), micro_batch_size=2)
        with warnings.catch_warnings(action="error"):  # a step that cannot be captured warns
            losses.append([float(trainer.step(*batch(step, 3), [1.0, 0.5, step])) for step in range(4)])
    assert trainer._prepared[1]._graph
    assert losses[1] == pytest.approx(losses[0], rel=1e-4 if precision == "float32" else 2e-2)


def test_a_wrong_id_in_a_graph_reads_nothing_and_skips_the_update(card):
    lm = rb.TransformerLm(DENSE, card(), "float32")
    trainer = rb.Trainer(lm, loss=lambda model, x, y: -model.logprobs(x, y).mean(axis=1))
    inputs, targets = batch(0)
    with pytest.raises(ValueError, match="out of range"):
        trainer.step(inputs + 1000, targets)
    for _ in range(3):
        trainer.step(inputs, targets)
    before = lm.state_dict()
    assert np.isnan(float(trainer.step(inputs + 1000, targets))) and trainer.skipped_updates == 1
    assert all(np.array_equal(before[name], value) for name, value in lm.state_dict().items())

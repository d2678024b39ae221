import copy
from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from tests.toys import DENSE, MOE, OPTIONS, batch, with_lively_weights


def model(config=DENSE, backend="cpu", precision="float32"):
    return rb.TransformerLm(config, backend, precision)


def flat(lm):
    return np.concatenate([value.ravel() for value in lm.state_dict().values()])


def losses(lm, steps=20, **options):
    trainer = rb.Trainer(lm, rb.AdamW(3e-3), **options)
    return [float(trainer.step(*batch(step, size=5))) for step in range(steps)]


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 2e-2)])
@pytest.mark.parametrize(
    "config", [DENSE, replace(MOE, dropout=0.1, qk_norm=True, qkv_bias=True)], ids=["dense", "all"]
)
def test_cpu_trains_as_the_portable_kernels_do(config, precision, tolerance):
    wanted = losses(model(config, "numpy", "float64"))
    assert wanted[-1] < wanted[0] - 1
    np.testing.assert_allclose(losses(model(config, "cpu", precision)), wanted, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["untied, wide heads", "bias, qk norm", "moe, top 1"])
def test_whole_model_gradient_matches_finite_differences(name):
    lm = with_lively_weights(model(replace(OPTIONS[name][0], balance_loss=0, router_z_loss=0), "numpy", "float64"))
    before, trainer, rng = lm.state_dict(), rb.Trainer(lm, rb.SGD(1.0), clip_norm=None), np.random.default_rng(0)
    trainer.step(*batch(0))
    for key, after in lm.state_dict().items():
        direction, ends = rng.standard_normal(after.shape), []
        for sign in (1, -1):
            lm.load_state_dict(before | {key: before[key] + sign * 1e-7 * direction})
            ends.append(trainer.evaluate(*batch(0)))
        assert (ends[0] - ends[1]) / 2e-7 == pytest.approx(((before[key] - after) * direction).sum(), abs=1e-6), key


@pytest.mark.parametrize("size", [1, 2])
def test_micro_batches_do_not_change_the_result(size):
    inputs, targets = batch(0, size=5)
    targets = np.where(np.arange(16) < np.array([[16], [3], [0], [9], [1]]), targets, -100)
    results = []
    for micro_batch_size in (None, size):
        lm = with_lively_weights(model(replace(MOE, dropout=0.2)))
        loss = rb.Trainer(lm, rb.SGD(1.0), clip_norm=0.5, micro_batch_size=micro_batch_size).step(inputs, targets)
        results.append(np.append(flat(lm), float(loss)))
    np.testing.assert_allclose(*results, atol=1e-5)


def test_clipping_sees_the_mean_gradient():
    moves = []
    for clip_norm in (None, 1e3, 0.01):
        lm = model()
        before, trainer = flat(lm), rb.Trainer(lm, rb.SGD(1.0), clip_norm)
        trainer.step(*batch(0))
        moves.append(np.linalg.norm(flat(lm) - before))
    assert moves == pytest.approx([trainer.gradient_norm, trainer.gradient_norm, 0.01], rel=1e-3)


def test_a_fully_masked_batch_contributes_nothing_and_decay_spares_gains():
    lm = with_lively_weights(model(replace(MOE, qkv_bias=True)))
    before, inputs = lm.state_dict(), batch(0)[0]
    assert float(rb.Trainer(lm, rb.AdamW(0.5, weight_decay=0.1)).step(inputs, np.full_like(inputs, -100))) == 0
    for name, value in lm.state_dict().items():
        np.testing.assert_allclose(value, before[name] * (0.95 if value.ndim > 1 else 1), rtol=1e-6)


@pytest.mark.parametrize("config", [DENSE, MOE], ids=["dense", "moe"])
def test_a_gradient_that_is_not_finite_is_skipped_and_leaves_no_trace(config):
    hurt, clean = model(config), model(config)
    trainer, good = rb.Trainer(hurt), hurt.state_dict()
    hurt.load_state_dict(good | {"layers.0.ffn_norm.weight": np.full(64, np.nan)})
    assert np.isnan(float(trainer.step(*batch(0))))
    assert trainer.skipped_updates == 1
    hurt.load_state_dict(good)
    trainer.step(*batch(1))
    rb.Trainer(clean).step(*batch(1))
    np.testing.assert_array_equal(flat(hurt), flat(clean))


def test_norm_gains_move_at_the_default_precision():
    lm = rb.TransformerLm(DENSE, "cpu")
    rb.Trainer(lm, rb.Adam(1e-4)).step(*batch(0))
    assert (lm.state_dict()["norm.weight"] != 1).all()


def test_a_loss_keeps_its_own_steps_value():
    trainer = rb.Trainer(model(), rb.AdamW(3e-3))
    unread = [trainer.step(*batch(step, size=5)) for step in range(4)]
    assert [float(loss) for loss in unread] == losses(model(), 4)


def test_schedule_scales_the_learning_rate():
    schedule = rb.WarmupCosine(steps=10, warmup=2, floor=0.1)
    assert [schedule(step) for step in (0, 1, 2, 6, 10, 99)] == pytest.approx([0.5, 1, 1, 0.55, 0.1, 0.1])
    scheduled, plain = model(), model()
    rb.Trainer(scheduled, rb.SGD(0.2), schedule=schedule).step(*batch(0))
    rb.Trainer(plain, rb.SGD(0.1)).step(*batch(0))
    np.testing.assert_array_equal(flat(scheduled), flat(plain))


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_no_stale_copy_of_the_weights_survives(backend):
    lm, twin, ids = model(MOE, backend, "bfloat16"), model(MOE, backend, "bfloat16"), batch(0)[0]
    first, second = rb.Trainer(lm, rb.SGD(1.0), micro_batch_size=1), rb.Trainer(lm, rb.SGD(1.0))
    for step, trainer in enumerate([first, first, second, first]):
        *_, earlier = (each.logits(ids) for each in (twin, twin, lm, lm))  # a second use keeps packed weights
        trainer.step(*batch(step, seq_len=8 + step))
        twin.load_state_dict(lm.state_dict())
        assert not np.array_equal(lm.logits(ids), earlier)
        np.testing.assert_array_equal(lm.logits(ids), twin.logits(ids))


def test_a_trainer_refuses_to_be_copied():
    with pytest.raises(TypeError, match="copy the model"):
        copy.deepcopy(rb.Trainer(model()))


def test_frozen_parameters_stay():
    lm = model()
    lm.embedding.weight.trainable = lm.norm.weight.trainable = False
    before = lm.state_dict()
    losses(lm, 2)
    unchanged = [name for name, value in lm.state_dict().items() if np.array_equal(value, before[name])]
    assert unchanged == ["embedding.weight", "norm.weight"]


def test_dropout_changes_with_the_step_and_is_off_in_evaluation():
    trainer = rb.Trainer(with_lively_weights(model(replace(DENSE, dropout=0.3))), rb.SGD(0.0))
    assert float(trainer.step(*batch(0))) != float(trainer.step(*batch(0)))
    assert trainer.evaluate(*batch(0)) == rb.Trainer(with_lively_weights(model())).evaluate(*batch(0))


def test_an_interrupted_step_leaves_no_gradient_behind(monkeypatch):
    lm, clean = model(), model()
    trainer = rb.Trainer(lm)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lm.backend, "embedding_backward", interrupt)
        trainer.step(*batch(0))
    trainer.step(*batch(1))
    rb.Trainer(clean).step(*batch(1))
    np.testing.assert_array_equal(flat(lm), flat(clean))


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        ([[1, 61]], [[1, 1]], r"inputs\[0, 1\] is 61, out of range.*0 to 60"),
        ([[1, -100]], [[1, 1]], r"inputs\[0, 1\] is -100"),
        ([[1, 1]], [[-1, 1]], r"targets\[0, 0\] is -1"),
        ([[2**32 + 1]], [[1]], "out of range"),
        ([[1] * 33], [[1] * 33], r"33 tokens, past max_seq_len \(32\)"),
        ([[1.0]], [[1]], "must be integers"),
        ([1, 2], [1, 2], r"shape \[batch, seq\]"),
        ([[1, 2]], [[1]], "same shape"),
    ],
)
def test_bad_batches_are_refused(inputs, targets, message):
    with pytest.raises(ValueError, match=message):
        rb.Trainer(model(backend="numpy")).step(inputs, targets)

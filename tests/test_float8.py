"""The numerics of precision="float8", which the portable kernels define."""

from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.backends.operands import E4M3, E5M2, FLOAT32, Scale, Slot
from rustingbrain.models.transformer import Block
from tests.tuning import with_lively_adapter

CONFIG = rb.LmConfig(vocab_size=48, d_model=32, n_layers=2, n_heads=2, n_kv_heads=1, d_ff=48, max_seq_len=16)
IDS = np.random.default_rng(0).integers(48, size=(4, 17))
BATCH = IDS[:, :-1], IDS[:, 1:]


def changes(precision, config=CONFIG, backend="numpy", prepare=lambda lm: lm, model=None, **options):
    """What three steps of gradient descent add to the weights. The first measures the scales, and later ones fuse."""
    lm = prepare(rb.TransformerLm(config, backend, precision, **model or {}))
    before, trainer = lm.state_dict(), rb.Trainer(lm, rb.SGD(0.01), **options)
    for _ in range(3):
        trainer.step(*BATCH)
    return {name: after - before[name] for name, after in lm.state_dict().items() if (after != before[name]).any()}


def worst_error(found, wanted):
    assert found.keys() == wanted.keys()
    return max(np.linalg.norm(found[name] - wanted[name]) / np.linalg.norm(wanted[name]) for name in wanted)


@pytest.mark.parametrize(
    ("dtype", "values", "wanted"),
    [
        (E4M3, [17, 19, -1e9, np.inf, 2**-9, 2**-10, np.nan], [16, 20, -448, 448, 2**-9, 0, np.nan]),
        (E5M2, [9, 11, -1e9, 2**-16, 2**-17, np.nan], [8, 12, -57344, 2**-16, 0, np.nan]),
    ],
)
def test_a_cast_rounds_to_even_and_saturates(dtype, values, wanted):
    backend, scale = rb.get_backend("numpy"), Scale(np.array([0.25, 0, 0, 1], FLOAT32), dtype)
    codes = backend.to_float8(np.array([values], FLOAT32) / 4, scale)
    np.testing.assert_array_equal(backend.from_float8(codes, FLOAT32)[0] * 4, wanted)


def test_a_scale_rises_at_once_falls_slowly_and_ignores_nan():
    backend, slots, scales = rb.get_backend("numpy"), np.array([[1, 0, 0, 1 / 256]], FLOAT32), []
    for amax in [3, 100, 1, np.nan, 1, 1]:
        slots[0, Slot.AMAX] = amax
        backend.update_scales(slots)
        scales.append(slots[0, Slot.SCALE] * 256)
    assert scales == [4, 128, 128, 128, 128, 64]


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(config=replace(CONFIG, qk_norm=True, qkv_bias=True, dropout=0.1)),
        dict(config=replace(CONFIG, n_experts=2, experts_per_token=2, expert_d_ff=16)),
        dict(prepare=with_lively_adapter),
    ],
    ids=["plain", "qk norm", "experts", "adapter"],
)
def test_steps_differ_from_bfloat16s_by_the_rounding_of_8_bits(backend, options):
    error = worst_error(*(changes(precision, backend=backend, **options) for precision in ("float8", "bfloat16")))
    assert 0.03 < error < 0.25


@pytest.mark.parametrize("options", [dict(micro_batch_size=2), dict(recompute=2)], ids=str)
def test_micro_batches_and_recomputation_change_little(options):
    assert worst_error(changes("float8", **options), changes("float8")) < 0.1


class Reusing(Block):
    """Two layers read one norm, the sum is read before the norm, and a Dense layer's output has two users."""

    def __call__(self, residual, branch, positions):
        residual, x = self.attention_norm(residual, branch)
        doubled = residual + residual
        attended = self.attention(x, positions)
        residual, y = self.ffn_norm(doubled + self.ffn(x), attended)
        return residual, y + attended


def test_a_block_of_ones_own_gets_all_of_its_gradients():
    found, wanted = (changes(precision, model=dict(block=Reusing)) for precision in ("float8", "bfloat16"))
    assert worst_error(found, wanted) < 0.25


def test_new_weights_get_new_scales():
    lm = rb.TransformerLm(CONFIG, "numpy", "float8")
    trainer = rb.Trainer(lm, rb.SGD(0.0))
    trainer.step(*BATCH)
    lm.load_state_dict({name: value * (8 if "layers" in name else 1) for name, value in lm.state_dict().items()})
    assert float(trainer.step(*BATCH)) == float(rb.Trainer(lm, rb.SGD(0.0)).step(*BATCH))


def test_a_model_is_saved_and_run_as_in_bfloat16(tmp_path):
    lm = rb.TransformerLm(CONFIG, "numpy", "float8")
    rb.Trainer(lm).step(*BATCH)
    lm.save(tmp_path / "model")
    assert lm.precision == "float8"
    np.testing.assert_array_equal(
        rb.load(tmp_path / "model", "numpy", "bfloat16").logits(BATCH[0]), lm.logits(BATCH[0])
    )


def test_it_is_refused_where_it_would_do_nothing():
    with pytest.raises(ValueError, match="for language models"):
        rb.Network([16, 16, 16], precision="float8")
    with pytest.raises(ValueError, match="multiples of 16"):
        rb.Trainer(rb.TransformerLm(replace(CONFIG, d_model=24), "numpy", "float8")).step(*BATCH)

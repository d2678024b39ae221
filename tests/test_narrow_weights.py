"""Weights that are held in 16 or 8 bits."""

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.backends.operands import BFLOAT16, FLOAT32
from tests.toys import MOE, batch, with_lively_weights

BACKENDS = ["cpu", "numpy"]


@pytest.fixture(scope="module")
def stored():
    weights = with_lively_weights(rb.TransformerLm(MOE, "numpy")).state_dict()
    return {name: value.astype(BFLOAT16) for name, value in weights.items()}


def model(stored, backend, precision="bfloat16", dtype=BFLOAT16, **options):
    return rb.TransformerLm(MOE, backend, precision, weights=lambda name, _: stored[name].astype(dtype), **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_frozen_matrices_stay_in_16_bits_and_train_the_rest_alike(stored, backend):
    narrow, wide = model(stored, backend), model(stored, backend, dtype=FLOAT32)
    for lm in (narrow, wide):
        for name, parameter in lm.parameters().items():
            parameter.trainable = name.startswith("layers.0.attention")
        trainer = rb.Trainer(lm)
        for step in range(3):
            trainer.step(*batch(step))
    for name, parameter in narrow.parameters().items():
        assert parameter.value.dtype == (BFLOAT16 if parameter.is_matrix and not parameter.trainable else FLOAT32), name
    np.testing.assert_equal(narrow.state_dict(), wide.state_dict())
    assert {value.dtype for value in narrow.state_dict().values()} == {FLOAT32}


@pytest.mark.parametrize("backend", BACKENDS)
def test_loading_widens_only_what_16_bits_cannot_hold(stored, backend):
    lm, ids = model(stored, backend), batch(0)[0]
    weights = {name: -value for name, value in lm.state_dict().items()}
    weights["embedding.weight"] *= 1.001
    lm.logits(ids), lm.logits(ids)  # so that there are packed copies to go stale
    lm.load_state_dict(weights)
    np.testing.assert_equal(lm.state_dict(), weights)
    assert lm.layers[0].attention.qkv.weight.value.dtype == BFLOAT16
    np.testing.assert_equal(lm.logits(ids), model(weights, backend, dtype=FLOAT32).logits(ids))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_quantized_model_is_the_model_of_its_rounded_weights(stored, backend, precision):
    lm, ids = model(stored, backend, precision, quantize="int8"), batch(0)[0]
    rounded = lm.state_dict()
    for name, value in rounded.items():
        exact = stored[name].astype(FLOAT32)
        assert np.abs(value - exact).max() <= np.abs(exact).max() / 127, name
        assert np.array_equal(value, exact) == (value.ndim == 1 or "router" in name), name
    np.testing.assert_allclose(lm.logits(ids), model(rounded, backend, precision, FLOAT32).logits(ids), atol=1e-4)


def test_what_a_quantized_model_cannot_do_is_refused(stored, tmp_path):
    with pytest.raises(ValueError, match='quantize must be "int8"'):
        model(stored, "numpy", quantize="int4")
    lm = model(stored, "numpy", quantize="int8")
    for refused in (lambda: lm.load_state_dict(stored), lambda: rb.Trainer(lm), lambda: lm.save(tmp_path / "model")):
        with pytest.raises(ValueError, match="without quantize"):
            refused()
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16, np.float16], ids=str)
def test_the_cpus_kernel_quantizes_as_the_portable_code_does(dtype):
    matrix = np.random.default_rng(0).standard_normal((2, 5, 131)).astype(dtype)
    matrix[0, 1] = 0
    found, wanted = (rb.get_backend(name).quantized(matrix, FLOAT32) for name in BACKENDS)
    np.testing.assert_equal((found.codes, found.scales), (wanted.codes, wanted.scales))
    assert not found.value[0, 1].any()

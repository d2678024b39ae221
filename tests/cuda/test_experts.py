"""What the experts' kernels do beyond the shared cases."""

import numpy as np
import pytest

from rustingbrain.backends import get_backend
from rustingbrain.backends.cuda.tuner import random_array
from rustingbrain.backends.operands import BFLOAT16, FLOAT32, Weight
from rustingbrain.diagnostics.parity import relative_error

from .choosers import Nth

N_TOKENS, N_EXPERTS, UNUSED_EXPERT = 70, 3, 1
N_OUT, N_IN = 24, 40


def weight_gradient(backend, kernel, dtype, start, **options):
    logits = random_array(FLOAT32, N_TOKENS, N_EXPERTS)
    logits[:, UNUSED_EXPERT] = -100
    n_dy, n_x = (2 * N_TOKENS, N_TOKENS) if kernel == "expert_dense_backward" else (N_TOKENS, 2 * N_TOKENS)
    with backend.active():
        routing = backend.route(backend.asarray(logits), 2, True)
        dy = backend.asarray(random_array(BFLOAT16, n_dy, N_OUT), dtype)
        x = backend.asarray(random_array(BFLOAT16, n_x, N_IN), dtype)
        values = backend.zeros((N_EXPERTS, N_OUT, N_IN))
        weight = Weight(values, backend.rounded(values, dtype))
        dweight = backend.asarray(np.full(values.shape, start, FLOAT32))
        getattr(backend, kernel)(dy, x, weight, routing, dweight, **options)
        return backend.to_numpy(dweight)


@pytest.mark.parametrize("config", range(3))
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("kernel", ["expert_dense_backward", "expert_combine_backward"])
def test_the_weight_gradient_is_added_or_written_whole(card, kernel, overwrite, config):
    backend = card("cuda", "bfloat16")
    backend.tuner = Nth(config)
    found = weight_gradient(backend, kernel, BFLOAT16, np.nan if overwrite else 1, overwrite=overwrite)
    wanted = weight_gradient(get_backend("numpy"), kernel, FLOAT32, 0 if overwrite else 1)
    assert getattr(backend, kernel).can_overwrite
    assert relative_error(found, wanted) < 1e-5
    np.testing.assert_array_equal(found[UNUSED_EXPERT], wanted[UNUSED_EXPERT])

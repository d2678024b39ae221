"""Values and gradients of `ops` and of tensors against PyTorch's, which works in float64."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from tests import ops_cases  # noqa: E402

from . import torch_ops  # noqa: E402


def theirs(function, arrays):
    tensors = [torch.tensor(np.array(x, np.float64), requires_grad=True) for x in arrays]
    y = function(torch_ops, *tensors)
    (y * torch.tensor(ops_cases.upstream(tuple(y.shape)))).sum().backward()
    return [y.detach().numpy(), *(x.grad.numpy() for x in tensors)]


@pytest.mark.parametrize("name", ops_cases.CASES)
def test_values_and_gradients(name):
    for seed in range(60):
        function, arrays = ops_cases.draw(name, seed)
        wanted = theirs(function, arrays)
        for backend in ("cpu", "numpy"):
            ops_cases.assert_agree(ops_cases.ours(function, arrays, backend), wanted)
        # The simulated GPU is held to this one, on the same draws, in tests/cuda/test_ops.py.
        exact = ops_cases.ours(function, [x.astype(np.float64) for x in arrays], "numpy")
        ops_cases.assert_agree(exact, wanted, 2e-6)

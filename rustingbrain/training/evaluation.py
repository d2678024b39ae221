"""Losses without gradients."""

import numpy as np

from ..backends.operands import IGNORED, wide_dtype
from ..nn import Model, Pass

BATCH_TOKENS = 4096
"""Enough to keep a device busy. No activations are kept, so this takes little memory."""


def total_loss(model: Model, inputs: np.ndarray, targets: np.ndarray) -> tuple[float, int]:
    """The summed loss of a checked batch of any size, and the number of its real targets."""
    backend, total, batch_size = model.backend, 0.0, max(1, BATCH_TOKENS // targets[0].size)
    with backend.active():
        for start in range(0, len(inputs), batch_size):
            x, y = (backend.asarray(array[start : start + batch_size]) for array in (inputs, targets))
            losses = backend.empty((y.size,), wide_dtype(model.dtype))
            model.loss(Pass(backend, model.dtype), x, y, losses)
            total += float(backend.to_numpy(losses).sum(dtype=np.float64))
    return total, int(np.count_nonzero(targets != IGNORED))

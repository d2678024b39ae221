"""Losses without gradients."""

import numpy as np

from ..backends.operands import wide_dtype
from ..nn import Model, Pass

BATCH_ROWS = 4096
"""Enough to keep a device busy. No activations are kept, so this takes little memory."""


def total_loss(model: Model, inputs: np.ndarray, targets: np.ndarray) -> tuple[float, int]:
    """The summed loss of a checked batch of any size, and the number of its real targets."""
    backend, total, each = model.backend, 0.0, model.count(targets[:1])[0]
    batch_size = max(1, BATCH_ROWS // each)
    with backend.active():
        for start in range(0, len(inputs), batch_size):
            x, y = (backend.asarray(array[start : start + batch_size]) for array in (inputs, targets))
            losses = backend.empty((len(y) * each,), wide_dtype(model.dtype))
            model.loss(Pass(backend, model.dtype), x, y, losses)
            total += float(backend.to_numpy(losses).sum(dtype=np.float64))
    return total, model.count(targets)[1]

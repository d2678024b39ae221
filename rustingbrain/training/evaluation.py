"""Measurements without gradients."""

from typing import Any

import numpy as np

from ..backends.operands import Routing, accumulation_dtype
from ..models.transformer import BATCH_ROWS
from ..nn import Model, Pass
from ..nn.paging import Pager


def total_loss(
    model: Model,
    inputs: np.ndarray,
    targets: np.ndarray,
    routings: list[Routing] | None = None,
    weights: np.ndarray | None = None,
    pager: Pager | None = None,
) -> tuple[float, int]:
    """The summed loss of a checked batch of any size, and the number of its real targets.

    `weights` has one factor for each loss.
    """
    backend, total, each = model.backend, 0.0, model.count(targets[:1])[0]
    batch_size = max(1, BATCH_ROWS // max(each, 1))
    with backend.active():
        for start in range(0, len(inputs), batch_size):
            x, y = (backend.asarray(array[start : start + batch_size]) for array in (inputs, targets))
            losses = backend.empty((len(y) * each,), accumulation_dtype(model.dtype))
            model.loss(Pass(backend, model.dtype, routings=routings, pager=pager), x, y, losses)
            on_host = backend.to_numpy(losses).astype(np.float64)
            if weights is not None:
                on_host *= weights[start * each : (start + batch_size) * each]
            total += float(on_host.sum())
    return total, model.count(targets)[1]


def expert_load(model: Model, inputs: Any, targets: Any, most_tokens: int, pager: Pager | None) -> list[list[float]]:
    """By layer and expert, the tokens that it gets as a multiple of its fair share, on the batch's first tokens."""
    inputs, targets = model.check_batch(inputs, targets)
    n = max(1, min(most_tokens, BATCH_ROWS) // targets.shape[1])
    routings: list[Routing] = []
    total_loss(model, inputs[:n], targets[:n], routings, pager=pager)
    counts = [np.diff(model.backend.to_numpy(routing.offsets)) for routing in routings]
    return [(count / count.mean()).round(3).tolist() for count in counts]

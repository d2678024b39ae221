"""Gradient clipping and the optimisers: each one pass over the flat buffers, which also zeroes the gradient."""

import numpy as np

from ..operands import Array, Control, Flat, Status
from .base import CpuBase, or_nothing
from .launch import kernel
from .simd import at, keep_lanes, load, splat, sqrt, store, sum_lanes
from .target import LANES

SPAN = 1 << 14
"""Elements in a task. Few enough that a float32 sum over them loses nothing that matters."""


@kernel
def _squares(task: int, thread: int, gradients: Array, sums: Array) -> None:
    n, total = min((task + 1) * SPAN, len(gradients)), splat(0)
    for j in range(task * SPAN, n, LANES):
        value = load(at(gradients), j, n)
        total += value * value
    sums[task] = sum_lanes(total)


@kernel
def _descend(
    task: int,
    thread: int,
    flat: tuple[Array, Array, int],
    mean: Array,
    square: Array,
    settings: tuple[float, float, float, float, float, float, float, float, float],
) -> None:
    """Adam; or, without `square`, SGD with `mean` as its velocity; or, without either, plain SGD."""
    (values, gradients, n_decayed), n = flat, min((task + 1) * SPAN, len(flat[0]))
    factor, rate, shrink, keep_mean, add_mean, keep_square, add_square, unbias_square, eps = settings
    for j in range(task * SPAN, n, LANES):
        direction = gradient = load(at(gradients), j, n) * factor
        store(at(gradients), j, n, 0)
        if mean.size:
            direction = store(at(mean), j, n, load(at(mean), j, n) * keep_mean + gradient * add_mean)
        if square.size:
            second = store(at(square), j, n, load(at(square), j, n) * keep_square + gradient * gradient * add_square)
            direction /= sqrt(second * unbias_square) + eps
        value = load(at(values), j, n)
        decay = keep_lanes(shrink, 0, max(0, min(n_decayed - j, LANES)), 0)
        store(at(values), j, n, value - (direction * rate + value * decay))


class UpdateKernels(CpuBase):
    def clip_gradient(self, gradients: Array, controls: Array, status: Array, max_norm: float) -> None:
        sums = np.empty(-(-len(gradients) // SPAN))
        _squares(self.threads, len(sums), gradients, sums)
        self._record_norm(sums.sum(), controls, status, max_norm)

    def sgd(
        self, flat: Flat, velocity: Array | None, controls: Array, status: Array, momentum: float, decay: float
    ) -> None:
        lr = controls[Control.LEARNING_RATE]
        self._update(flat, (or_nothing(velocity), or_nothing(None)), status, lr, lr * decay, momentum, 1, 0, 0, 0, 0)

    def adamw(
        self,
        flat: Flat,
        moments: tuple[Array, Array],
        controls: Array,
        status: Array,
        betas: tuple[float, float],
        eps: float,
        decay: float,
    ) -> None:
        lr, (b1, b2), updates = float(controls[Control.LEARNING_RATE]), betas, max(int(status[Status.UPDATES]), 1)
        rate, unbias_square = lr / (1 - b1**updates), 1 / (1 - b2**updates)
        self._update(flat, moments, status, rate, lr * decay, b1, 1 - b1, b2, 1 - b2, unbias_square, eps)

    def _update(self, flat: Flat, moments: tuple[Array, Array], status: Array, *settings: float) -> None:
        if status[Status.SKIPPED_IN_A_ROW]:
            flat.gradients.fill(0)
            return
        buffers, scalars = (flat.values, flat.gradients, flat.n_decayed), (status[Status.FACTOR], *settings)
        _descend(self.threads, -(-len(flat.values) // SPAN), buffers, *moments, tuple(map(float, scalars)))

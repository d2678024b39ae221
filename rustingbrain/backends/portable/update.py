"""Gradient clipping and the optimisers. Decisions are array operations, so nothing is read from the device."""

import numpy as np

from ..base import Backend
from ..operands import Array, Control, Flat, Status

CLIP_EPS = 1e-6


class UpdateKernels(Backend):
    def clip_gradient(self, gradients: Array, controls: Array, status: Array, max_norm: float) -> None:
        xp, scale = self.xp, controls[Control.GRADIENT_SCALE]
        with np.errstate(over="ignore"):
            norm = xp.sqrt((gradients * gradients).sum()) * scale
        good = xp.isfinite(norm)
        status[Status.NORM] = norm
        status[Status.FACTOR] = xp.where(
            good, scale * xp.minimum(1, max_norm / (xp.where(good, norm, 1) + CLIP_EPS)), 0
        )
        status[Status.UPDATES] += good
        status[Status.SKIPPED] += ~good
        status[Status.SKIPPED_IN_A_ROW] = xp.where(good, 0, status[Status.SKIPPED_IN_A_ROW] + 1)

    def sgd(
        self, flat: Flat, velocity: Array | None, controls: Array, status: Array, momentum: float, decay: float
    ) -> None:
        direction = self._clipped(flat, status)
        if velocity is not None:
            direction += momentum * velocity
            self._write_unless_skipped(velocity, direction, status)
        self._descend(flat, direction, controls, status, decay)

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
        gradient, (mean, square) = self._clipped(flat, status), moments
        self._write_unless_skipped(mean, betas[0] * mean + (1 - betas[0]) * gradient, status)
        self._write_unless_skipped(square, betas[1] * square + (1 - betas[1]) * gradient * gradient, status)
        # In float32, 1 - 0.999 ** 1 has only four good digits.
        updates = self.xp.maximum(status[Status.UPDATES], 1).astype(np.float64)
        first, second = ((1 - beta**updates).astype(mean.dtype) for beta in betas)
        self._descend(flat, mean / first / (self.xp.sqrt(square / second) + eps), controls, status, decay)

    def _clipped(self, flat: Flat, status: Array) -> Array:
        return self.xp.where(status[Status.SKIPPED_IN_A_ROW] == 0, flat.gradients, 0) * status[Status.FACTOR]

    def _write_unless_skipped(self, target: Array, value: Array, status: Array) -> None:
        target[...] = self.xp.where(status[Status.SKIPPED_IN_A_ROW] == 0, value, target)

    def _descend(self, flat: Flat, direction: Array, controls: Array, status: Array, decay: float) -> None:
        direction[: flat.n_decayed] += decay * flat.values[: flat.n_decayed]
        self._write_unless_skipped(flat.values, flat.values - controls[Control.LEARNING_RATE] * direction, status)
        flat.gradients.fill(0)
        if flat.rounded is not None:
            flat.rounded[...] = flat.values

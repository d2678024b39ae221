"""What changes when arrays lie in the host's memory: Python can read a number at once, and decide with an `if`."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .base import NumpyMemory
from .operands import FLOAT32, Array, DType, Flat, Weight
from .portable.update import CLIP_EPS, rounded_randomly

_ZERO, _ONE, _LARGE = (np.array(value, np.float32) for value in (0, 1, 80))
"""NumPy takes longer over a Python number than over an array."""


@lru_cache(maxsize=4)
def _ones(n: int, dtype: DType) -> Array:
    """A matmul with these sums a matrix's rows in a third of the time that `sum` takes."""
    return np.ones(n, dtype)


class Rule(NamedTuple):
    """One update as plain numbers, with clipping and bias correction folded in. SGD has no `square`.

    mean = keep_mean * mean + add_mean * gradient
    square = keep_square * square + add_square * gradient ** 2
    value -= rate * mean / (sqrt(square) + eps) + shrink * value
    """

    rate: float
    shrink: float
    add_mean: float
    keep_mean: float
    updates: float
    add_square: float = 0.0
    keep_square: float = 0.0
    eps: float = 0.0


class HostBackend(NumpyMemory):
    @abstractmethod
    def _sum_of_squares(self, gradients: Array) -> float: ...

    @abstractmethod
    def _apply_rule(self, flat: Flat, mean: Array | None, square: Array | None, rule: Rule) -> None:
        """Also zeroes the gradient."""

    def borrow(self, host: np.ndarray, dtype: Any = None) -> Array:
        return np.ascontiguousarray(host, dtype)

    def hand_over(self, array: Array) -> np.ndarray:
        return array if array.dtype is FLOAT32 else self.widen(array)

    # On small arrays the calls to NumPy cost more than the arithmetic. These make as few as they can.

    def dense(self, x: Array, weight: Weight, bias: Array | None = None, wide: bool = False) -> Array:
        if weight.rounded is not None:
            return super().dense(x, weight, bias, wide)
        y = x.dot(weight.value.T)
        if bias is not None:
            y += bias[None]  # as a row, which for a single one spares the broadcast
        return y

    def dense_backward(
        self, dy: Array, x: Array, weight: Weight, dweight: Array | None, dbias: Array | None, dx: Array | None
    ) -> None:
        if weight.rounded is not None:
            super().dense_backward(dy, x, weight, dweight, dbias, dx)
            return
        if dweight is not None:
            dweight += dy.T.dot(x)
        if dbias is not None:
            dbias += _ones(len(dy), dy.dtype).dot(dy)
        if dx is not None:
            dy.dot(weight.value, dx)

    def activate(self, z: Array, name: str) -> Array:
        if z.dtype is FLOAT32:
            if name == "relu":
                return np.maximum(z, _ZERO)
            if name == "sigmoid":
                e = np.exp(np.minimum(z, _LARGE))
                return e / (e + _ONE)
        return super().activate(z, name)

    def activate_backward(self, dy: Array, z: Array, y: Array, name: str) -> Array:
        if name == "relu" and z.dtype is FLOAT32:
            dz = (y > _ZERO).astype(FLOAT32)
            dz *= dy
            return dz
        return super().activate_backward(dy, z, y, name)

    def clip_gradient(self, gradients: Array, controls: Array, status: Array, max_norm: float) -> None:
        _, scale = controls.tolist()
        _, _, updates, skipped, in_a_row = status.tolist()
        norm = math.sqrt(self._sum_of_squares(gradients)) * scale
        if math.isfinite(norm):
            status[:] = norm, scale * min(1, max_norm / (norm + CLIP_EPS)), updates + 1, skipped, 0
        else:
            status[:] = norm, 0, updates, skipped + 1, in_a_row + 1
            gradients.fill(0)

    def sgd(
        self, flat: Flat, velocity: Array | None, controls: Array, status: Array, momentum: float, decay: float
    ) -> None:
        lr, _ = controls.tolist()
        _, factor, updates, _, skip = status.tolist()
        if not skip:
            self._apply_rule(flat, velocity, None, Rule(lr, lr * decay, factor, momentum, updates))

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
        lr, _ = controls.tolist()
        _, factor, updates, _, skip = status.tolist()
        b1, b2 = betas
        if not skip:
            root = math.sqrt(1 - b2**updates)
            rate = lr * root / (1 - b1**updates)
            rule = Rule(rate, lr * decay, (1 - b1) * factor, b1, updates, (1 - b2) * factor**2, b2, eps * root)
            self._apply_rule(flat, *moments, rule)


class TinyBackend(HostBackend):
    """The CPU backend for a model so small that the number of NumPy calls is all that counts. It compiles nothing."""

    name = "cpu"

    def describe(self) -> str:
        return f"NumPy {np.__version__} alone, for a tiny model"

    def repeatable(self, step: Callable[..., None]) -> Callable[..., None]:
        return step

    def _sum_of_squares(self, gradients: Array) -> float:
        return float(gradients.dot(gradients))

    def _apply_rule(self, flat: Flat, mean: Array | None, square: Array | None, rule: Rule) -> None:
        if mean is not None and mean.itemsize == 2:
            mean32, square32 = mean.astype(FLOAT32), None if square is None else square.astype(FLOAT32)
            self._apply_rule(flat, mean32, square32, rule)
            for moment, value, shift in ((mean, mean32, 0), (square, square32, 16)):
                if moment is not None:
                    bits = rounded_randomly(np, value, np.array([rule.updates]), flat.first, shift)
                    moment.view(np.uint16)[...] = bits
            return
        values, gradient = flat.values, flat.gradients
        direction = gradient * rule.add_mean
        if mean is not None:
            mean *= rule.keep_mean
            mean += direction
            direction = mean
        if square is not None:
            square *= rule.keep_square
            square += gradient * rule.add_square * gradient
            direction = direction / (np.sqrt(square) + rule.eps)
        if rule.shrink:
            values[: flat.n_decayed] *= 1 - rule.shrink
        values -= rule.rate * direction
        gradient.fill(0)
        if flat.rounded is not None:
            flat.rounded[...] = values

"""Gradient clipping and the optimisers: each one pass over the flat buffers, which also zeroes the gradient."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..host import Rule
from ..operands import Array, Flat
from .launch import kernel
from .rounding import store_moment
from .simd import at, keep_lanes, load, splat, sqrt, store, sum_lanes
from .target import LANES
from .tasks import or_nothing

if TYPE_CHECKING:
    from . import CpuBackend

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
def _descend(task: int, thread: int, flat: Any, mean: Array, square: Array, rule: Any) -> None:
    values, gradients, n_decayed, first = flat
    n = min((task + 1) * SPAN, len(values))
    rate, shrink, add_mean, keep_mean, updates, add_square, keep_square, eps = rule
    for j in range(task * SPAN, n, LANES):
        gradient = load(at(gradients), j, n)
        store(at(gradients), j, n, 0)
        direction = gradient * add_mean
        if mean.size:
            direction += load(at(mean), j, n) * keep_mean
            store_moment(at(mean), j, n, direction, int(updates), first, 0)
        if square.size:
            second = load(at(square), j, n) * keep_square + gradient * add_square * gradient
            store_moment(at(square), j, n, second, int(updates), first, 16)
            direction /= sqrt(second) + eps
        value = load(at(values), j, n)
        decay = keep_lanes(shrink, 0, max(0, min(n_decayed - j, LANES)), 0)
        store(at(values), j, n, value - (direction * rate + value * decay))


def sum_of_squares(backend: "CpuBackend", gradients: Array) -> float:
    sums = np.empty(-(-len(gradients) // SPAN))
    _squares(backend.threads, len(sums), gradients, sums)
    return float(np.add.reduce(sums))


def apply_rule(backend: "CpuBackend", flat: Flat, mean: Array | None, square: Array | None, rule: Rule) -> None:
    buffers = flat.values, flat.gradients, flat.n_decayed, flat.first
    n_tasks = -(-len(flat.values) // SPAN)
    _descend(backend.threads, n_tasks, buffers, or_nothing(mean), or_nothing(square), tuple(map(float, rule)))

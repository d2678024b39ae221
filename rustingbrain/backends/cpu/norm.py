"""Residual addition with RMSNorm. A row is read twice, the second time from the level 1 cache."""

import math

from ..operands import FLOAT32, Array
from .launch import PoolBackend, kernel, or_no_rows, row_tasks, task_rows
from .simd import at, load, splat, store, sum_lanes
from .target import LANES


@kernel
def _forward(
    task: int, thread: int, size: int, x: Array, branch: Array, gain: Array, eps: float, total: Array, y: Array,
    scale: Array,
) -> None:  # fmt: skip
    n = x.shape[1]
    for i in task_rows(task, size, len(x)):
        squares = splat(0)
        for j in range(0, n, LANES):
            value = load(at(x, i), j, n)
            if branch.size:
                value = store(at(total, i), j, n, value + load(at(branch, i), j, n))
            squares += value * value
        scale[i] = factor = 1 / math.sqrt(sum_lanes(squares) / n + eps)
        for j in range(0, n, LANES):
            store(at(y, i), j, n, load(at(total, i), j, n) * factor * load(at(gain), j, n))


@kernel
def _backward(
    task: int, thread: int, size: int, dy: Array, dtotal: Array, total: Array, scale: Array, gain: Array, dx: Array,
    dgains: Array,
) -> None:  # fmt: skip
    n, dgain = dy.shape[1], at(dgains, task)
    for j in range(0, n, LANES):
        store(dgain, j, n, 0)
    for i in task_rows(task, size, len(dy)):
        along, factor = splat(0), scale[i]
        for j in range(0, n, LANES):
            part = load(at(dy, i), j, n) * load(at(total, i), j, n) * factor
            store(dgain, j, n, load(dgain, j, n) + part)
            along += part * load(at(gain), j, n)
        pull = splat(sum_lanes(along) / n * factor)
        for j in range(0, n, LANES):
            value = (load(at(dy, i), j, n) * load(at(gain), j, n) - load(at(total, i), j, n) * pull) * factor
            store(at(dx, i), j, n, value + load(at(dtotal, i), j, n) if dtotal.size else value)


def rms_norm(
    backend: PoolBackend, x: Array, branch: Array | None, gain: Array, eps: float
) -> tuple[Array, Array, Array]:
    total = x if branch is None else backend.empty(x.shape, x.dtype)
    y, scale = backend.empty(x.shape, x.dtype), backend.empty((len(x),), FLOAT32)
    backend.launch_rows(_forward, x, or_no_rows(branch, x), gain, float(eps), total, y, scale)
    return total, y, scale


def rms_norm_backward(
    backend: PoolBackend, dy: Array, dtotal: Array | None, total: Array, scale: Array, gain: Array, dgain: Array | None
) -> Array:
    dx, dgains = backend.empty(dy.shape, dy.dtype), backend.empty((row_tasks(dy)[0], len(gain)), FLOAT32)
    backend.launch_rows(_backward, dy, or_no_rows(dtotal, dy), total, scale, gain, dx, dgains)
    if dgain is not None:
        dgain += dgains.sum(axis=0)
    return dx

"""Addition, SwiGLU and dropout."""

import numpy as np

from ..operands import FLOAT32, Array
from ..portable.elementwise import DROPOUT_BITS, dropout_threshold, mix
from .jit import helper
from .launch import PoolBackend, kernel, or_nothing, task_rows
from .simd import at, exp, load, splat, store, sum_lanes
from .target import LANES

_mix = helper(mix)


@kernel
def _add(task: int, thread: int, size: int, a: Array, b: Array, y: Array) -> None:
    n = a.shape[1]
    for i in task_rows(task, size, len(a)):
        for j in range(0, n, LANES):
            store(at(y, i), j, n, load(at(a, i), j, n) + load(at(b, i), j, n))


@kernel
def _swiglu(task: int, thread: int, size: int, y: Array, gate_up: Array, row_scale: Array) -> None:
    n = y.shape[1]
    for i in task_rows(task, size, len(y)):
        scale = splat(row_scale[i] if row_scale.size else 1)
        for j in range(0, n, LANES):
            gate, up = load(at(gate_up, i), j, n), load(at(gate_up, i, n), j, n)
            store(at(y, i), j, n, gate * up * scale / (1 + exp(0 - gate)))


@kernel
def _swiglu_backward(
    task: int, thread: int, size: int, dy: Array, gate_up: Array, row_scale: Array, dgate_up: Array, drow_scale: Array
) -> None:
    n = dy.shape[1]
    for i in task_rows(task, size, len(dy)):
        scale, dscale = splat(row_scale[i] if row_scale.size else 1), splat(0)
        for j in range(0, n, LANES):
            gate, up, d = load(at(gate_up, i), j, n), load(at(gate_up, i, n), j, n), load(at(dy, i), j, n)
            sigmoid = 1 / (1 + exp(0 - gate))
            silu = gate * sigmoid
            dscale += d * silu * up
            d *= scale
            store(at(dgate_up, i), j, n, d * up * (sigmoid + silu * (1 - sigmoid)))
            store(at(dgate_up, i, n), j, n, d * silu)
        if row_scale.size:
            drow_scale[i] = sum_lanes(dscale)


@kernel
def _dropout(
    task: int, thread: int, size: int, x: Array, key: int, first_row: int, threshold: int, scale: float, masks: Array,
    y: Array,
) -> None:  # fmt: skip
    n, mask = x.shape[1], at(masks, thread)
    for i in task_rows(task, size, len(x)):
        row_key = _mix(_mix(np.uint32(key)) ^ np.uint32(first_row + i))
        for j in range(n):
            mask[j] = scale if _mix(row_key ^ np.uint32(j)) >> np.uint32(32 - DROPOUT_BITS) >= threshold else 0
        for j in range(0, n, LANES):
            store(at(y, i), j, n, load(at(x, i), j, n) * load(mask, j, n))


def add(backend: PoolBackend, a: Array, b: Array) -> Array:
    y = backend.empty(a.shape, a.dtype)
    backend.launch_rows(_add, *(x.reshape(len(a), -1) for x in (a, b, y)))
    return y


def swiglu(backend: PoolBackend, gate_up: Array, row_scale: Array | None = None) -> Array:
    y = backend.empty((len(gate_up), gate_up.shape[1] // 2), gate_up.dtype)
    backend.launch_rows(_swiglu, y, gate_up, or_nothing(row_scale))
    return y


def swiglu_backward(
    backend: PoolBackend, dy: Array, gate_up: Array, row_scale: Array | None
) -> tuple[Array, Array | None]:
    dgate_up = backend.empty(gate_up.shape, gate_up.dtype)
    drow_scale = None if row_scale is None else backend.empty(row_scale.shape, FLOAT32)
    backend.launch_rows(_swiglu_backward, dy, gate_up, or_nothing(row_scale), dgate_up, or_nothing(drow_scale))
    return dgate_up, drow_scale


def dropout(backend: PoolBackend, x: Array, rate: float, key: Array, site: int, first_row: int) -> Array:
    y, masks = backend.empty(x.shape, x.dtype), backend.scratch(x.shape[1])
    backend.launch_rows(_dropout, x, int(key[0]) ^ site, first_row, dropout_threshold(rate), 1 / (1 - rate), masks, y)
    return y

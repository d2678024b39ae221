"""Addition, SwiGLU and dropout."""

import numpy as np

from ..base import Backend
from ..operands import FLOAT32, Array
from ..overrides import runs
from ..portable.elementwise import DROPOUT_BITS, dropout_threshold, mix
from .jit import helper
from .launch import NOTHING, TASK_ELEMENTS, PoolBackend, kernel, or_nothing, task_rows
from .simd import at, exp, load, splat, store, sum_lanes
from .target import LANES

_mix = helper(mix)


@kernel
def _copy(task: int, thread: int, size: int, target: Array, source: Array, to: int, of: int, n: int) -> None:
    for i in task_rows(task, size, len(target)):
        for j in range(0, n, LANES):
            store(at(target, i, to), j, n, load(at(source, min(i, len(source) - 1), of), j, n))


@kernel
def _sum(task: int, thread: int, x: Array, sums: Array) -> None:
    first = task * TASK_ELEMENTS
    n, even, odd = min(TASK_ELEMENTS, len(x) - first), splat(0), splat(0)
    for j in range(0, n, 2 * LANES):
        even += load(at(x, first), j, n)
        if j + LANES < n:
            odd += load(at(x, first), j + LANES, n)
    sums[task] = sum_lanes(even + odd)


@kernel
def _add(task: int, thread: int, size: int, a: Array, b: Array, y: Array) -> None:
    n = a.shape[1]
    for i in task_rows(task, size, len(a)):
        for j in range(0, n, LANES):
            store(at(y, i), j, n, load(at(a, i), j, n) + load(at(b, i), j, n))


@kernel
def _swiglu(task: int, thread: int, size: int, y: Array, gates: Array, ups: Array, row_scale: Array) -> None:
    """It reads the first columns of gates and the last of ups, so both may be one fused array."""
    n = y.shape[1]
    for i in task_rows(task, size, len(y)):
        scale = splat(row_scale[i] if row_scale.size else 1)
        for j in range(0, n, LANES):
            gate, up = load(at(gates, i), j, n), load(at(ups, i, ups.shape[1] - n), j, n)
            store(at(y, i), j, n, gate * up * scale / (1 + exp(0 - gate)))


@kernel
def _swiglu_backward(
    task: int, thread: int, size: int, dy: Array, gates: Array, ups: Array, row_scale: Array, dgates: Array,
    dups: Array, drow_scale: Array,
) -> None:  # fmt: skip
    n = dy.shape[1]
    for i in task_rows(task, size, len(dy)):
        scale, dscale = splat(row_scale[i] if row_scale.size else 1), splat(0)
        for j in range(0, n, LANES):
            gate, up = load(at(gates, i), j, n), load(at(ups, i, ups.shape[1] - n), j, n)
            d = load(at(dy, i), j, n)
            sigmoid = 1 / (1 + exp(0 - gate))
            silu = gate * sigmoid
            dscale += d * silu * up
            d *= scale
            store(at(dgates, i), j, n, d * up * (sigmoid + silu * (1 - sigmoid)))
            store(at(dups, i, ups.shape[1] - n), j, n, d * silu)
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


def copy_columns(backend: PoolBackend, source: Array, target: Array, first: int = 0) -> None:
    (rows, n), width = source.shape, target.shape[1]
    if target.size < 4 * TASK_ELEMENTS or rows not in (1, len(target)) or first > abs(width - n):
        Backend.copy_columns(backend, source, target, first)  # which also refuses what does not fit
    else:
        backend.launch_rows(_copy, target, source, *((first, 0, n) if n <= width else (0, first, width)))


def sum(backend: PoolBackend, x: Array) -> Array:
    if len(x) < 2 * TASK_ELEMENTS:
        return x.sum()
    sums = backend.empty((-(-len(x) // TASK_ELEMENTS),), FLOAT32)
    _sum(backend.threads, len(sums), x, sums)
    return sums.sum()


def add(backend: PoolBackend, a: Array, b: Array) -> Array:
    y = backend.empty(a.shape, a.dtype)
    backend.launch_rows(_add, *(x.reshape(len(a), -1) for x in (a, b, y)))
    return y


def swiglu(backend: PoolBackend, gate_up: Array, row_scale: Array | None = None) -> Array:
    y = backend.empty((len(gate_up), gate_up.shape[1] // 2), gate_up.dtype)
    backend.launch_rows(_swiglu, y, gate_up, gate_up, or_nothing(row_scale))
    return y


def swiglu_backward(
    backend: PoolBackend, dy: Array, gate_up: Array, row_scale: Array | None
) -> tuple[Array, Array | None]:
    dgate_up = backend.empty(gate_up.shape, gate_up.dtype)
    drow_scale = None if row_scale is None else backend.empty(row_scale.shape, FLOAT32)
    gradients = dgate_up, dgate_up, or_nothing(drow_scale)
    backend.launch_rows(_swiglu_backward, dy, gate_up, gate_up, or_nothing(row_scale), *gradients)
    return dgate_up, drow_scale


def swiglu_apart(backend: PoolBackend, gate: Array, up: Array) -> Array:
    if not runs(backend, swiglu):
        return Backend.swiglu_apart(backend, gate, up)
    y = backend.empty(gate.shape, gate.dtype)
    backend.launch_rows(_swiglu, y, gate, up, NOTHING)
    return y


def swiglu_apart_backward(backend: PoolBackend, dy: Array, gate: Array, up: Array) -> tuple[Array, Array]:
    if not runs(backend, swiglu_backward):
        return Backend.swiglu_apart_backward(backend, dy, gate, up)
    dgate, dup = backend.empty(gate.shape, gate.dtype), backend.empty(up.shape, up.dtype)
    backend.launch_rows(_swiglu_backward, dy, gate, up, NOTHING, dgate, dup, NOTHING)
    return dgate, dup


def dropout(backend: PoolBackend, x: Array, rate: float, key: Array, site: int, first_row: int) -> Array:
    y, masks = backend.empty(x.shape, x.dtype), backend.scratch(x.shape[1])
    backend.launch_rows(_dropout, x, int(key[0]) ^ site, first_row, dropout_threshold(rate), 1 / (1 - rate), masks, y)
    return y

"""Makes int8 weights, and expands them for the kernels that do not read codes."""

from typing import Any

import numpy as np

from ..operands import BFLOAT16, FLOAT32, GROUP, Array, DType, Int8Weight
from ..quantizing import MAX_CODE, MIN_SCALE
from . import memory
from .jit import helper
from .launch import PoolBackend, kernel, task_rows
from .packing import NO_ROWS, TASK_DEPTH, count_panels, pack_columns, pack_rows, panels_shape, per_word
from .simd import at, load, max_lane, maximum, splat, store, sum_lanes
from .target import LANES, PANEL


@kernel
def _quantize(task: int, thread: int, size: int, matrix: Array, codes: Array, scales: Array) -> None:
    n = matrix.shape[1]
    for i in task_rows(task, size, len(matrix)):
        for start in range(0, n, GROUP):
            peaks = faults = splat(0)
            for j in range(start, start + GROUP, LANES):
                x = load(at(matrix, i), j, n)
                peaks, faults = maximum(maximum(x, 0 - x), peaks), faults + x * 0
            scale = (max_lane(peaks) + sum_lanes(faults)) / np.float32(MAX_CODE)
            scales[i, start // GROUP] = scale
            for j in range(start, start + GROUP, LANES):
                store(at(codes, i), j, j + LANES, load(at(matrix, i), j, n) / max(scale, MIN_SCALE))


@helper
def _expand_row(target: Any, n: int, codes: Array, scales: Array, row: int) -> None:
    for j in range(0, n, LANES):
        store(target, j, n, load(at(codes, row), j, j + LANES) * scales[row, j // GROUP])


@kernel
def gather(task: int, thread: int, size: int, y: Array, ids: Array, codes: Array, scales: Array) -> None:
    for i in task_rows(task, size, len(y)):
        _expand_row(at(y, i), y.shape[1], codes, scales, ids[i])


@kernel
def _pack(task: int, thread: int, packed: Array, codes: Array, scales: Array, n_rows: int, plain: Array) -> None:
    matrix, panel = divmod(task, count_panels(n_rows))
    count, n = min(PANEL, n_rows - panel * PANEL), plain.shape[2]
    for i in range(count):
        _expand_row(at(plain, thread, i), n, codes, scales, matrix * n_rows + panel * PANEL + i)
    pack_columns(packed, task, plain[thread], (0, count, 0, n))


@kernel
def _pack_rows(task: int, thread: int, packed: Array, codes: Array, scales: Array, n_rows: int, plain: Array) -> None:
    matrix, block = divmod(task, (n_rows + TASK_DEPTH - 1) // TASK_DEPTH)
    top, n = block * TASK_DEPTH, plain.shape[2]
    count = min(TASK_DEPTH, n_rows - top)
    for i in range(count):
        _expand_row(at(plain, thread, i), n, codes, scales, matrix * n_rows + top + i)
    pack_rows(packed[matrix * count_panels(n) :], top // per_word(packed), plain[thread], NO_ROWS, (0, count, 0, n))


def pack_int8(threads: int, weight: Int8Weight, dtype: DType, forward: bool) -> Array:
    """What `pack_transposed` gives for its values or, for the backward, `pack_stack`."""
    n_out, n_in = weight.shape[-2:]
    n_matrices, operands = len(weight.codes) // n_out, (weight.codes, weight.scales, n_out)
    plain = memory.scratch(threads, (max(PANEL, TASK_DEPTH), n_in), dtype)
    if forward:
        packed = memory.empty(panels_shape(n_matrices * count_panels(n_out), n_in, dtype), dtype)
        _pack(threads, len(packed), packed, *operands, plain)
    else:
        packed = memory.empty(panels_shape(n_matrices * count_panels(n_in), n_out, dtype), dtype)
        _pack_rows(threads, n_matrices * -(-n_out // TASK_DEPTH), packed, *operands, plain)
    return packed


def quantized(backend: PoolBackend, host: np.ndarray, dtype: DType) -> Int8Weight:
    matrix = np.ascontiguousarray(host.reshape(-1, host.shape[-1]), BFLOAT16 if host.dtype == BFLOAT16 else FLOAT32)
    shape = len(matrix), -(-matrix.shape[1] // GROUP)
    codes, scales = backend.zeros((*shape, GROUP), np.int8), backend.zeros(shape)
    backend.launch_rows(_quantize, matrix, codes, scales)
    return Int8Weight(codes, scales, host.shape, dtype)

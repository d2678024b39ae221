"""Expands int8 weights for the kernels that do not read codes."""

from typing import Any

from ..operands import GROUP, Array, DType, Int8Weight
from . import memory
from .base import task_rows
from .jit import helper
from .launch import kernel
from .packing import count_panels, pack_columns, panels_shape
from .simd import at, load, store
from .target import LANES, PANEL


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


def pack_int8(threads: int, weight: Int8Weight, dtype: DType) -> Array:
    """What `pack_transposed` gives for its values."""
    n_out, n_in = weight.shape[-2:]
    packed = memory.empty(panels_shape(len(weight.codes) // n_out * count_panels(n_out), n_in, dtype), dtype)
    plain = memory.scratch(threads, (PANEL, n_in), dtype)
    _pack(threads, len(packed), packed, weight.codes, weight.scales, n_out, plain)
    return packed

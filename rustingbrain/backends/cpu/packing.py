"""Lays a matrix out as the right operand of a GEMM: *panels* of PANEL columns, each contiguous along the depth.

Packed memory is [panels, words, PANEL words]. In bfloat16 a word holds two neighbours along the depth, and an odd
depth ends in a zero. Columns past the matrix's edge hold finite junk, which no GEMM stores.
"""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic, register_jitable

from ..operands import Array, DType
from . import memory, simd
from .jit import helper
from .launch import kernel
from .simd import HALVES, I64, WORDS, at
from .target import LANES, PANEL

NO_ROWS = np.empty(0, np.int32)
"""In place of a list of rows to gather: take them in order."""

TASK_DEPTH = 32
"""Rows that one task packs, across all panels: reading whole rows suits the hardware prefetcher."""


@helper
def per_word(packed: Array) -> int:
    return 4 // packed.itemsize


@helper
def n_words(depth: int, packed: Array) -> int:
    return (depth * packed.itemsize + 3) // 4


@intrinsic
def _join_rows(_: Any, target: Any, upper: Any, lower: Any, j: Any, n: Any, n_lower: Any) -> Any:
    """Words j to j + LANES of a panel's row, from one source row or, in bfloat16, two."""

    def codegen(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        place, j = builder.bitcast(args[0], simd.I32.as_pointer()), args[3]

        def read(row: Any, n: Any) -> Any:
            return simd.read(builder, builder.gep(row, [j]), simd.stored_as(upper), builder.sub(n, j))

        words = read(args[1], args[4])
        if simd.stored_as(target) == HALVES:
            halves = simd.narrowed(builder, words), simd.narrowed(builder, read(args[2], args[5]))
            words = simd.shuffle(builder, *halves, [lane + side * LANES for lane in range(LANES) for side in (0, 1)])
        else:
            words = simd.widened(builder, words)
        simd.write(builder, builder.gep(place, [j]), words)

    return types.void(target, upper, lower, types.int64, types.int64, types.int64), codegen


@intrinsic
def _transpose(_: Any, target: Any, source: Any, stride: Any, rows: Any, depth: Any) -> Any:
    """LANES source rows of LANES words each become LANES words in each of LANES rows of a panel."""

    def codegen(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        place, (first, stride, rows, depth) = builder.bitcast(args[0], simd.I32.as_pointer()), args[1:]
        kind, paired, block = simd.stored_as(source), simd.stored_as(target) == HALVES, []
        for i in range(LANES):
            row = builder.gep(
                first, [builder.mul(builder.select(builder.icmp_signed("<", I64(i), rows), I64(i), I64(0)), stride)]
            )
            words = simd.read(builder, row, kind, depth)
            if paired:
                more = simd.read(builder, builder.gep(row, [I64(LANES)]), kind, builder.sub(depth, I64(LANES)))
                halves = simd.narrowed(builder, words), simd.narrowed(builder, more)
                words = simd.shuffle(builder, *halves, list(range(2 * LANES)))
            else:
                words = simd.widened(builder, words)
            block.append(builder.bitcast(words, WORDS))
        zipped = [lane + side * LANES for lane in range(LANES) for side in (0, 1)]
        for _ in range(LANES.bit_length() - 1):  # log2(LANES) perfect shuffles are a transposition
            pairs = zip(block[: LANES // 2], block[LANES // 2 :], strict=True)
            block = [simd.shuffle(builder, a, b, lanes) for a, b in pairs for lanes in (zipped[:LANES], zipped[LANES:])]
        for i, words in enumerate(block):
            with builder.if_then(builder.icmp_signed("<", I64(i * (2 if paired else 1)), depth), likely=True):
                simd.write(builder, builder.gep(place, [I64(i * PANEL)]), words)

    return types.void(target, source, types.int64, types.int64, types.int64), codegen


@helper
def pack_rows(packed: Array, word: int, x: Array, rows: Array, box: tuple[int, int, int, int]) -> None:
    """Pack x[top:bottom, left:right], whose rows are the depth, into packed[:, word:]."""
    top, bottom, left, right = box
    for i in range(n_words(bottom - top, packed)):
        upper = top + i * per_word(packed)
        lower = min(upper + 1, bottom - 1)
        paired = lower > upper
        if rows.size:
            upper, lower = rows[upper], rows[lower]
        for column in range(left, right, PANEL):
            target, n = at(packed, (column - left) // PANEL, word + i), min(PANEL, right - column)
            for j in range(0, n, LANES):
                _join_rows(target, at(x, upper, column), at(x, lower, column), j, n, n if paired else 0)


@helper
def pack_columns(packed: Array, panel: int, x: Array, box: tuple[int, int, int, int]) -> None:
    """Pack x[top:bottom, left:right], whose columns are the depth, into one panel: at most PANEL rows."""
    top, bottom, left, right = box
    pair = per_word(packed)
    for row in range(top, bottom, LANES):
        for column in range(left, right, LANES * pair):
            target = at(packed, panel, (column - left) // pair, (row - top) * pair)
            _transpose(target, at(x, row, column), x.shape[1], bottom - row, right - column)


def panels_shape(n_panels: int, depth: int, dtype: DType, spare_words: int = 0) -> tuple[int, int, int]:
    pair = 4 // dtype.itemsize
    return n_panels, -(-depth // pair) + spare_words, PANEL * pair


@register_jitable
def count_panels(columns: int) -> int:
    return (columns + PANEL - 1) // PANEL


@kernel
def _pack_transposed(task: int, thread: int, packed: Array, stack: Array, n_rows: int) -> None:
    matrix, panel = divmod(task, count_panels(n_rows))
    top = matrix * n_rows + panel * PANEL
    pack_columns(packed, task, stack, (top, min(top + PANEL, (matrix + 1) * n_rows), 0, stack.shape[1]))


def pack_transposed(threads: int, stack: Array, dtype: DType) -> Array:
    """The transposes of [matrices, out, in], one after another."""
    n_matrices, n_out, n_in = stack.shape
    packed = memory.empty(panels_shape(n_matrices * count_panels(n_out), n_in, dtype), dtype)
    _pack_transposed(threads, len(packed), packed, stack.reshape(-1, n_in), n_out)
    return packed


@helper
def find_block(offsets: Array, block: int, size: int) -> tuple[int, int, int]:
    """Cut each segment into blocks of at most `size` rows: the segment and rows of one. Past the last it is empty."""
    for segment in range(len(offsets) - 1):
        top, bottom = offsets[segment], offsets[segment + 1]
        count = (bottom - top + size - 1) // size
        if block < count:
            return segment, top + block * size, min(bottom, top + (block + 1) * size)
        block -= count
    return 0, 0, 0


def count_blocks(offsets: Array, size: int) -> int:
    """No fewer than `find_block` finds."""
    return -(-int(offsets[-1]) // size) + len(offsets) - 2


@helper
def first_word(offsets: Array, segment: int, packed: Array) -> int:
    """Where a segment starts when they lie end to end. Each has one spare word, in case its depth is odd."""
    return offsets[segment] // per_word(packed) + segment


@kernel
def _pack_segments(task: int, thread: int, packed: Array, x: Array, rows: Array, offsets: Array, apart: bool) -> None:
    segment, top, bottom = find_block(offsets, task, TASK_DEPTH)
    panel, word = 0, (top - offsets[segment]) // per_word(packed)
    if apart:
        panel = segment * count_panels(x.shape[1])
    else:
        word += first_word(offsets, segment, packed)
    pack_rows(packed[panel:], word, x, rows, (top, bottom, 0, x.shape[1]))


def pack_stack(threads: int, stack: Array, dtype: DType) -> Array:
    """The matrices of [matrices, depth, columns], one after another."""
    n_matrices, depth, columns = stack.shape
    packed = memory.empty(panels_shape(n_matrices * count_panels(columns), depth, dtype), dtype)
    offsets, rows = np.arange(0, (n_matrices + 1) * depth, depth, dtype=np.int32), stack.reshape(-1, columns)
    _pack_segments(threads, count_blocks(offsets, TASK_DEPTH), packed, rows, NO_ROWS, offsets, True)
    return packed


def pack_segments(threads: int, x: Array, rows: Array, offsets: Array) -> Array:
    """x[rows], whose segments lie end to end along the depth."""
    packed = memory.empty(panels_shape(count_panels(x.shape[1]), int(offsets[-1]), x.dtype, len(offsets) - 1), x.dtype)
    _pack_segments(threads, count_blocks(offsets, TASK_DEPTH), packed, x, rows, offsets, False)
    return packed

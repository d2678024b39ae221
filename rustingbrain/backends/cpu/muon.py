"""Muon. A matrix X is orthogonalised where its gradient lies, in phases that are each cut into independent parts.

Each Newton-Schulz step packs X along both sides, and multiplies only panels: one read across, by one read down. The
Gram matrix G is taken on X's short side. It and the factor a + b G + c G G are symmetric, so only their lower blocks
are computed, and packing mirrors them. With enough matrices one thread takes each through all phases, in its own cache.
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic, register_jitable
from numba.np.arrayobj import populate_array

from ..operands import FLOAT32, Array, DType, Flat, Stack
from ..portable.update import NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, SMALLEST_NORM, muon_scale
from .jit import helper
from .launch import PoolBackend, kernel
from .packing import count_panels, pack_columns, pack_rows, panels_shape, per_word
from .simd import I64, at, load, splat, store, sum_lanes
from .target import LANES, PANEL
from .tile import WORD_ROW, multiply
from .update import store_moment

MOMENTUM, NORMALISE, PACK, GRAM, MIRROR, POLYNOMIAL, APPLY, DESCEND = range(8)
PHASES = np.array(
    [MOMENTUM, NORMALISE, *[PACK, GRAM, MIRROR, POLYNOMIAL, MIRROR, APPLY] * NEWTON_SCHULZ_STEPS, DESCEND]
)

BLOCK_WORDS = 512
"""The depth that is multiplied at a time, which stays in the level 2 cache."""
SMALL, LARGE = 1 << 17, 1 << 21
"""A matrix of up to SMALL elements is not worth a launch a phase, and one past LARGE not scratch for every thread."""


@intrinsic
def _matrix(_: Any, pointer: Any, shape: Any) -> Any:
    """The float32 matrix that lies there. Numba's own `carray` and `reshape` need its runtime."""
    kind = types.float32[:, ::1]

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        array, sides = context.make_array(kind)(context, builder), cgutils.unpack_tuple(builder, args[1])
        populate_array(array, args[0], sides, [builder.mul(sides[1], I64(4)), I64(4)], I64(4), None)
        return array._getvalue()

    return kind(pointer, shape), codegen


@helper
def _multiply_panels(out: Any, a: Array, i: int, b: Array, j: int, rows: int, columns: int) -> None:
    """out, a float32 pointer and its row stride, = the transpose of a's panel i times b's panel j."""
    for word in range(0, a.shape[1], BLOCK_WORDS):
        left, right = (at(a, i, word), 4, WORD_ROW), (at(b, j, word), at(b, j + 1, word))
        multiply(left, right, min(BLOCK_WORDS, a.shape[1] - word), (word > 0, out[0], out[1]), out, rows, columns)


@helper
def _symmetric_block(phase: int, part: int, gram: Array, packed: Array, tile: Array) -> None:
    """Parts count the lower blocks row by row."""
    i = (int(math.sqrt(8 * part + 1)) - 1) // 2
    j = part - i * (i + 1) // 2
    rows, n = min(PANEL, len(gram) - i * PANEL), min(PANEL, len(gram) - j * PANEL)
    if phase == GRAM:
        _multiply_panels((at(gram, i * PANEL, j * PANEL), gram.strides[0]), packed, i, packed, j, rows, n)
        return
    a, b, c = NEWTON_SCHULZ
    _multiply_panels((at(tile), tile.strides[0]), packed, i, packed, j, rows, n)
    for r in range(rows):
        row = at(gram, i * PANEL + r, j * PANEL)
        for k in range(0, n, LANES):
            store(row, k, n, load(row, k, n) * b + load(at(tile, r), k, n) * c)
        if i == j:
            row[r] += np.float32(a)


@helper
def _elementwise(phase: int, part: int, start: int, stop: int, buffers: Any, sums: Array, rule: Any) -> None:
    values, gradients, mean, first = buffers
    rate, shrink, add, keep, updates = rule
    x = at(gradients)
    if phase == MOMENTUM:
        total = splat(0)
        for j in range(start, stop, LANES):
            fresh = load(x, j, stop) * add
            moment = load(at(mean), j, stop) * keep + fresh
            store_moment(at(mean), j, stop, moment, int(updates), first, 0)
            ahead = store(x, j, stop, moment * keep + fresh)
            total += ahead * ahead
        sums[part] = sum_lanes(total)
    elif phase == NORMALISE:
        scale = 1 / max(math.sqrt(sums.sum()), SMALLEST_NORM)
        for j in range(start, stop, LANES):
            store(x, j, stop, load(x, j, stop) * scale)
    else:
        for j in range(start, stop, LANES):
            value = load(at(values), j, stop)
            store(at(values), j, stop, value - (load(x, j, stop) * rate + value * shrink))
            store(x, j, stop, 0)


@register_jitable
def _n_parts(phase: int, rows: int, columns: int) -> int:
    n = count_panels(min(rows, columns))
    if phase == GRAM or phase == POLYNOMIAL:  # noqa: SIM109 (compiled)
        return n * (n + 1) // 2
    return n if phase == MIRROR else count_panels(rows)


@helper
def _run(
    phase: int, part: int, start: int, shape: Any, buffers: Any, scratch: Any, slot: int, tile: Array, rule: Any
) -> None:
    rows, columns = shape
    top = part * PANEL
    in_order = PHASES[:0]  # no rows to gather
    down, across, small, gram = scratch[0][slot], scratch[1][slot], scratch[2][slot], scratch[3][slot]
    x = _matrix(at(buffers[1], start), shape)
    bottom = min(top + PANEL, rows)
    wide = rows <= columns
    if phase == PACK:
        pack_rows(down, top // per_word(down), x, in_order, (top, bottom, 0, columns))
        pack_columns(across, part, x, (top, bottom, 0, columns))
    elif phase == GRAM or phase == POLYNOMIAL:  # noqa: SIM109
        short_side = across if wide else down
        _symmetric_block(phase, part, gram, small if phase == POLYNOMIAL else short_side, tile)
    elif phase == MIRROR:
        edge = min(top + PANEL, len(gram))
        pack_columns(small, part, gram, (top, edge, 0, top))
        pack_rows(small[part:], top // per_word(small), gram, in_order, (top, len(gram), top, edge))
    elif phase == APPLY:
        a, b = (small, down) if wide else (across, small)
        for j in range(len(b)):
            out = at(x, top, j * PANEL), x.strides[0]
            _multiply_panels(out, a, part, b, j, bottom - top, min(PANEL, columns - j * PANEL))
    else:
        _elementwise(phase, part, start + top * columns, start + bottom * columns, buffers, scratch[4][slot], rule)


@kernel
def _muon(
    task: int, thread: int, phase: int, starts: Array, shape: Any, buffers: Any, scratch: Any, tiles: Array, rule: Any
) -> None:
    """A task is one part of a phase of the first matrix or, for a negative phase, all of one matrix."""
    if phase >= 0:
        _run(phase, task, starts[0], shape, buffers, scratch, np.int64(0), tiles[thread], rule)  # 0 compiles anew
        return
    for each in PHASES:
        for part in range(_n_parts(each, *shape)):
            _run(each, part, starts[task], shape, buffers, scratch, thread, tiles[thread], rule)


def muon(
    backend: PoolBackend,
    flat: Flat,
    mean: Array,
    stack: Stack,
    controls: Array,
    status: Array,
    momentum: float,
    decay: float,
) -> None:
    lr, _ = controls.tolist()
    _, factor, updates, _, skip = status.tolist()
    if skip:
        return
    count, shape = len(stack.starts), (stack.rows, stack.columns)
    rule = lr * muon_scale(stack), lr * decay, (1 - momentum) * factor, float(momentum), updates
    scratch = tuple(backend.empty(*each) for each in _muon_scratch(backend, count, *shape, stack.dtype))
    rest = shape, (flat.values, flat.gradients, mean, flat.first), scratch, backend.scratch(PANEL, PANEL), rule
    if _one_a_thread(backend, count, *shape):
        _muon(backend.threads, count, -1, stack.table, *rest)
        return
    for i in range(count):
        for phase in PHASES.tolist():
            _muon(backend.threads, _n_parts(phase, *shape), phase, stack.table[i:], *rest)


def _one_a_thread(backend: PoolBackend, count: int, rows: int, columns: int) -> bool:
    return rows * columns <= (LARGE if count >= backend.threads else SMALL)


def _muon_scratch(
    backend: PoolBackend, count: int, rows: int, columns: int, dtype: DType
) -> list[tuple[tuple[int, ...], DType]]:
    """X packed down and across, a symmetric matrix packed and plain, and the parts' sums of squares."""
    slots = min(count, backend.threads) if _one_a_thread(backend, count, rows, columns) else 1
    short = min(rows, columns)
    sides = (columns, rows), (rows, columns), (short, short)
    packed = [((slots, *panels_shape(count_panels(width), depth, dtype)), dtype) for width, depth in sides]
    return [*packed, ((slots, short, short), FLOAT32), ((slots, count_panels(rows)), FLOAT32)]


def update_bytes(backend: PoolBackend, size: int, stacks: Collection[tuple[int, int, int]], dtype: DType) -> int:
    # A step keeps a block of each size that it asks for, and a matrix and its transpose ask for the same.
    sizes = {
        tuple(sorted(math.prod(shape) * kind.itemsize for shape, kind in _muon_scratch(backend, *stack, dtype)[:4]))
        for stack in stacks
    }
    return sum(map(sum, sizes))

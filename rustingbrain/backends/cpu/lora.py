"""LoRA's matmuls, which are too thin to be worth a launch each.

Both of its matrices are [ranks, columns], so the backward is the forward with their roles swapped: rows go *down* to
the ranks through one matrix and *up* through the other, while they are still in cache. A *side* is one of the matrices
with its table, which has a row for each piece: its first column in the activations and in the matrix, its width, and
how many panels come before it.
"""

from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from ..host import HostBackend
from ..operands import Array, DType, Lora, Weight
from . import memory
from .jit import helper
from .launch import PoolBackend, kernel, or_no_rows, task_rows
from .packing import NO_ROWS, count_panels, n_words, pack_columns, pack_rows, panels_shape, per_word
from .simd import at, load, prefetch, store
from .target import LANES, PANEL, TILE_ROWS
from .tile import WORD_ROW, multiply

ROWS = 4 * TILE_ROWS
"""In a task. Even, so that a task starts on a bfloat16 word."""
DEPTH = 128
"""Rows that a gradient packs at a time, which then lie in the level 1 cache."""

Side = tuple[Array, Array]


@lru_cache(maxsize=256)
def _table(spans: tuple[tuple[int, int], ...]) -> Array:
    """Ends in a row of totals."""
    starts, widths = zip(*spans, (0, 0), strict=True)
    columns, panels = (list(accumulate(sizes, initial=0))[:-1] for sizes in (widths, map(count_panels, widths)))
    return np.array([starts, columns, widths, panels], np.int64).T.copy()


@helper
def _fetch_panel(x: Array, row: int, column: int) -> None:
    """A panel's share of each row is too short for the hardware to see a stream in it."""
    for j in range(0, PANEL, memory.LINE // x.itemsize):
        prefetch(at(x, row, column + j))


@kernel
def _pack(task: int, thread: int, down: Side, up: Side, packed_down: Array, packed_up: Array) -> None:
    matrix, table = up if task else down
    for piece in range(len(table) - 1):
        left, right = table[piece, 1], table[piece + 1, 1]
        if task:
            pack_rows(packed_up[table[piece, 3] :], 0, matrix, NO_ROWS, (0, len(matrix), left, right))
            continue
        for top in range(0, len(matrix), PANEL):
            box = top, min(top + PANEL, len(matrix)), left, right
            pack_columns(packed_down, piece * count_panels(len(matrix)) + top // PANEL, matrix, box)


@kernel
def _down_and_up(
    task: int, thread: int, x: Array, down: Side, scale: float, hidden: Array, up: Side, y: Array, tile: Array
) -> None:
    """The sides hold packed matrices. Without rows in y, only `hidden` is written."""
    rows, sums = task_rows(task, ROWS, len(x)), at(tile, thread)
    top, count, fresh, result = rows.start, len(rows), (False, sums, 0), (sums, 4 * PANEL)

    packed, table = down
    rank = hidden.shape[1] // (len(table) - 1)
    for piece in range(len(table) - 1):
        for left in range(0, rank, PANEL):
            panel, n = at(packed, piece * count_panels(rank) + left // PANEL), min(PANEL, rank - left)
            source = at(x, top, table[piece, 0]), x.strides[0], 4
            multiply(source, (panel, panel), n_words(table[piece, 2], x), fresh, result, count, n)
            for i in range(count):
                for j in range(0, n, LANES):
                    store(at(hidden, top + i, piece * rank + left), j, n, load(at(tile, thread, i), j, n) * scale)

    packed, table = up
    rank = hidden.shape[1] // (len(table) - 1)
    for piece in range(len(table) - 1 if len(y) else 0):
        source, width = (at(hidden, top, piece * rank), hidden.strides[0], 4), table[piece, 2]
        for left in range(0, width, PANEL):
            panel, n = at(packed, table[piece, 3] + left // PANEL), min(PANEL, width - left)
            multiply(source, (panel, panel), n_words(rank, x), fresh, result, count, n)
            for i in range(count):
                row = at(y, top + i, table[piece, 0] + left)
                _fetch_panel(y, top + i, table[piece, 0] + left + PANEL)
                for j in range(0, n, LANES):
                    store(row, j, n, load(row, j, n) + load(at(tile, thread, i), j, n))


@helper
def _add_outer(panel: int, hidden: Array, x: Array, side: Side, packed: Array) -> None:
    """One panel of a side's gradient += hidden.T @ x. Read across, a packed `hidden` is its transpose."""
    gradient, table = side
    piece, rank = 0, len(gradient)
    while table[piece + 1, 3] <= panel:
        piece += 1
    left = (panel - table[piece, 3]) * PANEL
    n, first, stride = min(PANEL, table[piece, 2] - left), table[piece, 0] + left, gradient.strides[0]
    for top in range(0, len(x), DEPTH):
        bottom = min(top + DEPTH, len(x))
        pack_rows(packed, 0, x, NO_ROWS, (top, bottom, first, first + n))
        for row in range(bottom, bottom + DEPTH):
            _fetch_panel(x, row, first)
        low = 0
        while low < rank:
            index, column = divmod(piece * rank + low, PANEL)
            count, place = min(rank - low, PANEL - column), at(gradient, low, table[piece, 1] + left)
            a, b = (at(hidden, index, top // per_word(x), column * per_word(x)), 4, WORD_ROW), (at(packed), at(packed))
            multiply(a, b, n_words(bottom - top, x), (True, place, stride), (place, stride), count, n)
            low += count


@kernel
def _pack_hidden(task: int, thread: int, both: tuple[Array, Array], packed: Array) -> None:
    pack_rows(packed[task], 0, both[task], NO_ROWS, (0, len(both[0]), 0, both[0].shape[1]))


@kernel
def _gradients(task: int, thread: int, hidden: Array, x: Array, dy: Array, a: Side, b: Side, packed: Array) -> None:
    n_first = a[1][-1, 3]
    if task < n_first:
        _add_outer(task, hidden[0], x, a, packed[thread])
    else:
        _add_outer(task - n_first, hidden[1], dy, b, packed[thread])


def _tables(adapter: Lora, x: Array) -> tuple[Array, Array]:
    return _table(((0, x.shape[1]),)), _table(adapter.spans)


def _whole_words(adapter: Lora, x: Array) -> bool:
    """Whether every depth is whole words. The tiles would read a neighbour's half of the last one."""
    return x.itemsize == 4 or not any(n % 2 for n in (adapter.rank, x.shape[1], *(n for _, n in adapter.spans)))


def lora(backend: PoolBackend, x: Array, adapter: Lora, y: Array) -> Array:
    if not _whole_words(adapter, x):
        return HostBackend.lora(backend, x, adapter, y)
    a, b = _tables(adapter, x)
    return _project(backend, x, (adapter.a, a), adapter.scale, (adapter.b, b), y)


def lora_backward(
    backend: PoolBackend, dy: Array, x: Array, hidden: Array, adapter: Lora, da: Array, db: Array, dx: Array | None
) -> None:
    if not _whole_words(adapter, x):
        HostBackend.lora_backward(backend, dy, x, hidden, adapter, da, db, dx)
        return
    a, b = _tables(adapter, x)
    dhidden = _project(backend, dy, (adapter.b, b), adapter.scale, (adapter.a, a), or_no_rows(dx, x))
    packed = backend.empty((2, *panels_shape(count_panels(hidden.shape[1]), len(x), x.dtype)), x.dtype)
    _pack_hidden(backend.threads, 2, (dhidden, hidden), packed)
    scratch = backend.scratch(*panels_shape(1, DEPTH, x.dtype), dtype=x.dtype)
    _gradients(backend.threads, int(a[-1, 3] + b[-1, 3]), packed, x, dy, (da, a), (db, b), scratch)


def _project(
    backend: PoolBackend, x: Array, down: tuple[Weight, Array], scale: float, up: tuple[Weight, Array], y: Array
) -> Array:
    packed_down, packed_up = _packed(backend, down, up, x.dtype)
    hidden = backend.empty((len(x), len(down[0].value) * (len(down[1]) - 1)), x.dtype)
    operands = x, (packed_down, down[1]), scale, hidden, (packed_up, up[1]), y, backend.scratch(ROWS, PANEL)
    _down_and_up(backend.threads, -(-len(x) // ROWS), *operands)
    return hidden


def _packed(backend: PoolBackend, down: tuple[Weight, Array], up: tuple[Weight, Array], dtype: DType) -> Any:
    """A step packs them anew, since it changes them. Generation keeps them, until the weights are next written."""
    first, first_table = down
    second, second_table = up
    key = "lora", dtype
    if (packed := first.layouts.get(key)) is None:
        n_panels = (len(first_table) - 1) * count_panels(len(first.value))
        widest = first_table[:, 2].max()
        packed = (
            backend.empty(panels_shape(n_panels, int(widest), dtype), dtype),
            backend.empty(panels_shape(int(second_table[-1, 3]), len(second.value), dtype), dtype),
        )
        _pack(backend.threads, 2, (first.value, first_table), (second.value, second_table), *packed)
        if not memory.in_step():
            first.layouts[key] = packed
    return packed

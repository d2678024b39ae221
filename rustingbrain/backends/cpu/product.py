"""Whole matrix products, cut into tasks. Rows come in segments, one an expert; a dense layer has one segment."""

import os

from ..operands import FLOAT32, Array, DType, Weight
from . import memory
from .base import NOTHING
from .packing import (
    NO_ROWS,
    count_blocks,
    count_panels,
    find_block,
    first_word,
    n_words,
    pack_segments,
    pack_stack,
    pack_transposed,
    per_word,
)
from .pool import kernel
from .simd import at, load, store
from .target import LANES, PANEL, TILE_ROWS
from .tile import WORD_ROW, multiply

BLOCK_ROWS = int(os.environ.get("MC", 32)) * TILE_ROWS
"""Rows of A in a task. They stay in the level 2 cache while panels stream past."""
BLOCK_WORDS = int(os.environ.get("KC", 512))
"""The depth of a panel that is multiplied at a time, which stays in that cache too."""
GRADIENT_PANELS = int(os.environ.get("GP", 3))
GRADIENT_WORDS = int(os.environ.get("GK", 512))
TASKS_PER_THREAD = int(os.environ.get("TPT", 16))
"""Enough that the last task leaves the other threads little to wait for."""


def _cut(threads: int, n_blocks: int, n_panels: int) -> tuple[int, int]:
    """Split the panels too where rows alone give too few tasks: the number of groups, and their size."""
    size = -(-n_panels // -(-threads * TASKS_PER_THREAD // n_blocks))
    return -(-n_panels // size), size


@kernel
def _product(
    task: int,
    thread: int,
    out: Array,
    x: Array,
    rows: Array,
    offsets: Array,
    packed: Array,
    bias: Array,
    cut: tuple[int, int],
    copies: Array,
    sums: Array,
) -> None:
    block, group = divmod(task, cut[0])
    segment, top, bottom = find_block(offsets, block, BLOCK_ROWS)
    depth, width, words = x.shape[1], out.shape[1], packed.shape[1]
    if copies.size:
        for i in range(top, bottom):
            source, copy = at(x, rows[i] if rows.size else i), at(copies, thread, i - top)
            for j in range(0, copies.shape[2], LANES):
                store(copy, j, copies.shape[2], load(source, j, depth))
    n_panels = (width + PANEL - 1) // PANEL
    for panel in range(group * cut[1], min((group + 1) * cut[1], n_panels)):
        left, partial = panel * PANEL, (at(sums, thread), 4 * PANEL)
        columns, start = min(PANEL, width - left), (bias.size > 0, at(bias, left), 0)
        for word in range(0, words, BLOCK_WORDS):
            b, k = at(packed, segment * n_panels + panel, word), word * per_word(packed)
            a = (at(copies, thread, 0, k), copies.strides[1], 4) if copies.size else (at(x, top, k), x.strides[0], 4)
            if word + BLOCK_WORDS < words:
                multiply(a, b, BLOCK_WORDS, start, partial, bottom - top, columns)
                start = (True, partial[0], partial[1])
            else:
                multiply(a, b, words - word, start, (at(out, top, left), out.strides[0]), bottom - top, columns)


def product(
    threads: int, out: Array, x: Array, packed: Array, offsets: Array, rows: Array = NO_ROWS, bias: Array = NOTHING
) -> Array:
    """out = x[rows] @ its segment's packed matrix + bias."""
    n_blocks = count_blocks(offsets, BLOCK_ROWS)
    cut = _cut(threads, n_blocks, count_panels(out.shape[1]))
    # Rows are copied to gather them, or to end an odd bfloat16 row in a zero.
    padded = packed.shape[1] * 4 // x.itemsize
    copies = memory.empty((threads, BLOCK_ROWS if rows.size or padded > x.shape[1] else 0, padded), x.dtype)
    sums = memory.empty((threads, BLOCK_ROWS * PANEL if packed.shape[1] > BLOCK_WORDS else 0), FLOAT32)
    _product(threads, n_blocks * cut[0], out, x, rows, offsets, packed, bias, cut, copies, sums)
    return out


@kernel
def _add_outer(
    task: int, thread: int, out: Array, dy: Array, x: Array, offsets: Array, n_blocks: int, cut: tuple[int, int]
) -> None:
    block, group = divmod(task, cut[0])
    segment, block = divmod(block, n_blocks)
    _, height, width = out.shape
    first = first_word(offsets, segment, x)
    stop = first + n_words(offsets[segment + 1] - offsets[segment], x)
    for word in range(first, stop, GRADIENT_WORDS):
        for panel in range(group * cut[1], min((group + 1) * cut[1], len(x))):
            for dy_panel in range(block * GRADIENT_PANELS, min((block + 1) * GRADIENT_PANELS, len(dy))):
                top, left = dy_panel * PANEL, panel * PANEL
                place, stride = at(out, segment, top, left), out.strides[1]
                a, b, words = (
                    (at(dy, dy_panel, word), 4, WORD_ROW),
                    at(x, panel, word),
                    min(GRADIENT_WORDS, stop - word),
                )
                multiply(
                    a,
                    b,
                    words,
                    (True, place, stride),
                    (place, stride),
                    min(PANEL, height - top),
                    min(PANEL, width - left),
                )


def add_weight_gradient(
    threads: int, dweight: Array, dy: Array, x: Array, offsets: Array, dy_rows: Array = NO_ROWS, x_rows: Array = NO_ROWS
) -> None:
    """dweight[segment] += dy[dy_rows].T @ x[x_rows], over each segment's rows. Read across, a panel is a transpose."""
    dy, x = pack_segments(threads, dy, dy_rows, offsets), pack_segments(threads, x, x_rows, offsets)
    n_segments, n_blocks = len(offsets) - 1, -(-len(dy) // GRADIENT_PANELS)
    cut = _cut(threads, n_segments * n_blocks, len(x))
    dweight = dweight.reshape(n_segments, *dweight.shape[-2:])
    _add_outer(threads, n_segments * n_blocks * cut[0], dweight, dy, x, offsets, n_blocks, cut)


def packed_weight(threads: int, weight: Weight, dtype: DType, forward: bool) -> Array:
    """The weight as a right operand. In bfloat16 it is kept until the next update; float32 would double the model."""
    key = dtype, forward
    packed = weight.layouts.get(key)
    if packed is None:
        stack = weight.value.reshape(-1, *weight.value.shape[-2:])
        packed = (pack_transposed if forward else pack_stack)(threads, stack, dtype)
        if dtype != FLOAT32:
            weight.layouts[key] = packed
    return packed

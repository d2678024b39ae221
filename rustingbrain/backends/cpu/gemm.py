"""Whole matmuls, split into tasks. Rows come in segments, one an expert; a dense layer has one segment.

However a matmul is split, each element is summed in the same order, so its bits do not depend on the threads.
"""

from functools import lru_cache

from ..operands import Array
from . import memory
from .launch import NOTHING, kernel
from .packing import NO_ROWS, count_blocks, count_panels, find_block, first_word, n_words, pack_segments, per_word
from .simd import at, load, store
from .target import LANES, PANEL, TILE_ROWS
from .tile import WORD_ROW, multiply

BLOCK_ROWS = tuple(TILE_ROWS * n for n in (32, 16, 8, 4))
"""Rows of A in a task, the best first. They stay in the level 2 cache while panels stream past."""
GRADIENT_ROWS = (128, 64, 32, 16)
"""The same for a weight gradient, whose A is made of panels."""
BLOCK_WORDS = 512
"""The depth of a panel that is multiplied at a time, which stays in that cache too."""
TASKS_PER_THREAD = 8
"""Enough that the last task leaves the other threads little to wait for."""

Split = tuple[int, int, int]
"""Rows in a block, groups of panels, and panels in a group. A task is one block times one group."""


@lru_cache(maxsize=1024)
def _split(threads: int, rows: int, n_panels: int, heights: tuple[int, ...]) -> Split:
    """Split the panels where rows alone give too few tasks, and lower the blocks where even that does."""
    wanted = threads * TASKS_PER_THREAD
    height = next((h for h in heights if -(-rows // h) * n_panels >= wanted // 2), heights[-1])
    n_blocks = -(-rows // height)
    groups_wanted = -(-wanted // n_blocks)
    size = -(-n_panels // groups_wanted)
    return height, -(-n_panels // size), size


@kernel
def _gemm(
    task: int, thread: int, out: Array, x: Array, rows: Array, offsets: Array, packed: Array, bias: Array, split: Split,
    copies: Array, sums: Array,
) -> None:  # fmt: skip
    height, n_groups, size = split
    depth, width, words = x.shape[1], out.shape[1], packed.shape[1]
    block, group = divmod(task, n_groups)
    if len(offsets) == 2 and depth * width > len(out) * (depth + width):
        # A thread's tasks are consecutive. Where weights outweigh activations, it keeps to its own panels, not rows.
        group, block = divmod(task, (len(out) + height - 1) // height)
    segment, top, bottom = find_block(offsets, block, height)
    if copies.size:
        for i in range(top, bottom):
            source, copy = at(x, rows[i] if rows.size else i), at(copies, thread, i - top)
            for j in range(0, copies.shape[2], LANES):
                store(copy, j, copies.shape[2], load(source, j, depth))
    n_panels = count_panels(width)
    for panel in range(group * size, min((group + 1) * size, n_panels)):
        left = panel * PANEL
        columns = min(PANEL, width - left)
        partial = at(sums, thread), 4 * PANEL
        start = bias.size > 0, at(bias, left), 0
        for word in range(0, words, BLOCK_WORDS):
            k = word * per_word(packed)
            count = min(BLOCK_WORDS, words - word)
            index = segment * n_panels + panel
            a = (at(copies, thread, 0, k), copies.strides[1], 4) if copies.size else (at(x, top, k), x.strides[0], 4)
            b = at(packed, index, word), at(packed, index, word + count)
            if word + count < words:
                multiply(a, b, count, start, partial, bottom - top, columns)
                start = (True, partial[0], partial[1])
            else:
                multiply(a, b, count, start, (at(out, top, left), out.strides[0]), bottom - top, columns)


def gemm(
    threads: int, out: Array, x: Array, packed: Array, offsets: Array, rows: Array = NO_ROWS, bias: Array = NOTHING
) -> Array:
    """out = x[rows] @ its segment's packed matrix + bias."""
    split = _split(threads, len(out), count_panels(out.shape[1]), BLOCK_ROWS)
    height, n_groups, _ = split
    # Rows are copied to gather them, or to end an odd bfloat16 row in a zero.
    padded = packed.shape[1] * 4 // x.itemsize
    copies = packed[:0]
    if rows.size or padded > x.shape[1]:
        copies = memory.scratch(threads, (height, padded), x.dtype)
    sums = NOTHING[None]
    if packed.shape[1] > BLOCK_WORDS:  # the depth takes several passes, whose partial sums stay in float32
        sums = memory.scratch(threads, (height * PANEL,))
    _gemm(threads, count_blocks(offsets, height) * n_groups, out, x, rows, offsets, packed, bias, split, copies, sums)
    return out


@kernel
def _add_outer(task: int, thread: int, out: Array, dy: Array, x: Array, offsets: Array, split: Split) -> None:
    height, n_groups, size = split
    _, n_out, n_in = out.shape
    block, group = divmod(task, n_groups)
    segment, block = divmod(block, (n_out + height - 1) // height)
    first, step = first_word(offsets, segment, x), min(height, PANEL)
    stop = first + n_words(offsets[segment + 1] - offsets[segment], x)
    for word in range(first, stop, BLOCK_WORDS):
        count = min(BLOCK_WORDS, stop - word)
        for panel in range(group * size, min((group + 1) * size, len(x))):
            for top in range(block * height, min((block + 1) * height, n_out), step):
                a = at(dy, top // PANEL, word, top % PANEL * per_word(dy)), 4, WORD_ROW
                b = at(x, panel, word), at(x, panel + 1, word + count * (top - block * height) // height)
                place, stride = at(out, segment, top, panel * PANEL), out.strides[1]
                rows, columns = min(step, n_out - top), min(PANEL, n_in - panel * PANEL)
                multiply(a, b, count, (True, place, stride), (place, stride), rows, columns)


def add_weight_gradient(
    threads: int, dweight: Array, dy: Array, x: Array, offsets: Array, dy_rows: Array = NO_ROWS, x_rows: Array = NO_ROWS
) -> None:
    """dweight[segment] += dy[dy_rows].T @ x[x_rows], over each segment's rows. Read across, a panel is a transpose."""
    dy, x = pack_segments(threads, dy, dy_rows, offsets), pack_segments(threads, x, x_rows, offsets)
    dweight = dweight.reshape(-1, *dweight.shape[-2:])
    n_segments, n_out, _ = dweight.shape
    split = _split(threads, n_segments * n_out, len(x), GRADIENT_ROWS)
    height, n_groups, _ = split
    _add_outer(threads, n_segments * -(-n_out // height) * n_groups, dweight, dy, x, offsets, split)

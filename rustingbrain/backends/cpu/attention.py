"""RoPE and causal attention, a block of PANEL queries at a time.

Scores are computed transposed, [keys, queries]. Keys then need no packing, the queries are one panel, and the softmax
runs down the columns with a query in each lane, so it never sums across a vector.
"""

import math
from typing import Any

from ..operands import FLOAT32, Array, Heads
from .base import CpuBase, task_rows
from .jit import helper
from .launch import kernel
from .packing import NO_ROWS, count_panels, empty_panels, n_words, pack_columns, pack_rows, per_word
from .simd import at, exp, keep_lanes, load, maximum, splat, store, sum_lanes
from .target import LANES, PANEL, TILE_ROWS
from .tile import WORD_ROW, multiply

KEYS = 16 * TILE_ROWS
"""Keys whose weights are held at a time. Even, so that a run of them starts on a bfloat16 word."""

PAGE = 1024
"""Floats of scratch for a thread that needs fewer, so that no prefetcher strays into its neighbour's."""

Shape = tuple[int, int, int, int, int]
"""n_heads, n_kv_heads, head_dim, seq_len, window."""


@kernel
def _rope(
    task: int, thread: int, size: int, qkv: Array, positions: Array, table: Array, n_rotated: int, sign: float
) -> None:
    n = table.shape[1] // 2
    for i in task_rows(task, size, len(qkv)):
        for j in range(0, n, LANES):
            cos, sin = load(at(table, positions[i]), j, n), load(at(table, positions[i], n), j, n) * sign
            for head in range(n_rotated):
                first, second = at(qkv, i, 2 * head * n), at(qkv, i, (2 * head + 1) * n)
                a, b = load(first, j, n), load(second, j, n)
                store(first, j, n, a * cos - b * sin)
                store(second, j, n, b * cos + a * sin)


@kernel
def _pack_heads(task: int, thread: int, qkv: Array, left: int, shape: Shape, packed: Array) -> None:
    """The keys or the values, whichever start at column `left`, as [sequence, kv head] right operands."""
    _, n_kv_heads, n, seq_len, _ = shape
    top, left = task // n_kv_heads * seq_len, left + task % n_kv_heads * n
    pack_rows(packed, task * ((n + PANEL - 1) // PANEL), 0, qkv, NO_ROWS, (top, top + seq_len, left, left + n))


@helper
def _seen(value: Any, key: int, query: int, window: int, fill: float) -> Any:
    """value in the lanes whose query, counting from `query`, sees this key."""
    if key <= query and query + LANES <= key + window:
        return value
    return keep_lanes(value, key - query, key + window - query, fill)


@helper
def _alone(panel: Any) -> Any:
    """These panels are in cache already, so no product fetches the next."""
    return panel, panel


@helper
def _add_product(
    a: Any, packed: Array, first_panel: int, word: int, words: int, add: bool, out: Any, stride: int, rows: int, n: int
) -> None:
    """out[:rows, :n] (+)= a @ the packed matrix from `word` on, which is several panels if heads are wide."""
    for left in range(0, n, PANEL):
        place = at(out[0], out[1], out[2] + left)
        multiply(
            a,
            _alone(at(packed, first_panel + left // PANEL, word)),
            words,
            (add, place, stride),
            (place, stride),
            rows,
            min(PANEL, n - left),
        )


@kernel
def _forward(
    task: int, thread: int, qkv: Array, values: Array, shape: Shape, y: Array, lse: Array, scratch: Any
) -> None:
    n_heads, n_kv_heads, n, seq_len, window = shape
    q_panel, scores, weights, weight_panel, mixed, statistics = scratch
    n_blocks = (seq_len + PANEL - 1) // PANEL
    sequence, head = divmod(task // n_blocks, n_heads)
    start = (n_blocks - 1 - task % n_blocks) * PANEL  # the longest blocks first
    count, top, kv_head = min(PANEL, seq_len - start), sequence * seq_len, head // (n_heads // n_kv_heads)
    first, stop, scale = max(0, start + 1 - window) // 2 * 2, start + count, splat(n**-0.5)
    peaks, sums = at(statistics, thread, 0), at(statistics, thread, 1)

    pack_columns(q_panel, thread, qkv, (top + start, top + stop, head * n, head * n + n))
    keys, out = (at(qkv, top + first, (n_heads + kv_head) * n), qkv.strides[0], 4), at(scores, thread)
    multiply(keys, _alone(at(q_panel, thread)), n_words(n, qkv), (False, out, 0), (out, 4 * PANEL), stop - first, count)
    for j in range(0, count, LANES):
        peak = splat(-math.inf)
        for key in range(first, min(stop, start + j + LANES)):
            peak = maximum(
                _seen(load(at(scores, thread, key - first), j, PANEL), key, start + j, window, -math.inf), peak
            )
        store(peaks, j, PANEL, peak * scale)
        store(sums, j, PANEL, 0)

    for low in range(first, stop, KEYS):
        size = min(KEYS, stop - low)
        for j in range(0, count, LANES):
            peak, total = load(peaks, j, PANEL), load(sums, j, PANEL)
            for key in range(low, low + size):
                weight = splat(0)
                if key < start + j + LANES:
                    weight = exp(load(at(scores, thread, key - first), j, PANEL) * scale - peak)
                    weight = _seen(weight, key, start + j, window, 0)
                    total += weight
                store(at(weights, thread * KEYS + key - low), j, PANEL, weight)
            store(sums, j, PANEL, total)
        pack_rows(weight_panel, thread, 0, weights, NO_ROWS, (thread * KEYS, thread * KEYS + size, 0, count))
        panel = (sequence * n_kv_heads + kv_head) * ((n + PANEL - 1) // PANEL)
        a, word = (at(weight_panel, thread), 4, WORD_ROW), low // per_word(qkv)
        _add_product(
            a, values, panel, word, n_words(size, qkv), low > first, (mixed, thread * PANEL, 0), 4 * n, count, n
        )

    for i in range(count):
        lse[sequence, head, start + i] = peaks[i] + math.log(sums[i])
        for j in range(0, n, LANES):
            store(at(y, top + start + i, head * n), j, n, load(at(mixed, thread * PANEL + i), j, n) * (1 / sums[i]))


@kernel
def _backward(
    task: int,
    thread: int,
    dy: Array,
    qkv: Array,
    y: Array,
    lse: Array,
    keys: Array,
    shape: Shape,
    n_parts: int,
    dqkv: Array,
    dkv: Array,
    scratch: Any,
) -> None:
    """A task has one kv head of one sequence, or every n_parts-th of its query blocks, and its own sums in dkv."""
    n_heads, n_kv_heads, n, seq_len, window = shape
    across, along, wide, narrow, dscore_panel, dq, statistics = scratch
    pair, part = divmod(task, n_parts)
    sequence, kv_head = divmod(pair, n_kv_heads)
    group, top, scale, n_panels = n_heads // n_kv_heads, sequence * seq_len, splat(n**-0.5), (n + PANEL - 1) // PANEL
    mine, means = 2 * thread, at(statistics, thread)
    for key in range(seq_len):
        for j in range(0, 2 * n, LANES):
            store(at(dkv, task * seq_len + key), j, 2 * n, 0)

    for item in range(part, (seq_len + PANEL - 1) // PANEL * group, n_parts):
        start, head = item // group * PANEL, kv_head * group + item % group
        count, first = min(PANEL, seq_len - start), max(0, start + 1 - window) // 2 * 2
        stop, box = start + count, (top + start, top + start + count, head * n, head * n + n)
        # Side 0 is queries, keys and scores; side 1 is dy, values and the weights' gradient.
        for side in range(2):
            pack_columns(across, mine + side, dy if side else qkv, box)
            pack_rows(along, (mine + side) * n_panels, 0, dy if side else qkv, NO_ROWS, box)
        for i in range(count):
            dot = splat(0)
            for j in range(0, n, LANES):
                dot += load(at(dy, top + start + i, head * n), j, n) * load(at(y, top + start + i, head * n), j, n)
            means[i] = sum_lanes(dot)

        for low in range(first, stop, KEYS):
            size = min(KEYS, stop - low)
            for side in range(2):
                a, out = (
                    (at(qkv, top + low, (n_heads + side * n_kv_heads + kv_head) * n), qkv.strides[0], 4),
                    at(wide, mine + side),
                )
                multiply(
                    a, _alone(at(across, mine + side)), n_words(n, qkv), (False, out, 0), (out, 4 * PANEL), size, count
                )
            for j in range(0, count, LANES):
                # Lanes past the last query get weight 0: an odd count leaves one of them in the last word.
                known = keep_lanes(load(at(lse, sequence, head, start), j, count), 0, count - j, math.inf)
                mean = load(means, j, count)
                for i in range(size):
                    weight = dscore = splat(0)
                    if low + i < start + j + LANES:
                        weight = exp(load(at(wide, mine, i), j, count) * scale - known)
                        weight = _seen(weight, low + i, start + j, window, 0)
                        dscore = weight * scale * (load(at(wide, mine + 1, i), j, count) - mean)
                    store(at(narrow, mine * KEYS + i), j, PANEL, dscore)
                    store(at(narrow, (mine + 1) * KEYS + i), j, PANEL, weight)
            for side in range(2):  # dk += dscores @ q, and dv += weights @ dy
                a, place = (
                    (at(narrow, (mine + side) * KEYS), narrow.strides[0], 4),
                    (dkv, task * seq_len + low, side * n),
                )
                _add_product(a, along, (mine + side) * n_panels, 0, n_words(count, qkv), True, place, 8 * n, size, n)
            pack_rows(dscore_panel, thread, 0, narrow, NO_ROWS, (mine * KEYS, mine * KEYS + size, 0, count))
            a, word = (at(dscore_panel, thread), 4, WORD_ROW), low // per_word(qkv)
            _add_product(
                a,
                keys,
                pair * n_panels,
                word,
                n_words(size, qkv),
                low > first,
                (dq, thread * PANEL, 0),
                4 * n,
                count,
                n,
            )

        for i in range(count):
            for j in range(0, n, LANES):
                store(at(dqkv, top + start + i, head * n), j, n, load(at(dq, thread * PANEL + i), j, n))


@kernel
def _sum_parts(task: int, thread: int, size: int, dqkv: Array, dkv: Array, shape: Shape, n_parts: int) -> None:
    n_heads, n_kv_heads, n, seq_len, _ = shape
    for row in task_rows(task, size, len(dqkv)):
        sequence, key = divmod(row, seq_len)
        for column in range(2 * n_kv_heads):
            side, kv_head = divmod(column, n_kv_heads)
            first = (sequence * n_kv_heads + kv_head) * n_parts
            for j in range(0, n, LANES):
                total = splat(0)
                for part in range(first, first + n_parts):
                    total += load(at(dkv, part * seq_len + key, side * n), j, n)
                store(at(dqkv, row, (n_heads + column) * n), j, n, total)


def _shape(heads: Heads, seq_len: int) -> Shape:
    # Without a window, even the unused lanes past the last query see every key.
    return heads.n_heads, heads.n_kv_heads, heads.head_dim, seq_len, min(heads.window or 2**30, seq_len + PANEL)


class AttentionKernels(CpuBase):
    def rope(self, qkv: Array, positions: Array, table: Array, heads: Heads, inverse: bool = False) -> None:
        self._by_rows(_rope, qkv, positions, table, heads.n_heads + heads.n_kv_heads, -1.0 if inverse else 1.0)

    def attention(self, qkv: Array, heads: Heads, seq_len: int) -> tuple[Array, Array]:
        threads, batch, n, shape = self.threads, len(qkv) // seq_len, heads.head_dim, _shape(heads, seq_len)
        values = self._pack_heads(qkv, heads.q_width + heads.kv_width, shape)
        y, lse = self.empty((len(qkv), heads.q_width), qkv.dtype), self.empty((batch, heads.n_heads, seq_len), FLOAT32)
        scratch = (
            empty_panels(threads, n, qkv.dtype),
            self.empty((threads, min(seq_len, shape[4] + PANEL), PANEL), FLOAT32),
            self.empty((threads * KEYS, PANEL), qkv.dtype),
            empty_panels(threads, KEYS, qkv.dtype),
            self.empty((threads * PANEL, n), FLOAT32),
            self.empty((threads, PAGE // PANEL, PANEL), FLOAT32),
        )
        _forward(threads, count_panels(seq_len) * batch * heads.n_heads, qkv, values, shape, y, lse, scratch)
        return y, lse

    def attention_backward(self, dy: Array, qkv: Array, y: Array, lse: Array, heads: Heads, seq_len: int) -> Array:
        threads, n, shape = self.threads, heads.head_dim, _shape(heads, seq_len)
        keys, n_pairs = self._pack_heads(qkv, heads.q_width, shape), len(lse) * heads.n_kv_heads
        n_parts = min(-(-4 * threads // n_pairs), count_panels(seq_len) * heads.group)
        dqkv, dkv = self.empty(qkv.shape, qkv.dtype), self.empty((n_pairs * n_parts * seq_len, 2 * n), FLOAT32)
        scratch = (
            empty_panels(2 * threads, n, qkv.dtype),
            empty_panels(2 * threads * count_panels(n), PANEL, qkv.dtype),
            self.empty((2 * threads, KEYS, PANEL), FLOAT32),
            self.empty((2 * threads * KEYS, PANEL), qkv.dtype),
            empty_panels(threads, KEYS, qkv.dtype),
            self.empty((threads * PANEL, n), FLOAT32),
            self.empty((threads, PAGE), FLOAT32),
        )
        _backward(threads, n_pairs * n_parts, dy, qkv, y, lse, keys, shape, n_parts, dqkv, dkv, scratch)
        self._by_rows(_sum_parts, dqkv, dkv, shape, n_parts)
        return dqkv

    def _pack_heads(self, qkv: Array, left: int, shape: Shape) -> Array:
        _, n_kv_heads, n, seq_len, _ = shape
        n_pairs = len(qkv) // seq_len * n_kv_heads
        packed = empty_panels(n_pairs * count_panels(n), seq_len, qkv.dtype)
        _pack_heads(self.threads, n_pairs, qkv, left, shape, packed)
        return packed

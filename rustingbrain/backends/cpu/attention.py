"""Causal attention, a block of PANEL queries at a time.

Scores are computed transposed, [keys, queries]. Keys then need no packing, the queries are one panel, and the softmax
runs down the columns with a query in each lane, so it never sums across a vector.
"""

import math
from typing import Any

from ..operands import FLOAT32, Array, Heads
from . import memory
from .jit import helper
from .launch import PoolBackend, kernel, task_rows
from .packing import NO_ROWS, count_panels, n_words, pack_columns, pack_rows, panels_shape, per_word
from .simd import at, exp, keep_lanes, load, maximum, splat, store, sum_lanes
from .target import LANES, PANEL, TILE_ROWS
from .tile import WORD_ROW, multiply

KEYS = 16 * TILE_ROWS
"""Keys whose weights are held at a time. Even, so that a run of them starts on a bfloat16 word."""

Shape = tuple[int, int, int, int, int]
"""n_heads, n_kv_heads, head_dim, seq_len, window."""


@kernel
def _pack_heads(task: int, thread: int, qkv: Array, left: int, shape: Shape, packed: Array) -> None:
    """The keys or the values, whichever start at column `left`, as [sequence, kv head] right operands."""
    _, n_kv_heads, n, seq_len, _ = shape
    top, left = task // n_kv_heads * seq_len, left + task % n_kv_heads * n
    pack_rows(packed[task], 0, qkv, NO_ROWS, (top, top + seq_len, left, left + n))


@helper
def _block(start: int, seq_len: int, window: int) -> tuple[int, int, int]:
    """How many queries the block from `start` has, and the keys that they see, from an even one."""
    stop = min(start + PANEL, seq_len)
    return stop - start, max(0, start + 1 - window) // 2 * 2, stop


@helper
def _window(reach: Array, row: int, window: int) -> int:
    """How many queries see the key in that row."""
    return reach[row] + 1 if reach.size else window


@helper
def _run(reach: Array, top: int, low: int, start: int, stop: int) -> tuple[int, int]:
    """The next keys to work on from `low`, by pairs: at most KEYS, and none that falls short of query `start`."""
    if not reach.size or low >= start:
        return low, min(low + KEYS, stop)
    while low < start and low + max(reach[top + low], reach[top + low + 1] + 1) < start:
        low += 2
    for high in range(low + 2, min(low + KEYS, start), 2):
        if high + max(reach[top + high], reach[top + high + 1] + 1) < start:
            return low, high
    return low, min(low + KEYS, stop)


@helper
def _seen(value: Any, key: int, query: int, window: int, fill: float) -> Any:
    """value in the lanes whose query, counting from `query`, sees this key."""
    if key <= query and query + LANES <= key + window:
        return value
    return keep_lanes(value, key - query, key + window - query, fill)


@helper
def _scores(qkv: Array, row: int, column: int, n_keys: int, panel: Any, n: int, n_queries: int, out: Any) -> None:
    """out [keys, PANEL] = the head of qkv from (row, column) on @ a panel of queries."""
    keys = at(qkv, row, column), qkv.strides[0], 4
    multiply(keys, (panel, panel), n_words(n, qkv), (False, out, 0), (out, 4 * PANEL), n_keys, n_queries)


@helper
def _mix(a: Any, heads: Array, first: int, depth: int, add: bool, out: Array) -> None:
    """out (+)= a @ rows first to first + depth of a packed head, which is several panels if heads are wide."""
    rows, n = out.shape
    for left in range(0, n, PANEL):
        panel, place = at(heads, left // PANEL, first // per_word(heads)), at(out, 0, left)
        start, columns = (add, place, 4 * n), min(PANEL, n - left)
        multiply(a, (panel, panel), n_words(depth, heads), start, (place, 4 * n), rows, columns)


@kernel
def _forward(
    task: int, thread: int, qkv: Array, values: Array, reach: Array, shape: Shape, y: Array, lse: Array, scratch: Any
) -> None:
    n_heads, n_kv_heads, n, seq_len, window = shape
    q_panel = scratch[0][thread]
    scores = scratch[1][thread]
    weights = scratch[2][thread]
    weight_panel = scratch[3][thread]
    mixed = scratch[4][thread]
    peaks, sums = at(scratch[5], thread, 0), at(scratch[5], thread, 1)
    n_blocks, scale = count_panels(seq_len), splat(n**-0.5)
    sequence, head = divmod(task // n_blocks, n_heads)
    top, kv_head = sequence * seq_len, head // (n_heads // n_kv_heads)
    start = (n_blocks - 1 - task % n_blocks) * PANEL  # the longest blocks first
    count, first, stop = _block(start, seq_len, window)

    pack_columns(q_panel, 0, qkv, (top + start, top + stop, head * n, head * n + n))
    for j in range(0, count, LANES):
        store(peaks, j, PANEL, -math.inf)
        store(sums, j, PANEL, 0)
    high = first = _run(reach, top, first, start, stop)[0]
    while high < stop:
        low, high = _run(reach, top, high, start, stop)
        _scores(qkv, top + low, (n_heads + kv_head) * n, high - low, at(q_panel), n, count, at(scores, low - first))
        for j in range(0, count, LANES):
            peak = splat(-math.inf)
            for key in range(low, min(high, start + j + LANES)):
                score = load(at(scores, key - first), j, PANEL)
                peak = maximum(_seen(score, key, start + j, _window(reach, top + key, window), -math.inf), peak)
            store(peaks, j, PANEL, maximum(peak * scale, load(peaks, j, PANEL)))

    high = first
    while high < stop:
        low, high = _run(reach, top, high, start, stop)
        size = high - low
        for j in range(0, count, LANES):
            peak, total = load(peaks, j, PANEL), load(sums, j, PANEL)
            for key in range(low, low + size):
                weight = splat(0)
                if key < start + j + LANES:
                    weight = exp(load(at(scores, key - first), j, PANEL) * scale - peak)
                    weight = _seen(weight, key, start + j, _window(reach, top + key, window), 0)
                    total += weight
                store(at(weights, key - low), j, PANEL, weight)
            store(sums, j, PANEL, total)
        pack_rows(weight_panel, 0, weights, NO_ROWS, (0, size, 0, count))
        transposed = at(weight_panel), 4, WORD_ROW
        _mix(transposed, values[sequence * n_kv_heads + kv_head], low, size, low > first, mixed[:count])

    for i in range(count):
        lse[sequence, head, start + i] = peaks[i] + math.log(sums[i])
        for j in range(0, n, LANES):
            store(at(y, top + start + i, head * n), j, n, load(at(mixed, i), j, n) * (1 / sums[i]))


@kernel
def _backward(
    task: int, thread: int, saved: tuple[Array, ...], shape: Shape, n_parts: int, dqkv: Array, dkv: Array, scratch: Any
) -> None:
    """A task has one kv head of one sequence, or every n_parts-th of its query blocks, and its own sums in dkv.

    Work comes in pairs. Side 0 is queries, keys and scores; side 1 is dy, values and the weights.
    """
    dy, qkv, y, lse, keys, reach = saved
    n_heads, n_kv_heads, n, seq_len, window = shape
    across, along = scratch[0][thread], scratch[1][thread]
    sums, rounded = scratch[2][thread], scratch[3][thread]
    dscore_panel = scratch[4][thread]
    dq = scratch[5][thread]
    means = at(scratch[6], thread)
    pair, part = divmod(task, n_parts)
    sequence, kv_head = divmod(pair, n_kv_heads)
    group, top, scale = n_heads // n_kv_heads, sequence * seq_len, splat(n**-0.5)
    for j in range(0, 2 * seq_len * n, LANES):
        store(at(dkv, task), j, 2 * seq_len * n, 0)

    for item in range(part, count_panels(seq_len) * group, n_parts):
        start, head = item // group * PANEL, kv_head * group + item % group
        count, first, stop = _block(start, seq_len, window)
        box = top + start, top + stop, head * n, head * n + n
        for side in range(2):
            pack_columns(across, side, dy if side else qkv, box)
            pack_rows(along[side], 0, dy if side else qkv, NO_ROWS, box)
        for i in range(count):
            dot = splat(0)
            for j in range(0, n, LANES):
                dot += load(at(dy, top + start + i, head * n), j, n) * load(at(y, top + start + i, head * n), j, n)
            means[i] = sum_lanes(dot)

        high = first = _run(reach, top, first, start, stop)[0]
        while high < stop:
            low, high = _run(reach, top, high, start, stop)
            size = high - low
            for side in range(2):
                column = (n_heads + side * n_kv_heads + kv_head) * n
                _scores(qkv, top + low, column, size, at(across, side), n, count, at(sums, side))
            for j in range(0, count, LANES):
                # Lanes past the last query get weight 0: an odd count leaves one of them in the last word.
                known = keep_lanes(load(at(lse, sequence, head, start), j, count), 0, count - j, math.inf)
                mean = load(means, j, count)
                for i in range(size):
                    weight = dscore = splat(0)
                    if low + i < start + j + LANES:
                        weight = exp(load(at(sums, 0, i), j, count) * scale - known)
                        weight = _seen(weight, low + i, start + j, _window(reach, top + low + i, window), 0)
                        dscore = weight * scale * (load(at(sums, 1, i), j, count) - mean)
                    store(at(rounded, 0, i), j, PANEL, dscore)
                    store(at(rounded, 1, i), j, PANEL, weight)
            for side in range(2):  # dk += dscores @ q, and dv += weights @ dy
                plain = at(rounded, side), rounded.strides[1], 4
                _mix(plain, along[side], 0, count, True, dkv[task, side][low : low + size])
            pack_rows(dscore_panel, 0, rounded[0], NO_ROWS, (0, size, 0, count))
            _mix((at(dscore_panel), 4, WORD_ROW), keys[pair], low, size, low > first, dq[:count])

        for i in range(count):
            for j in range(0, n, LANES):
                store(at(dqkv, top + start + i, head * n), j, n, load(at(dq, i), j, n))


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
                    total += load(at(dkv, part, side, key), j, n)
                store(at(dqkv, row, (n_heads + column) * n), j, n, total)


def _shape(heads: Heads, seq_len: int) -> Shape:
    # Without a window, even the unused lanes past the last query see every key.
    return heads.n_heads, heads.n_kv_heads, heads.head_dim, seq_len, min(heads.window or 2**30, seq_len + PANEL)


def attention(
    backend: PoolBackend, qkv: Array, heads: Heads, seq_len: int, reach: Array | None = None
) -> tuple[Array, Array]:
    batch, n, dtype, shape = len(qkv) // seq_len, heads.head_dim, qkv.dtype, _shape(heads, seq_len)
    values = _packed_heads(backend, qkv, heads.q_width + heads.kv_width, shape)
    y, lse = backend.empty((len(qkv), heads.q_width), dtype), backend.empty((batch, heads.n_heads, seq_len), FLOAT32)
    scratch = memory.scratches(
        backend.threads,
        (panels_shape(1, n, dtype), dtype),  # q_panel
        ((min(seq_len, shape[4] + PANEL), PANEL), FLOAT32),  # scores
        ((KEYS, PANEL), dtype),  # weights
        (panels_shape(1, KEYS, dtype), dtype),  # weight_panel
        ((PANEL, n), FLOAT32),  # mixed
        ((2, PANEL), FLOAT32),  # peaks and sums
    )
    n_tasks, reach = count_panels(seq_len) * batch * heads.n_heads, NO_ROWS if reach is None else reach
    _forward(backend.threads, n_tasks, qkv, values, reach, shape, y, lse, scratch)
    return y, lse


def attention_backward(
    backend: PoolBackend,
    dy: Array,
    qkv: Array,
    y: Array,
    lse: Array,
    heads: Heads,
    seq_len: int,
    reach: Array | None = None,
) -> Array:
    n, dtype, shape = heads.head_dim, qkv.dtype, _shape(heads, seq_len)
    keys = _packed_heads(backend, qkv, heads.q_width, shape)
    n_parts = min(-(-4 * backend.threads // len(keys)), count_panels(seq_len) * heads.group)
    dqkv, dkv = backend.empty(qkv.shape, dtype), backend.empty((len(keys) * n_parts, 2, seq_len, n), FLOAT32)
    scratch = memory.scratches(
        backend.threads,
        (panels_shape(2, n, dtype), dtype),  # across: q.T and dy.T
        ((2, *panels_shape(count_panels(n), PANEL, dtype)), dtype),  # along: q and dy
        ((2, KEYS, PANEL), FLOAT32),  # sums: scores, and the weights' gradient
        ((2, KEYS, PANEL), dtype),  # rounded: the scores' gradient, and weights
        (panels_shape(1, KEYS, dtype), dtype),  # dscore_panel
        ((PANEL, n), FLOAT32),  # dq
        ((PANEL,), FLOAT32),  # means
    )
    saved = dy, qkv, y, lse, keys, NO_ROWS if reach is None else reach
    _backward(backend.threads, len(dkv), saved, shape, n_parts, dqkv, dkv, scratch)
    backend.launch_rows(_sum_parts, dqkv, dkv, shape, n_parts)
    return dqkv


def _packed_heads(backend: PoolBackend, qkv: Array, left: int, shape: Shape) -> Array:
    """[sequence and kv head, panels, words, PANEL words]."""
    _, n_kv_heads, n, seq_len, _ = shape
    n_pairs = len(qkv) // seq_len * n_kv_heads
    packed = backend.empty((n_pairs, *panels_shape(count_panels(n), seq_len, qkv.dtype)), qkv.dtype)
    _pack_heads(backend.threads, n_pairs, qkv, left, shape, packed)
    return packed

"""Attention for one new token a sequence. The key/value cache is read in place, with no packing.

A task takes a run of positions for all heads, so it reads one stretch of memory, once. A second kernel joins the runs.
"""

import math
from typing import Any

from ..operands import FLOAT32, Array, Heads
from .gemv import COLUMNS, dot_tile
from .jit import helper
from .launch import PoolBackend, kernel
from .loss import exponentials
from .memory import LINE
from .simd import at, load, prefetch, splat, store
from .target import LANES

RUN = 64
"""Positions in a run. Runs start at multiples of it, so no sum depends on the batch, the capacity or the threads."""
TASKS_PER_THREAD = 4

Shape = tuple[int, int, int, int]
"""n_heads, group, head_dim, window."""


@helper
def _seen(position: int, window: int) -> tuple[int, int]:
    return max(0, position + 1 - window), position + 1


@helper
def _mix(entries: Array, column: int, n: int, weights: Any) -> Any:
    """weights @ entries[:, column : column + n], for at most a vector of columns. Four sums are under way at a time."""
    a = b = c = d = splat(0)
    fours = len(entries) // 4 * 4 if n >= LANES else 0
    for i in range(0, fours, 4):
        a += load(at(entries, i, column), 0, LANES) * weights[i]
        b += load(at(entries, i + 1, column), 0, LANES) * weights[i + 1]
        c += load(at(entries, i + 2, column), 0, LANES) * weights[i + 2]
        d += load(at(entries, i + 3, column), 0, LANES) * weights[i + 3]
    for i in range(fours, len(entries)):
        a += load(at(entries, i, column), 0, n) * weights[i]
    return a + b + (c + d)


@helper
def _attend_run(qkv: Array, sequence: int, entries: Array, shape: Shape, scores: Array, out: Array) -> None:
    """out [heads, head_dim + 1] = attention over these entries alone, and then its logsumexp.

    Meanwhile it fetches the next run, a few lines at a time.
    """
    n_heads, group, n, _ = shape
    count, width = entries.shape
    lines = COLUMNS * width * entries.itemsize // (LINE * n_heads) + 1
    line = LINE // entries.itemsize
    scale = 1 / math.sqrt(n)
    fetched = 0
    for head in range(n_heads):
        q, weights, column = at(qkv, sequence, head * n), at(scores, head), head // group * n
        for i in range(0, count, COLUMNS):
            for _ in range(lines):
                prefetch(at(entries, count, fetched))
                fetched += line
            dot_tile((q,), (at(entries, i, column), width, weights, count - i), n, None, at(scores, head, i))
    for head in range(n_heads):
        weights = at(scores, head)
        for j in range(0, count, LANES):
            store(weights, j, RUN, load(weights, j, RUN) * scale)
        total, out[head, n] = exponentials(weights, count, weights)
        for j in range(0, n, LANES):
            mixed = _mix(entries, width // 2 + head // group * n + j, n - j, weights)
            store(at(out, head), j, n, mixed * (1 / total))


@kernel
def _attend(
    task: int, thread: int, parts: int, qkv: Array, positions: Array, cache: Array, shape: Shape, runs: Array,
    scores: Array,
) -> None:  # fmt: skip
    """A sequence's runs are shared among `parts` tasks. Their number is fixed, as a replay needs; their size is not."""
    sequence, part = divmod(task, parts)
    first, stop = _seen(positions[sequence], shape[3])
    n_runs = (stop - 1) // RUN - first // RUN + 1
    for run in range(part * n_runs // parts, (part + 1) * n_runs // parts):
        low = (first // RUN + run) * RUN
        entries = cache[sequence][max(low, first) : min(low + RUN, stop)]
        _attend_run(qkv, sequence, entries, shape, scores[thread], runs[sequence, run])


@kernel
def _join(task: int, thread: int, positions: Array, shape: Shape, runs: Array, y: Array, scratch: Array) -> None:
    n_heads, _, n, window = shape
    sequence, head = divmod(task, n_heads)
    shares = at(scratch, thread)
    first, stop = _seen(positions[sequence], window)
    n_runs = (stop - 1) // RUN - first // RUN + 1
    for run in range(n_runs):
        shares[run] = runs[sequence, run, head, n]
    total = exponentials(shares, n_runs, shares)[0]
    for j in range(0, n, LANES):
        mixed = splat(0)
        for run in range(n_runs):
            mixed += load(at(runs, sequence, run, head), j, n) * shares[run]
        store(at(y, sequence, head * n), j, n, mixed / total)


def cached_attention(backend: PoolBackend, qkv: Array, positions: Array, cache: Array, heads: Heads) -> Array:
    batch, window = len(qkv), min(heads.window or cache.shape[1], cache.shape[1])
    shape = heads.n_heads, heads.group, heads.head_dim, window
    max_runs = -(-window // RUN) + 1
    y = backend.empty((batch, heads.q_width), qkv.dtype)
    runs = backend.empty((batch, max_runs, heads.n_heads, heads.head_dim + 1), FLOAT32)
    parts = min(-(-TASKS_PER_THREAD * backend.threads // batch), max_runs)
    _attend(
        backend.threads, batch * parts, parts, qkv, positions, cache, shape, runs, backend.scratch(heads.n_heads, RUN)
    )
    _join(backend.threads, batch * heads.n_heads, positions, shape, runs, y, backend.scratch(max_runs))
    return y

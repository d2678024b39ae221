"""The key/value cache, and attention for one new token a sequence. The cache is read as it lies, with no packing.

A task takes a run of positions for all heads, so it reads one stretch of memory, once. A second kernel joins the runs.
"""

import math
from typing import Any

from ..operands import FLOAT32, Array, Heads
from .base import CpuBase, task_rows
from .jit import helper
from .launch import kernel
from .loss import exponentials
from .simd import at, load, prefetch, splat, store, sum_lanes
from .target import LANES

RUN = 32
"""Positions in a run. Runs start at multiples of it, so no sum depends on the batch, the capacity or the threads."""
TASKS_PER_THREAD = 4

Shape = tuple[int, int, int, int]
"""n_heads, group, head_dim, window."""


@kernel
def _store(task: int, thread: int, size: int, qkv: Array, positions: Array, cache: Array) -> None:
    n, seq_len = cache.shape[2], len(qkv) // len(cache)
    for i in task_rows(task, size, len(qkv)):
        for j in range(0, n, LANES):
            store(at(cache, i // seq_len, positions[i]), j, n, load(at(qkv, i, qkv.shape[1] - n), j, n))


@kernel
def _norm_heads(
    task: int, thread: int, size: int, qkv: Array, gains: tuple[Array, Array], eps: float, n_heads: int, n_normed: int
) -> None:
    n = len(gains[0])
    for i in task_rows(task, size, len(qkv)):
        for head in range(n_normed):
            x, gain, squares = at(qkv, i, head * n), at(gains[0 if head < n_heads else 1]), splat(0)
            for j in range(0, n, LANES):
                squares += load(x, j, n) * load(x, j, n)
            factor = 1 / math.sqrt(sum_lanes(squares) / n + eps)
            for j in range(0, n, LANES):
                store(x, j, n, load(x, j, n) * factor * load(gain, j, n))


@helper
def _seen(position: int, window: int) -> tuple[int, int]:
    return max(0, position + 1 - window), position + 1


@helper
def _attend_run(q: Any, entries: Array, shape: Shape, scores: Array, out: Array) -> None:
    """out [heads, head_dim + 1] = attention over these entries alone, and then its logsumexp.

    Keys go four at a time, so that four sums are under way. The last entry stands in for those past the end.
    """
    (n_heads, group, n, _), (count, width) = shape, entries.shape
    last, scale, line = count - 1, n**-0.5, 64 // entries.itemsize
    for i in range(0, count, 4):
        for j in range(0, 4 * width, line):
            prefetch(at(entries, i + 8, j))
        i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        for kv_head in range(n_heads // group):
            column = kv_head * n
            k0, k1, k2, k3 = (
                at(entries, i, column),
                at(entries, i1, column),
                at(entries, i2, column),
                at(entries, i3, column),
            )
            for head in range(kv_head * group, (kv_head + 1) * group):
                a = b = c = d = splat(0)
                for j in range(0, n, LANES):
                    x = load(q, head * n + j, head * n + n)
                    a, b = a + x * load(k0, j, n), b + x * load(k1, j, n)
                    c, d = c + x * load(k2, j, n), d + x * load(k3, j, n)
                row = at(scores, head, i)
                row[0], row[1] = sum_lanes(a) * scale, sum_lanes(b) * scale
                row[2], row[3] = sum_lanes(c) * scale, sum_lanes(d) * scale
    for head in range(n_heads):
        weights, column = at(scores, head), width // 2 + head // group * n
        total, out[head, n] = exponentials(weights, count, weights)
        for j in range(0, n, LANES):
            a = b = c = d = splat(0)
            for i in range(0, count - 3, 4):
                a += load(at(entries, i, column), j, n) * weights[i]
                b += load(at(entries, i + 1, column), j, n) * weights[i + 1]
                c += load(at(entries, i + 2, column), j, n) * weights[i + 2]
                d += load(at(entries, i + 3, column), j, n) * weights[i + 3]
            for i in range(count - count % 4, count):
                a += load(at(entries, i, column), j, n) * weights[i]
            store(at(out, head), j, n, (a + b + (c + d)) * (1 / total))


@kernel
def _attend(
    task: int,
    thread: int,
    parts: int,
    qkv: Array,
    positions: Array,
    cache: Array,
    shape: Shape,
    runs: Array,
    scores: Array,
) -> None:
    """A sequence's runs are shared among `parts` tasks. Their number is fixed, as a replay needs; their size is not."""
    sequence, part = divmod(task, parts)
    first, stop = _seen(positions[sequence], shape[3])
    n_runs = (stop - 1) // RUN - first // RUN + 1
    for run in range(part * n_runs // parts, (part + 1) * n_runs // parts):
        low = (first // RUN + run) * RUN
        entries = cache[sequence][max(low, first) : min(low + RUN, stop)]
        _attend_run(at(qkv, sequence), entries, shape, scores[thread], runs[sequence, run])


@kernel
def _join(task: int, thread: int, positions: Array, shape: Shape, runs: Array, y: Array, scratch: Array) -> None:
    n_heads, _, n, window = shape
    (sequence, head), shares = divmod(task, n_heads), at(scratch, thread)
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


class CacheKernels(CpuBase):
    def norm_heads(self, qkv: Array, q_gain: Array, k_gain: Array, eps: float, heads: Heads) -> None:
        self._by_rows(_norm_heads, qkv, (q_gain, k_gain), float(eps), heads.n_heads, heads.n_heads + heads.n_kv_heads)

    def store_kv(self, qkv: Array, positions: Array, cache: Array, heads: Heads) -> None:
        self._by_rows(_store, qkv, positions, cache)

    def cached_attention(self, qkv: Array, positions: Array, cache: Array, heads: Heads) -> Array:
        batch, window = len(qkv), min(heads.window or cache.shape[1], cache.shape[1])
        shape, most_runs = (heads.n_heads, heads.group, heads.head_dim, window), -(-window // RUN) + 1
        y = self.empty((batch, heads.q_width), qkv.dtype)
        runs = self.empty((batch, most_runs, heads.n_heads, heads.head_dim + 1), FLOAT32)
        parts = min(-(-TASKS_PER_THREAD * self.threads // batch), most_runs)
        _attend(
            self.threads, batch * parts, parts, qkv, positions, cache, shape, runs, self._scratch(heads.n_heads, RUN)
        )
        _join(self.threads, batch * heads.n_heads, positions, shape, runs, y, self._scratch(most_runs))
        return y

"""What happens to queries and keys before attention: Q/K norm, RoPE, and the write to the key/value cache."""

import math
from typing import TYPE_CHECKING

from ..operands import Array, Heads
from .launch import kernel
from .simd import at, load, splat, store, sum_lanes
from .target import LANES
from .tasks import by_rows, task_rows

if TYPE_CHECKING:
    from . import CpuBackend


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


def rope(
    backend: "CpuBackend", qkv: Array, positions: Array, table: Array, heads: Heads, inverse: bool = False
) -> None:
    by_rows(backend.threads, _rope, qkv, positions, table, heads.n_heads + heads.n_kv_heads, -1.0 if inverse else 1.0)


def norm_heads(backend: "CpuBackend", qkv: Array, q_gain: Array, k_gain: Array, eps: float, heads: Heads) -> None:
    by_rows(
        backend.threads, _norm_heads, qkv, (q_gain, k_gain), float(eps), heads.n_heads, heads.n_heads + heads.n_kv_heads
    )


def store_kv(backend: "CpuBackend", qkv: Array, positions: Array, cache: Array, heads: Heads) -> None:
    by_rows(backend.threads, _store, qkv, positions, cache)

"""What happens to queries and keys before attention: bias, Q/K norm, RoPE, and the write to the key/value cache."""

import math

from ..base import Backend
from ..operands import FLOAT32, Array, Heads, NormRope, NormRopeGradients
from ..overrides import runs
from .launch import NOTHING, PoolBackend, kernel, or_no_rows, or_nothing, row_tasks, task_rows
from .norm import rms_norm, rms_norm_backward
from .simd import at, load, splat, store, sum_lanes
from .target import LANES

MIN_ROWS_PER_SUM = 32
"""Each task of the backward writes a row of partial sums, which should be small beside its work."""


@kernel
def _rope(
    task: int, thread: int, size: int, qkv: Array, y: Array, positions: Array, table: Array, n_rotated: int,
    sign: float,
) -> None:  # fmt: skip
    n = table.shape[1] // 2
    for i in task_rows(task, size, len(qkv)):
        angles = at(table, positions[i])
        for head in range(0, 2 * n_rotated * n, 2 * n):
            for j in range(0, n, LANES):
                cos, sin = load(angles, j, n), load(angles, n + j, 2 * n) * sign
                a, b = load(at(qkv, i, head), j, n), load(at(qkv, i, head + n), j, n)
                store(at(y, i, head), j, n, a * cos - b * sin)
                store(at(y, i, head + n), j, n, b * cos + a * sin)


@kernel
def _store(task: int, thread: int, size: int, qkv: Array, positions: Array, cache: Array) -> None:
    n, seq_len = cache.shape[2], len(qkv) // len(cache)
    for i in task_rows(task, size, len(qkv)):
        for j in range(0, n, LANES):
            store(at(cache, i // seq_len, positions[i]), j, n, load(at(qkv, i, qkv.shape[1] - n), j, n))


@kernel
def _norm_rope(
    task: int, thread: int, size: int, qkv: Array, bias: Array, gains: tuple[Array, Array], eps: float,
    positions: Array, table: Array, n_heads: int, n_rotated: int, kept: Array,
) -> None:  # fmt: skip
    n, half = table.shape[1], table.shape[1] // 2
    for i in task_rows(task, size, len(qkv)):
        for head in range(qkv.shape[1] // n if bias.size else n_rotated):
            x, squares = at(qkv, i, head * n), splat(0)
            for j in range(0, n, LANES):
                value = load(x, j, n)
                if bias.size:
                    value = store(x, j, n, value + load(at(bias, head * n), j, n))
                if kept.size and head < n_rotated:
                    store(at(kept, i, head * n), j, n, value)
                squares += value * value
            if head >= n_rotated:
                continue
            gain, second = gains[0 if head < n_heads else 1], at(qkv, i, head * n + half)
            factor = 1 / math.sqrt(sum_lanes(squares) / n + eps)
            for j in range(0, half, LANES):
                a, b = load(x, j, half), load(second, j, half)
                if gain.size:
                    a *= load(at(gain), j, half) * factor
                    b *= load(at(gain, half), j, half) * factor
                cos, sin = load(at(table, positions[i]), j, half), load(at(table, positions[i], half), j, half)
                store(x, j, half, a * cos - b * sin)
                store(second, j, half, b * cos + a * sin)


@kernel
def _norm_bias_backward(
    task: int, thread: int, size: int, dqkv: Array, kept: Array, gains: tuple[Array, Array], eps: float, n_heads: int,
    n: int, sums: Array,
) -> None:  # fmt: skip
    """Each task's row of sums has the gradients of the bias, of the queries' gain and of the keys', side by side."""
    width = dqkv.shape[1]
    sums[task] = 0
    for i in task_rows(task, size, len(dqkv)):
        for head in range(kept.shape[1] // n if kept.size else 0):
            which = 0 if head < n_heads else 1
            x, dy, gain = at(kept, i, head * n), at(dqkv, i, head * n), at(gains[which])
            dgain, squares, along = at(sums, task, width + which * n), splat(0), splat(0)
            for j in range(0, n, LANES):
                squares += load(x, j, n) * load(x, j, n)
                along += load(x, j, n) * load(dy, j, n) * load(gain, j, n)
            factor = 1 / math.sqrt(sum_lanes(squares) / n + eps)
            pull = splat(sum_lanes(along) / n * factor * factor)
            for j in range(0, n, LANES):
                store(dgain, j, n, load(dgain, j, n) + load(dy, j, n) * load(x, j, n) * factor)
                store(dy, j, n, (load(dy, j, n) * load(gain, j, n) - load(x, j, n) * pull) * factor)
        for j in range(0, width, LANES):
            store(at(sums, task), j, width, load(at(sums, task), j, width) + load(at(dqkv, i), j, width))


def rope(backend: PoolBackend, qkv: Array, positions: Array, table: Array, heads: Heads, inverse: bool = False) -> None:
    backend.launch_rows(_rope, qkv, qkv, positions, table, heads.n_heads + heads.n_kv_heads, -1.0 if inverse else 1.0)


def rotated(
    backend: PoolBackend, x: Array, positions: Array, table: Array, heads: Heads, inverse: bool = False
) -> Array:
    if not runs(backend, rope):
        return Backend.rotated(backend, x, positions, table, heads, inverse)
    y = backend.empty(x.shape, x.dtype)
    backend.launch_rows(_rope, x, y, positions, table, heads.n_heads, -1.0 if inverse else 1.0)
    return y


def _gains_and_eps(op: NormRope) -> tuple[tuple[Array, Array], float]:
    return (op.gains, float(op.eps)) if op.gains else ((NOTHING, NOTHING), 1.0)


def norm_rope(backend: PoolBackend, qkv: Array, op: NormRope, keep: bool) -> Array | None:
    if not runs(backend, rope, rms_norm):
        return Backend.norm_rope(backend, qkv, op, keep)
    heads = op.heads
    kept = backend.empty((len(qkv), heads.q_width + heads.kv_width), qkv.dtype) if op.gains and keep else None
    operands = or_nothing(op.bias), *_gains_and_eps(op), op.positions, op.table
    n_rotated = heads.n_heads + heads.n_kv_heads
    backend.launch_rows(_norm_rope, qkv, *operands, heads.n_heads, n_rotated, or_no_rows(kept, qkv))
    return kept


def norm_rope_backward(
    backend: PoolBackend, dqkv: Array, kept: Array | None, op: NormRope, gradients: NormRopeGradients
) -> None:
    if not runs(backend, rms_norm_backward):
        Backend.norm_rope_backward(backend, dqkv, kept, op, gradients)
        return
    backend.rope(dqkv, op.positions, op.table, op.heads, inverse=True)
    n, width = op.heads.head_dim, op.heads.width
    size = max(row_tasks(dqkv)[1], MIN_ROWS_PER_SUM)
    sums = backend.empty((-(-len(dqkv) // size), width + 2 * n), FLOAT32)
    operands = or_no_rows(kept, dqkv), *_gains_and_eps(op), op.heads.n_heads, n
    _norm_bias_backward(backend.threads, len(sums), size, dqkv, *operands, sums)
    for gradient, columns in zip(gradients, (slice(width), slice(width, -n), slice(-n, None)), strict=True):
        if gradient is not None:
            gradient += sums[:, columns].sum(axis=0)


def store_kv(backend: PoolBackend, qkv: Array, positions: Array, cache: Array, heads: Heads) -> None:
    backend.launch_rows(_store, qkv, positions, cache)

"""RoPE, and the write to the key/value cache."""

import triton
import triton.language as tl
from triton.language import constexpr

from ..base import Backend
from ..operands import Array, Heads
from ..overrides import runs
from .launch import TritonBackend, load_float32, my_tile


@triton.jit
def _rope(
    qkv, positions, table, sign, cache, capacity, n_rows,
    HEADS: constexpr, KV_HEADS: constexpr, HALF: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr,
):  # fmt: skip
    """A column of the tile is one pair of a head. With a cache, values pass through as pairs that do not turn."""
    row, pair, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    head, position = pair // HALF, tl.load(positions + row, row < n_rows, other=0).to(tl.int64)
    angles = table + position * (2 * HALF) + pair % HALF
    cos, sin = load_float32(angles, inside), load_float32(angles + HALF, inside) * sign
    column = head * (2 * HALF) + pair % HALF
    at = qkv + row * ((HEADS + 2 * KV_HEADS) * 2 * HALF) + column
    a, b = load_float32(at, inside), load_float32(at + HALF, inside)
    tl.debug_barrier()  # both halves are read, by whichever threads, before either is overwritten
    first, second = a * cos - b * sin, b * cos + a * sin
    if cache is not None:
        turns = head < HEADS + KV_HEADS
        first, second = tl.where(turns, first, a), tl.where(turns, second, b)
        entry = cache + (row * capacity + position) * (4 * KV_HEADS * HALF) + (column - 2 * HEADS * HALF)
        tl.store(entry, first, inside & (head >= HEADS))
        tl.store(entry + HALF, second, inside & (head >= HEADS))
    tl.store(at, first, inside)
    tl.store(at + HALF, second, inside)


@triton.jit
def _store_kv(
    qkv, positions, cache, seq_len, capacity, n_rows,
    Q_WIDTH: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr,
):  # fmt: skip
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    entry = row // seq_len * capacity + tl.load(positions + row, row < n_rows, other=0)
    tl.store(cache + entry * WIDTH + column, tl.load(qkv + row * (Q_WIDTH + WIDTH) + Q_WIDTH + column, inside), inside)


def _sizes(heads: Heads) -> dict[str, int]:
    return dict(HEADS=heads.n_heads, KV_HEADS=heads.n_kv_heads, HALF=heads.head_dim // 2)


def rope(
    backend: TritonBackend, qkv: Array, positions: Array, table: Array, heads: Heads, inverse: bool = False
) -> None:
    shape, sign = (len(qkv), (heads.q_width + heads.kv_width) // 2), -1.0 if inverse else 1.0
    backend.launch_tiles(_rope, shape, qkv, positions, table, sign, None, None, **_sizes(heads))


def append_kv(backend: TritonBackend, qkv: Array, positions: Array, table: Array, cache: Array, heads: Heads) -> None:
    if not runs(backend, rope, store_kv):
        Backend.append_kv(backend, qkv, positions, table, cache, heads)
        return
    shape = len(qkv), heads.width // 2
    backend.launch_tiles(_rope, shape, qkv, positions, table, 1.0, cache, cache.shape[1], **_sizes(heads))


def store_kv(backend: TritonBackend, qkv: Array, positions: Array, cache: Array, heads: Heads) -> None:
    batch, capacity, width = cache.shape
    arguments = qkv, positions, cache, len(qkv) // batch, capacity
    backend.launch_tiles(_store_kv, (len(qkv), width), *arguments, Q_WIDTH=heads.q_width)

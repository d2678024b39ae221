"""What happens to a token's queries, keys and values between their product and the cache."""

import triton
import triton.language as tl
from triton.language import constexpr

from ..operands import Array, Heads
from .launch import TritonKernels, load_wide, my_tile, row_tile


@triton.jit
def _append(
    qkv,
    positions,
    table,
    cache,
    capacity,
    n_rows,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    HALF: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
):
    """A column of the tile is one pair of a head. Values pass through as pairs that do not turn."""
    row, pair, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    head, position = pair // HALF, tl.load(positions + row, row < n_rows, other=0).to(tl.int64)
    angles, turns = table + position * (2 * HALF) + pair % HALF, head < HEADS + KV_HEADS
    cos, sin = load_wide(angles, inside), load_wide(angles + HALF, inside)
    column = head * (2 * HALF) + pair % HALF
    at = qkv + row * (2 * WIDTH) + column
    a, b = load_wide(at, inside), load_wide(at + HALF, inside)
    a, b = tl.where(turns, a * cos - b * sin, a), tl.where(turns, b * cos + a * sin, b)
    tl.debug_barrier()  # both halves are read, by whichever threads, before either is overwritten
    tl.store(at, a, inside)
    tl.store(at + HALF, b, inside)
    entry = cache + (row * capacity + position) * (4 * KV_HEADS * HALF) + (column - 2 * HEADS * HALF)
    tl.store(entry, a, inside & (head >= HEADS))
    tl.store(entry + HALF, b, inside & (head >= HEADS))


@triton.jit
def _norm_heads(
    qkv,
    q_gain,
    k_gain,
    eps,
    n_rows,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
):
    """A row of the tile is one query or key head."""
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    head = row % (HEADS + KV_HEADS)
    at = qkv + (row // (HEADS + KV_HEADS) * (HEADS + 2 * KV_HEADS) + head) * WIDTH + column
    x = load_wide(at, inside)
    gain = tl.where(
        head < HEADS, load_wide(q_gain + column, column < WIDTH), load_wide(k_gain + column, column < WIDTH)
    )
    y = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * gain
    tl.debug_barrier()
    tl.store(at, y, inside)


class CacheKernels(TritonKernels):
    def norm_heads(self, qkv: Array, q_gain: Array, k_gain: Array, eps: float, heads: Heads) -> None:
        shape = len(qkv) * (heads.n_heads + heads.n_kv_heads), heads.head_dim
        options = row_tile(heads.head_dim, heads.head_dim) | dict(HEADS=heads.n_heads, KV_HEADS=heads.n_kv_heads)
        self.launch_tiles(_norm_heads, shape, qkv, q_gain, k_gain, float(eps), **options)

    def append_kv(self, qkv: Array, positions: Array, table: Array, cache: Array, heads: Heads) -> None:
        options = dict(HEADS=heads.n_heads, KV_HEADS=heads.n_kv_heads, HALF=heads.head_dim // 2)
        self.launch_tiles(
            _append, (len(qkv), heads.width // 2), qkv, positions, table, cache, cache.shape[1], **options
        )

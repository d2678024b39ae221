"""RoPE, the key/value cache, and the choice of kernel for causal attention."""

from functools import partial
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language import constexpr

from ..operands import BFLOAT16, FLOAT32, Array, DType, Heads
from ..portable import NumpyBackend
from . import flash
from .cudnn_attention import CudnnAttention
from .device import Device
from .launch import Tile, TritonKernels, cdiv, load_wide, my_tile, power_of_two
from .tuner import Candidate, Sample, random_array

# Candidates by type and by the padded head size that they serve up to, likeliest first, as (m, k, warps, stages).
FORWARD_TILES = {
    BFLOAT16: {
        64: [(128, 64, 8, 3), (128, 64, 4, 3), (128, 128, 8, 3), (64, 64, 4, 3)],
        128: [(128, 64, 8, 3), (64, 64, 4, 3), (64, 32, 4, 3)],
        256: [(64, 32, 8, 2)],
    },
    FLOAT32: {64: [(64, 32, 8, 2)], 128: [(32, 16, 8, 2)], 256: [(16, 16, 8, 2)]},
}
BACKWARD_TILES = {
    BFLOAT16: {
        64: [(128, 64, 8, 3), (64, 64, 4, 3), (64, 32, 4, 3)],
        128: [(128, 32, 8, 3), (64, 16, 4, 3)],
        256: [(32, 32, 8, 2)],
    },
    FLOAT32: {64: [(32, 32, 8, 2)], 128: [(32, 16, 8, 2)], 256: [(16, 16, 8, 2)]},
}
MOST_PACKED_KEYS = 64
"""With more keys a turn, the mask of a packed sequence spills registers on Triton 3.6."""
LARGEST_HEAD = 256
"""No tile of a larger head fits in shared memory, so the portable kernels take those."""
PART_KEYS, MOST_PARTS, ENOUGH_PROGRAMS = 128, 32, 256
"""A cache is cut into parts of at least so many keys, at most so many, until there are so many programs."""
SAMPLE_BATCH, SAMPLE_SEQ_LEN = 2, 150
"""More than the largest tile, and a multiple of none."""
SAMPLE_EXAMPLE = 37
"""The length of the examples in a packed sample."""
CUDNN_SAMPLE_SEQ_LEN = 256
"""cuDNN plans by shape, so it is checked on a length of the kind that it is given."""


@triton.jit
def _rope(
    qkv,
    positions,
    table,
    sign,
    n_rows,
    STRIDE: constexpr,
    HALF: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
):
    """A column of the tile is one pair to rotate."""
    row, pair, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    angles = table + tl.load(positions + row, row < n_rows, other=0).to(tl.int64) * (2 * HALF) + pair % HALF
    cos, sin = load_wide(angles, inside), load_wide(angles + HALF, inside) * sign
    at = qkv + row * STRIDE + (pair // HALF * (2 * HALF) + pair % HALF)
    a, b = load_wide(at, inside), load_wide(at + HALF, inside)
    tl.debug_barrier()  # both halves are read, by whichever threads, before either is overwritten
    tl.store(at, a * cos - b * sin, inside)
    tl.store(at + HALF, b * cos + a * sin, inside)


@triton.jit
def _store_kv(
    qkv,
    positions,
    cache,
    seq_len,
    capacity,
    n_rows,
    Q_WIDTH: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    entry = row // seq_len * capacity + tl.load(positions + row, row < n_rows, other=0)
    tl.store(cache + entry * WIDTH + column, tl.load(qkv + row * (Q_WIDTH + WIDTH) + Q_WIDTH + column, inside), inside)


def _padded_head(heads: Heads) -> int:
    return max(16, power_of_two(heads.head_dim))


def _options(heads: Heads, tile: Tile) -> dict[str, Any]:
    shape = dict(HEADS=heads.n_heads, KV_HEADS=heads.n_kv_heads, DIM=heads.head_dim, WINDOW=heads.window)
    return shape | tile.options()


def _sample(dtype: DType, heads: Heads, backward: bool, seq_len: int, packed: bool) -> Sample:
    portable, qkv = NumpyBackend(), random_array(dtype, SAMPLE_BATCH * seq_len, heads.width)
    left = np.arange(len(qkv), dtype=np.int32)[::-1] % seq_len
    shape: Any = (heads, seq_len, left % SAMPLE_EXAMPLE) if packed else (heads, seq_len)
    y, lse = portable.attention(qkv, *shape)
    if not backward:
        return Sample((qkv, *shape), (y, lse))
    arguments: Any = (random_array(dtype, *y.shape), qkv, y, lse, *shape)
    return Sample(arguments, (portable.attention_backward(*arguments),))


class AttentionKernels(TritonKernels):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        opened = device.open_cudnn()
        self._cudnn = CudnnAttention(device.xp, *opened) if opened else None
        if self._cudnn:
            self.versions["cuDNN"] = self._cudnn.version

    def rope(self, qkv: Array, positions: Array, table: Array, heads: Heads, inverse: bool = False) -> None:
        shape, sign = (len(qkv), (heads.q_width + heads.kv_width) // 2), -1.0 if inverse else 1.0
        self.launch_tiles(_rope, shape, qkv, positions, table, sign, STRIDE=heads.width, HALF=heads.head_dim // 2)

    def attention(self, qkv: Array, heads: Heads, seq_len: int, reach: Array | None = None) -> tuple[Array, Array]:
        if heads.head_dim > LARGEST_HEAD:
            return super().attention(qkv, heads, seq_len, reach)
        return self._best_attention(False, reach, qkv, heads, seq_len)

    def attention_backward(
        self, dy: Array, qkv: Array, y: Array, lse: Array, heads: Heads, seq_len: int, reach: Array | None = None
    ) -> Array:
        if heads.head_dim > LARGEST_HEAD:
            return super().attention_backward(dy, qkv, y, lse, heads, seq_len, reach)
        return self._best_attention(True, reach, dy, qkv, y, lse, heads, seq_len)

    def store_kv(self, qkv: Array, positions: Array, cache: Array, heads: Heads) -> None:
        batch, capacity, width = cache.shape
        arguments = qkv, positions, cache, len(qkv) // batch, capacity
        self.launch_tiles(_store_kv, (len(qkv), width), *arguments, Q_WIDTH=heads.q_width)

    def cached_attention(self, qkv: Array, positions: Array, cache: Array, heads: Heads) -> Array:
        if heads.head_dim > LARGEST_HEAD:
            return super().cached_attention(qkv, positions, cache, heads)
        y, n = self.empty((len(qkv), heads.q_width), qkv.dtype), _padded_head(heads)
        keys = min(64, (16 << 10) // (n * qkv.itemsize))  # at most 16 KiB of them a turn
        tile = Tile(16, n, keys, 4 if qkv.dtype == BFLOAT16 else 8, 2)
        programs, capacity = len(qkv) * heads.n_kv_heads * cdiv(heads.group, tile.m), cache.shape[1]
        n_parts = min(min(heads.window or capacity, capacity) // PART_KEYS, cdiv(ENOUGH_PROGRAMS, programs), MOST_PARTS)
        if n_parts < 2:
            self.launch(flash.cached, (programs,), qkv, positions, cache, y, None, capacity, **_options(heads, tile))
            return y
        parts, lse = (self.empty((len(qkv), n_parts, width), FLOAT32) for width in (heads.q_width, heads.n_heads))
        self.launch(
            flash.cached, (programs, n_parts), qkv, positions, cache, parts, lse, capacity, **_options(heads, tile)
        )
        sizes = dict(HEADS=heads.n_heads, DIM=heads.head_dim, PARTS=MOST_PARTS, N=n)
        self.launch(flash.join, (len(qkv) * heads.n_heads,), parts, lse, y, n_parts, **sizes)
        return y

    def _best_attention(self, backward: bool, reach: Array | None, *arguments: Any) -> Any:
        first, *_, heads, seq_len = arguments
        kernel = f"attention{' backward' if backward else ''} {first.dtype} {heads.n_heads}/{heads.n_kv_heads}"
        kernel += f"x{heads.head_dim}" + (f" window {heads.window}" if heads.window else "")
        candidates, sample_len = self._flash_candidates(first.dtype, heads, backward, reach is not None), SAMPLE_SEQ_LEN
        if reach is not None:
            kernel, arguments = f"{kernel} packed", (*arguments, reach)
        if reach is None and self._cudnn and self._cudnn.suits(first.dtype, heads, seq_len):
            kernel += f" seq {seq_len}"
            sample_len = CUDNN_SAMPLE_SEQ_LEN
            likeliest = next(iter(candidates))
            cudnn = self._cudnn.backward if backward else self._cudnn.forward
            candidates = {likeliest: candidates[likeliest], "cuDNN": cudnn} | candidates
        else:
            kernel += f" seq up to {max(power_of_two(seq_len), 128)}"
        sample = partial(_sample, first.dtype, heads, backward, sample_len, reach is not None)
        return self.tuner.choose(kernel, len(first), candidates, sample, lambda: arguments)(*arguments)

    def _flash_candidates(self, dtype: DType, heads: Heads, backward: bool, packed: bool) -> dict[str, Candidate]:
        n, run = _padded_head(heads), self._flash_backward if backward else self._flash
        shapes = (BACKWARD_TILES if backward else FORWARD_TILES)[dtype][max(n, 64)]
        shapes = [shape for shape in shapes if not packed or shape[1] <= MOST_PACKED_KEYS]

        def shared_bytes(tile: Tile) -> int:
            """The program's own rows stay, of one array or two; two arrays stream past."""
            return ((1 + backward) * tile.m + 2 * tile.stages * tile.k) * n * dtype.itemsize

        tiles = self.fitting((Tile(m, n, k, warps, stages) for m, k, warps, stages in shapes), shared_bytes)
        return {str(tile): partial(run, tile) for tile in tiles}

    def _flash(
        self, tile: Tile, qkv: Array, heads: Heads, seq_len: int, reach: Array | None = None
    ) -> tuple[Array, Array]:
        batch = len(qkv) // seq_len
        y, lse = self.empty((len(qkv), heads.q_width), qkv.dtype), self.empty((batch, heads.n_heads, seq_len), FLOAT32)
        grid = (batch * cdiv(seq_len, tile.m) * heads.n_heads,)
        self.launch(flash.forward, grid, qkv, y, lse, reach, seq_len, **_options(heads, tile))
        return y, lse

    def _flash_backward(
        self,
        tile: Tile,
        dy: Array,
        qkv: Array,
        y: Array,
        lse: Array,
        heads: Heads,
        seq_len: int,
        reach: Array | None = None,
    ) -> Array:
        dqkv, means = self.empty(qkv.shape, qkv.dtype), self.empty(lse.shape, FLOAT32)
        n_tiles, options = len(lse) * cdiv(seq_len, tile.m), _options(heads, tile)
        shared = lse, means, dqkv, reach, seq_len
        self.launch(flash.query_gradient, (n_tiles * heads.n_heads,), dy, qkv, y, *shared, **options)
        self.launch(flash.key_value_gradient, (n_tiles * heads.n_kv_heads,), dy, qkv, *shared, **options)
        return dqkv

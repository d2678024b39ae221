"""The choice of kernel for causal attention."""

from functools import partial
from typing import Any

import numpy as np

from ..base import NumpyBackend
from ..operands import BFLOAT16, FLOAT32, Array, DType, Heads
from ..portable import attention as portable
from . import flash
from .launch import Tile, TritonBackend, cdiv, power_of_two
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
MAX_PACKED_KEYS = 64
"""With more keys a turn, the mask of a packed sequence spills registers on Triton 3.6."""
MAX_HEAD_DIM = 256
"""No tile of a larger head fits in shared memory, so the portable kernels take those."""
PART_KEYS, MAX_PARTS, ENOUGH_PROGRAMS = 128, 32, 256
"""A cache is cut into parts of at least so many keys, at most so many, until there are so many programs."""
SAMPLE_BATCH, SAMPLE_SEQ_LEN = 2, 150
"""More than the largest tile, and a multiple of none."""
SAMPLE_EXAMPLE = 37
"""The length of the examples in a packed sample."""
CUDNN_SAMPLE_SEQ_LEN = 256
"""cuDNN plans by shape, so it is checked on a length of the kind that it is given."""


def _padded_head(heads: Heads) -> int:
    return max(16, power_of_two(heads.head_dim))


def _sample(dtype: DType, heads: Heads, backward: bool, seq_len: int, packed: bool) -> Sample:
    reference, qkv = NumpyBackend(), random_array(dtype, SAMPLE_BATCH * seq_len, heads.width)
    left = np.arange(len(qkv), dtype=np.int32)[::-1] % seq_len
    shape: Any = (heads, seq_len, left % SAMPLE_EXAMPLE) if packed else (heads, seq_len)
    y, lse = reference.attention(qkv, *shape)
    if not backward:
        return Sample((qkv, *shape), (y, lse))
    arguments: Any = (random_array(dtype, *y.shape), qkv, y, lse, *shape)
    return Sample(arguments, (reference.attention_backward(*arguments),))


def attention(
    backend: TritonBackend, qkv: Array, heads: Heads, seq_len: int, reach: Array | None = None
) -> tuple[Array, Array]:
    if heads.head_dim > MAX_HEAD_DIM:
        return portable.attention(backend, qkv, heads, seq_len, reach)
    return _best_attention(backend, False, reach, qkv, heads, seq_len)


def attention_backward(
    backend: TritonBackend,
    dy: Array,
    qkv: Array,
    y: Array,
    lse: Array,
    heads: Heads,
    seq_len: int,
    reach: Array | None = None,
) -> Array:
    if heads.head_dim > MAX_HEAD_DIM:
        return portable.attention_backward(backend, dy, qkv, y, lse, heads, seq_len, reach)
    return _best_attention(backend, True, reach, dy, qkv, y, lse, heads, seq_len)


def cached_attention(backend: TritonBackend, qkv: Array, positions: Array, cache: Array, heads: Heads) -> Array:
    if heads.head_dim > MAX_HEAD_DIM:
        return portable.cached_attention(backend, qkv, positions, cache, heads)
    y, n = backend.empty((len(qkv), heads.q_width), qkv.dtype), _padded_head(heads)
    keys = min(64, (16 << 10) // (n * qkv.itemsize))  # at most 16 KiB of them a turn
    tile = Tile(16, n, keys, 4 if qkv.dtype == BFLOAT16 else 8, 2)
    programs, capacity = len(qkv) * heads.n_kv_heads * cdiv(heads.group, tile.m), cache.shape[1]
    n_parts = min(min(heads.window or capacity, capacity) // PART_KEYS, cdiv(ENOUGH_PROGRAMS, programs), MAX_PARTS)
    if n_parts < 2:
        backend.launch(
            flash.cached, (programs,), qkv, positions, cache, y, None, capacity, HEADS=heads, **tile.options()
        )
        return y
    parts, lse = (backend.empty((len(qkv), n_parts, width), FLOAT32) for width in (heads.q_width, heads.n_heads))
    backend.launch(
        flash.cached, (programs, n_parts), qkv, positions, cache, parts, lse, capacity, HEADS=heads, **tile.options()
    )
    backend.launch(flash.join, (len(qkv) * heads.n_heads,), parts, lse, y, n_parts, HEADS=heads, PARTS=MAX_PARTS, N=n)
    return y


def _best_attention(backend: TritonBackend, backward: bool, reach: Array | None, *arguments: Any) -> Any:
    first, *_, heads, seq_len = arguments
    packed = reach is not None
    kernel = f"attention{' backward' if backward else ''} {first.dtype} {heads.n_heads}/{heads.n_kv_heads}"
    kernel += f"x{heads.head_dim}"
    if heads.window:
        kernel += f" window {heads.window}"
    if packed:
        kernel += " packed"
        arguments = (*arguments, reach)

    candidates = _flash_candidates(backend, first.dtype, heads, backward, packed)
    if backend.cudnn and backend.cudnn.supports(first.dtype, heads, seq_len):
        kernel += f" seq {seq_len}"
        sample_len = CUDNN_SAMPLE_SEQ_LEN
        # Second, so that cuDNN is timed even if the tuner's budget ends early, and small work needs no plan.
        likeliest = next(iter(candidates))
        cudnn = backend.cudnn.backward if backward else backend.cudnn.forward
        candidates = {likeliest: candidates[likeliest], "cuDNN": cudnn} | candidates
    else:
        kernel += f" seq up to {max(power_of_two(seq_len), 128)}"
        sample_len = SAMPLE_SEQ_LEN
    sample = partial(_sample, first.dtype, heads, backward, sample_len, packed)
    return backend.tuner.choose(kernel, len(first), candidates, sample, lambda: arguments)(*arguments)


def _flash_candidates(
    backend: TritonBackend, dtype: DType, heads: Heads, backward: bool, packed: bool
) -> dict[str, Candidate]:
    n = _padded_head(heads)
    shapes = (BACKWARD_TILES if backward else FORWARD_TILES)[dtype][max(n, 64)]
    shapes = [shape for shape in shapes if not packed or shape[1] <= MAX_PACKED_KEYS]

    def shared_bytes(tile: Tile) -> int:
        """The program's own rows stay, of one array or two; two arrays stream past."""
        return ((1 + backward) * tile.m + 2 * tile.stages * tile.k) * n * dtype.itemsize

    tiles = backend.fitting((Tile(m, n, k, warps, stages) for m, k, warps, stages in shapes), shared_bytes)
    if not backward:
        return {str(tile): partial(_flash, backend, tile) for tile in tiles}
    candidates: dict[str, Candidate] = {}
    for tile in tiles:
        candidates[str(tile)] = partial(_flash_backward, backend, tile, False)
        if heads.group > 1:
            candidates[f"{tile}, split by query head"] = partial(_flash_backward, backend, tile, True)
    return candidates


def _flash(
    backend: TritonBackend, tile: Tile, qkv: Array, heads: Heads, seq_len: int, reach: Array | None = None
) -> tuple[Array, Array]:
    batch = len(qkv) // seq_len
    y, lse = (
        backend.empty((len(qkv), heads.q_width), qkv.dtype),
        backend.empty((batch, heads.n_heads, seq_len), FLOAT32),
    )
    grid = (batch * cdiv(seq_len, tile.m) * heads.n_heads,)
    backend.launch(flash.forward, grid, qkv, y, lse, reach, seq_len, HEADS=heads, **tile.options())
    return y, lse


def _flash_backward(
    backend: TritonBackend,
    tile: Tile,
    split: bool,
    dy: Array,
    qkv: Array,
    y: Array,
    lse: Array,
    heads: Heads,
    seq_len: int,
    reach: Array | None = None,
) -> Array:
    """`split` gives the keys' gradient more and shorter programs, at the price of a pass that sums their results."""
    dqkv, means = backend.empty(qkv.shape, qkv.dtype), backend.empty(lse.shape, FLOAT32)
    batch, n_tiles = len(lse), cdiv(seq_len, tile.m)
    options = dict(HEADS=heads, **tile.options())
    grid: tuple[int, ...] = (batch * n_tiles * heads.n_heads,)
    backend.launch(flash.query_gradient, grid, dy, qkv, y, lse, means, dqkv, reach, seq_len, **options)

    by_head = backend.empty((len(qkv), 2 * heads.q_width), qkv.dtype) if split else None
    grid = (batch * heads.n_heads, n_tiles) if split else (batch * n_tiles * heads.n_kv_heads,)
    backend.launch(flash.key_value_gradient, grid, dy, qkv, lse, means, dqkv, by_head, reach, seq_len, **options)
    if split:
        backend.launch_tiles(flash.sum_groups, (len(qkv), 2 * heads.kv_width), by_head, dqkv, HEADS=heads)
    return dqkv

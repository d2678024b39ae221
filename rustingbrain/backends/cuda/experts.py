"""Products with one matrix an expert, all experts in one launch. Their sizes are read on the device.

Rows are gathered from tokens as they are loaded. With one expert a token they are scattered back as they are stored.
With more, a second kernel sums each token's rows, which moves fewer bytes than atomic additions into a zeroed array.
"""

from functools import partial
from itertools import pairwise

import numpy as np
import triton
import triton.language as tl
from triton.language import constexpr

from ..operands import BFLOAT16, FLOAT32, Array, DType, Routing, Weight
from ..overrides import can_overwrite
from . import int8
from .launch import Tile, TritonBackend, cdiv, dot, load_float32, my_tile, power_of_two
from .routing import indexed, my_expert
from .tuner import Sample, random_array

MATMUL_TILES = {
    BFLOAT16: [Tile(128, 128, 64, 8, 3), Tile(128, 256, 64, 8, 3), Tile(64, 128, 64, 4, 4)],
    FLOAT32: [Tile(64, 64, 16, 4, 3), Tile(128, 64, 16, 8, 3)],
}
GRADIENT_TILES = {
    BFLOAT16: [
        Tile(128, 128, 32, 8, 5),
        Tile(128, 256, 64, 8, 7),
        Tile(256, 128, 64, 8, 7),
        Tile(128, 128, 64, 8, 5),
        Tile(64, 128, 32, 4, 5),
    ],
    FLOAT32: [Tile(64, 64, 16, 4, 3)],
}
SAMPLE_OFFSETS = np.array([0, 137, 137, 150], np.int32)
"""Experts of more than a tile, of nothing, and of less than a tile."""


@triton.jit
def _matmul(
    x, weight, y, offsets, gather, scatter, n_experts,
    INNER: constexpr, OUTER: constexpr, TRANSPOSE: constexpr, EXPERTS: constexpr, M: constexpr, N: constexpr,
    K: constexpr,
):  # fmt: skip
    """y[scatter[slot]] = x[gather[slot]] @ its expert's matrix, or that transposed. An index of None is the slot."""
    # Neighbouring programs share their rows of x. Tiles of rows are numbered through all experts.
    tile, column = tl.program_id(0) // tl.cdiv(OUTER, N), tl.program_id(0) % tl.cdiv(OUTER, N) * N + tl.arange(0, N)
    expert, first, stop = my_expert(offsets, n_experts, tile, EXPERTS, M)
    if first < stop:
        slot = first + tl.arange(0, M)
        present = slot < stop
        rows, inner = x + indexed(gather, slot, present)[:, None] * INNER, tl.arange(0, K)
        matrix = weight + expert.to(tl.int64) * (INNER * OUTER)
        total = tl.zeros([M, N], tl.float32)
        for start in range(0, INNER, K):
            at = start + inner
            a = tl.load(rows + at[None, :], present[:, None] & (at[None, :] < INNER), other=0.0)
            place = column[None, :] * INNER + at[:, None] if TRANSPOSE else at[:, None] * OUTER + column[None, :]
            b = tl.load(matrix + place, (at[:, None] < INNER) & (column[None, :] < OUTER), other=0.0)
            total = dot(a, b, total)
        results = y + indexed(scatter, slot, present)[:, None] * OUTER + column[None, :]
        tl.store(results, total, present[:, None] & (column[None, :] < OUTER))


@triton.jit
def _weight_gradient(
    dy, x, dweight, offsets, dy_rows, x_rows,
    OVERWRITE: constexpr, OUT: constexpr, IN: constexpr, M: constexpr, N: constexpr, K: constexpr,
):  # fmt: skip
    """dweight[expert] += dy[dy_rows[slots]].T @ x[x_rows[slots]]. One program owns each tile of the result."""
    expert = tl.program_id(2)
    first, stop = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    if OVERWRITE or first < stop:
        outs, ins = tl.program_id(1) * M + tl.arange(0, M), tl.program_id(0) * N + tl.arange(0, N)[None, :]
        total = tl.zeros([M, N], tl.float32)
        for start in range(first, stop, K):
            slot = start + tl.arange(0, K)[:, None]
            present = slot < stop
            a_at = dy + indexed(dy_rows, slot, present) * OUT + outs[None, :]
            a = tl.load(a_at, present & (outs[None, :] < OUT), other=0.0)
            b = tl.load(x + indexed(x_rows, slot, present) * IN + ins, present & (ins < IN), other=0.0)
            total = dot(tl.trans(a), b, total)
        at = dweight + expert.to(tl.int64) * (OUT * IN) + outs[:, None] * IN + ins
        inside = (outs[:, None] < OUT) & (ins < IN)
        if OVERWRITE:
            tl.store(at, total, inside)
        else:
            # Nobody else adds here. But loading the earlier gradient would take a second tile of registers.
            tl.atomic_add(at, total, inside, sem="relaxed")


@triton.jit
def _sum_by_token(x, slots, y, n_tokens, K: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    token, column, inside = my_tile(n_tokens, WIDTH, ROWS, BLOCK)
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for choice in tl.static_range(K):
        slot = tl.load(slots + token * K + choice, token < n_tokens, other=0).to(tl.int64)
        total += load_float32(x + slot * WIDTH + column, inside)
    tl.store(y + token * WIDTH + column, total, inside)


def _sample_rows(dtype: DType, width: int, indexed: bool) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Rows, an index into them or None, and what each slot reads, wide."""
    rows = random_array(dtype, int(SAMPLE_OFFSETS[-1]), width)
    index = np.random.default_rng(0).permutation(len(rows)).astype(np.int32) if indexed else None
    return rows, index, (rows if index is None else rows[index]).astype(FLOAT32)


def _matmul_sample(dtype: DType, shape: tuple[int, ...], gathers: bool, scatters: bool, transpose: bool) -> Sample:
    x, gather, read = _sample_rows(dtype, shape[1] if transpose else shape[0], gathers)
    weight, scatter = random_array(dtype, len(SAMPLE_OFFSETS) - 1, *shape), _sample_rows(dtype, 1, scatters)[1]
    matrices = (weight.swapaxes(1, 2) if transpose else weight).astype(FLOAT32)
    y = np.concatenate([read[a:b] @ matrix for (a, b), matrix in zip(pairwise(SAMPLE_OFFSETS), matrices, strict=True)])
    wanted = y if scatter is None else y[np.argsort(scatter)]
    return Sample((x, weight, SAMPLE_OFFSETS, gather, scatter, len(x), transpose), (wanted,))


def _gradient_sample(
    dtype: DType, shape: tuple[int, ...], dy_indexed: bool, x_indexed: bool, overwrite: bool
) -> Sample:
    dy, dy_rows, dy_read = _sample_rows(dtype, shape[0], dy_indexed)
    x, x_rows, x_read = _sample_rows(dtype, shape[1], x_indexed)
    earlier = random_array(FLOAT32, len(SAMPLE_OFFSETS) - 1, *shape)
    gradient = np.stack([dy_read[a:b].T @ x_read[a:b] for a, b in pairwise(SAMPLE_OFFSETS)])
    wanted = gradient if overwrite else earlier + gradient
    return Sample((dy, x, earlier, overwrite, SAMPLE_OFFSETS, dy_rows, x_rows), (wanted,))


def expert_dense(backend: TritonBackend, x: Array, weight: Weight, routing: Routing) -> Array:
    return _grouped(backend, x, weight, routing, routing.tokens, None, transpose=True)


@can_overwrite
def expert_dense_backward(
    backend: TritonBackend,
    dy: Array,
    x: Array,
    weight: Weight,
    routing: Routing,
    dweight: Array | None,
    overwrite: bool = False,
) -> Array:
    _add_gradient(backend, dy, x, dweight, routing, None, routing.tokens, overwrite)
    return _grouped_to_tokens(backend, dy, weight, routing, transpose=False)


def expert_combine(backend: TritonBackend, x: Array, weight: Weight, routing: Routing) -> Array:
    return _grouped_to_tokens(backend, x, weight, routing, transpose=True)


@can_overwrite
def expert_combine_backward(
    backend: TritonBackend,
    dy: Array,
    x: Array,
    weight: Weight,
    routing: Routing,
    dweight: Array | None,
    overwrite: bool = False,
) -> Array:
    _add_gradient(backend, dy, x, dweight, routing, routing.tokens, None, overwrite)
    return _grouped(backend, dy, weight, routing, routing.tokens, None, transpose=False)


def _grouped_to_tokens(backend: TritonBackend, x: Array, weight: Weight, routing: Routing, transpose: bool) -> Array:
    n_tokens, k = routing.slots.shape
    rows = _grouped(backend, x, weight, routing, None, routing.tokens if k == 1 else None, transpose)
    if k == 1:
        return rows
    y = backend.empty((n_tokens, rows.shape[1]), x.dtype)
    backend.launch_tiles(_sum_by_token, y.shape, rows, routing.slots, y, K=k)
    return y


def _grouped(
    backend: TritonBackend,
    x: Array,
    weight: Weight,
    routing: Routing,
    gather: Array | None,
    scatter: Array | None,
    transpose: bool,
) -> Array:
    if transpose and len(routing.slots) <= int8.FEW_ROWS:
        y = backend.empty((len(routing.tokens), weight.shape[1]), x.dtype)
        return int8.matmul_few_rows(backend, y, x, weight, (routing.offsets, gather, scatter))
    weight = int8.dequantized(backend, weight)
    n_slots, shape = len(routing.tokens), weight.shape
    arguments = x, weight.operand, routing.offsets, gather, scatter, n_slots, transpose
    form = gather is not None, scatter is not None, transpose
    kernel = f"expert matmul {x.dtype} {shape}" + _marks(["gathered", "scattered", "transposed"], form)
    tiles = backend.fitting(MATMUL_TILES[x.dtype], lambda tile: tile.stages * tile.operand_bytes(x.dtype))
    candidates = {str(tile): partial(_launch_matmul, backend, tile) for tile in tiles}
    sample = partial(_matmul_sample, x.dtype, shape[1:], *form)
    return backend.tuner.choose(kernel, n_slots, candidates, sample, lambda: arguments)(*arguments)


def _launch_matmul(
    backend: TritonBackend,
    tile: Tile,
    x: Array,
    weight: Array,
    offsets: Array,
    gather: Array | None,
    scatter: Array | None,
    n_slots: int,
    transpose: bool,
) -> Array:
    n_experts, outer = len(weight), weight.shape[1 if transpose else 2]
    y = backend.empty((n_slots, outer), x.dtype)
    # The host does not know the sizes, so it launches the most tiles that they can need.
    row_tiles = min(n_slots, n_slots // tile.m + n_experts)
    sizes = dict(INNER=x.shape[1], OUTER=outer, TRANSPOSE=transpose, EXPERTS=max(32, power_of_two(n_experts)))
    grid = (row_tiles * cdiv(outer, tile.n),)
    backend.launch(_matmul, grid, x, weight, y, offsets, gather, scatter, n_experts, **sizes, **tile.options())
    return y


def _add_gradient(
    backend: TritonBackend,
    dy: Array,
    x: Array,
    dweight: Array | None,
    routing: Routing,
    dy_rows: Array | None,
    x_rows: Array | None,
    overwrite: bool,
) -> None:
    if dweight is None:
        return
    indices = routing.offsets, dy_rows, x_rows
    form = dy_rows is not None, x_rows is not None, overwrite
    kernel = f"expert gradient {x.dtype} {dweight.shape}" + _marks(["dy gathered", "x gathered", "overwritten"], form)
    # A row's index has to arrive before the row is fetched, so only every other stage holds operands.
    tiles = backend.fitting(GRADIENT_TILES[x.dtype], lambda tile: cdiv(tile.stages, 2) * tile.operand_bytes(x.dtype))
    candidates = {str(tile): partial(_gradient, backend, tile) for tile in tiles}
    sample = partial(_gradient_sample, x.dtype, dweight.shape[1:], *form)
    add = backend.tuner.choose(
        kernel,
        len(routing.tokens),
        candidates,
        sample,
        lambda: (dy, x, backend.zeros(dweight.shape), overwrite, *indices),
    )
    add(dy, x, dweight, overwrite, *indices)


def _gradient(
    backend: TritonBackend, tile: Tile, dy: Array, x: Array, dweight: Array, overwrite: bool, *indices: Array | None
) -> Array:
    n_experts, n_out, n_in = dweight.shape
    grid = cdiv(n_in, tile.n), cdiv(n_out, tile.m), n_experts
    backend.launch(
        _weight_gradient, grid, dy, x, dweight, *indices, OVERWRITE=overwrite, OUT=n_out, IN=n_in, **tile.options()
    )
    return dweight


def _marks(words: list[str], flags: tuple[bool, ...]) -> str:
    return "".join(f" {word}" for word, flag in zip(words, flags, strict=True) if flag)

"""Products of a few rows, which stream int8 weights or a few experts through small tiles.

For more rows an int8 matrix is expanded into a temporary, and multiplied as any other.
"""

import triton
import triton.language as tl
from triton.language import constexpr

from .. import operands
from ..operands import BFLOAT16, Array, Int8Weight, Weight
from .launch import Tile, TritonBackend, cdiv, dot, load_float32, my_tile, power_of_two
from .routing import indexed, my_expert

GROUP = constexpr(operands.GROUP)
FEW_ROWS = 32


@triton.jit
def _expand(codes, scales, ids, y, n_rows, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    """The rows at `ids`, or all."""
    GROUPS: constexpr = (WIDTH + GROUP - 1) // GROUP
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    groups = indexed(ids, row, row < n_rows) * GROUPS
    scale = load_float32(scales + groups + column // GROUP, inside)
    tl.store(y + row * WIDTH + column, load_float32(codes + groups * GROUP + column, inside) * scale, inside)


@triton.jit
def _expanded(codes, scales, rows, present, start, INNER, N, K):
    """Columns `start` to start + K of N rows, with one scale read for each group."""
    GROUPS: constexpr = (INNER + GROUP - 1) // GROUP
    group = start // GROUP + tl.arange(0, K // GROUP)[None, :, None]
    at, inside = rows[:, None, None] * GROUPS + group, present[:, None, None] & (group < GROUPS)
    values = load_float32(codes + at * GROUP + tl.arange(0, GROUP)[None, None, :], inside)
    return tl.reshape(values * load_float32(scales + at, inside), [N, K])


@triton.jit
def few_rows(
    x, weight, scales, y, offsets, gather, scatter, count,
    INNER: constexpr, OUTER: constexpr, STRIDE: constexpr, EXPERTS: constexpr, M: constexpr, N: constexpr, K: constexpr,
):  # fmt: skip
    """y[scatter[slot]] = x[gather[slot]] @ its expert's matrix.T, for `count` experts; without offsets, `count` rows.

    The result is held transposed, so that the weights are the operand which tensor cores take from registers.
    """
    if offsets is None:
        expert, first, stop = tl.full([], 0, tl.int32), tl.program_id(1) * M, count
    else:
        expert, first, stop = my_expert(offsets, count, tl.program_id(1), EXPERTS, M)
    if first < stop:
        slot, column = first + tl.arange(0, M), tl.program_id(0) * N + tl.arange(0, N)
        sources, rows = x + indexed(gather, slot, slot < stop) * INNER, expert.to(tl.int64) * OUTER + column
        total = tl.zeros([N, M], tl.float32)
        for start in range(0, INNER, K):
            at = start + tl.arange(0, K)[None, :]
            a = tl.load(sources[:, None] + at, (slot < stop)[:, None] & (at < INNER), other=0.0)
            if scales is None:
                b = tl.load(weight + rows[:, None] * INNER + at, (column < OUTER)[:, None] & (at < INNER), other=0.0)
            else:
                b = _expanded(weight, scales, rows, column < OUTER, start, INNER, N, K).to(a.dtype)
            total = dot(b, tl.trans(a), total)
        results = y + indexed(scatter, slot, slot < stop)[None, :] * STRIDE + column[:, None]
        tl.store(results, total, (slot < stop)[None, :] & (column < OUTER)[:, None])


def matmul_few_rows(
    backend: TritonBackend, y: Array, x: Array, weight: Weight, indices: tuple[Array, ...] = (None,) * 3
) -> Array:
    tile = Tile(16, 32, 256, 4, 3) if x.dtype == BFLOAT16 else Tile(16, 16, operands.GROUP, 4, 2)
    stored = (weight.codes, weight.scales) if isinstance(weight, Int8Weight) else (weight.operand, None)
    n_experts = weight.shape[0] if len(weight.shape) == 3 else 0
    sizes = dict(INNER=x.shape[1], OUTER=weight.shape[-2], STRIDE=y.shape[1], EXPERTS=max(32, power_of_two(n_experts)))
    grid = cdiv(weight.shape[-2], tile.n), min(len(y), cdiv(len(y), tile.m) + n_experts)
    backend.launch(few_rows, grid, x, *stored, y, *indices, n_experts or len(y), **sizes, **tile.options())
    return y


def dequantized(backend: TritonBackend, weight: Weight) -> Weight:
    if not isinstance(weight, Int8Weight):
        return weight
    return Weight(dequantize_rows(backend, weight, None).reshape(weight.shape))


def dequantize_rows(backend: TritonBackend, weight: Int8Weight, ids: Array | None) -> Array:
    y = backend.empty((len(weight.codes if ids is None else ids), weight.shape[-1]), weight.dtype)
    backend.launch_tiles(_expand, y.shape, weight.codes, weight.scales, ids, y)
    return y

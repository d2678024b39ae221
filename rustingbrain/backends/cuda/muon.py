"""Muon: a stack of equal matrices is gathered into one array, whose Newton-Schulz matmuls are batched.

Two of an iteration's three matmuls have symmetric results. cuBLAS computes all of each; our kernel computes one half.
"""

import math
from functools import partial

import numpy as np
import triton
import triton.language as tl
from triton.language import constexpr

from ..operands import BFLOAT16, FLOAT32, Array, Flat, Stack
from ..portable import update as portable
from .gemm import gemm
from .launch import Tile, TritonBackend, cdiv, dot, load_float32
from .tuner import Candidate, Sample, random_array
from .update import BLOCK, FACTOR, SKIPPED_IN_A_ROW, WARPS, block, descend, reset, store_moment

PARTIAL_SUMS = constexpr(256)
"""The most programs that share one matrix's sum of squares."""
SMALLEST_NORM = constexpr(portable.SMALLEST_NORM)
A, B, C = map(constexpr, portable.NEWTON_SCHULZ)
SYMMETRIC_TILES = [Tile(128, 128, 64, 8, 3), Tile(64, 64, 64, 4, 3)]
"""Square, so that a tile's mirror image is a tile. They are for bfloat16."""


@triton.jit
def _my_start(starts, ALIGNED: constexpr):
    """The compiler cannot see that a loaded offset is aligned, and would read element by element."""
    return tl.multiple_of(tl.load(starts + tl.program_id(1)), ALIGNED)


@triton.jit
def _nesterov(
    gradients, means, starts, partial_sums, status, add, keep, first, n_blocks, SIZE: constexpr, ALIGNED: constexpr
):
    """Leaves the direction in place of the gradient."""
    start, total = _my_start(starts, ALIGNED), tl.zeros([BLOCK], tl.float32)
    if tl.load(status + SKIPPED_IN_A_ROW) == 0:
        for number in range(tl.program_id(0), n_blocks, tl.num_programs(0)):
            at, inside = block(number, SIZE)
            fresh = load_float32(gradients + start + at, inside) * (add * tl.load(status + FACTOR))
            mean = keep * load_float32(means + start + at, inside) + fresh
            store_moment(means, start + at, inside, mean, status, first, 0)
            ahead = fresh + keep * mean
            tl.store(gradients + start + at, ahead, inside)
            total += ahead * ahead
    tl.store(partial_sums + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.sum(total))


@triton.jit
def _normalise(x, gradients, starts, partial_sums, n_sums, RESET: constexpr, SIZE: constexpr, ALIGNED: constexpr):
    at, inside = block(tl.program_id(0), SIZE)
    sums = tl.arange(0, PARTIAL_SUMS)
    norm = tl.sqrt(tl.sum(load_float32(partial_sums + tl.program_id(1) * n_sums + sums, sums < n_sums)))
    gradients += _my_start(starts, ALIGNED)
    direction = load_float32(gradients + at, inside) * (1 / tl.maximum(norm, SMALLEST_NORM))
    tl.store(x + tl.program_id(1).to(tl.int64) * SIZE + at, direction, inside)
    if RESET:
        reset(gradients, at, inside)


@triton.jit
def _polynomial_of(gram, square, on_diagonal):
    return gram * B + square * C + tl.where(on_diagonal, A, 0.0)


@triton.jit
def _polynomial(grams, squares, SIDE: constexpr, SIZE: constexpr):
    """a + b G + c G G, in place of G."""
    at, inside = block(tl.program_id(0), SIZE)
    first = tl.program_id(1).to(tl.int64) * SIZE
    gram, square = load_float32(grams + first + at, inside), load_float32(squares + first + at, inside)
    tl.store(grams + first + at, _polynomial_of(gram, square, at % (SIDE + 1) == 0), inside)


@triton.jit
def _gram(
    x, out,
    POLYNOMIAL: constexpr, TALL: constexpr, SIDE: constexpr, INNER: constexpr, M: constexpr, N: constexpr, K: constexpr,
):  # fmt: skip
    """x x.T for each matrix, or x.T x if it is TALL. With POLYNOMIAL, x is a Gram matrix G, and out is a + b G + c G G.

    The programs below the diagonal also write the tiles above it.
    """
    if tl.program_id(0) <= tl.program_id(1):
        row, column = tl.program_id(1) * M + tl.arange(0, M), tl.program_id(0) * N + tl.arange(0, N)
        x += tl.program_id(2).to(tl.int64) * (SIDE * INNER)
        total = tl.zeros([M, N], tl.float32)
        for start in range(0, INNER, K):
            inner = start + tl.arange(0, K)
            a = _operand(x, row[:, None], inner[None, :], TALL, SIDE, INNER)
            b = _operand(x, column[None, :], inner[:, None], TALL, SIDE, INNER)
            total = dot(a, b, total)
        row, column = row[:, None], column[None, :]
        inside = (row < SIDE) & (column < SIDE)
        if POLYNOMIAL:
            total = _polynomial_of(load_float32(x + row * SIDE + column, inside), total, row == column)
        out += tl.program_id(2).to(tl.int64) * (SIDE * SIDE)
        result = total.to(out.dtype.element_ty)
        tl.store(out + row * SIDE + column, result, inside)
        if tl.program_id(0) < tl.program_id(1):
            tl.store(out + column * SIDE + row, result, inside)


@triton.jit
def _operand(x, side, inner, TALL, SIDE, INNER):
    at = inner * SIDE + side if TALL else side * INNER + inner
    return tl.load(x + at, (side < SIDE) & (inner < INNER), other=0.0)


@triton.jit
def _apply(values, rounded, x, starts, controls, status, scale, decay, n_decayed, SIZE: constexpr, ALIGNED: constexpr):
    at, inside = block(tl.program_id(0), SIZE)
    if tl.load(status + SKIPPED_IN_A_ROW) == 0:
        direction = scale * load_float32(x + tl.program_id(1).to(tl.int64) * SIZE + at, inside)
        at += _my_start(starts, ALIGNED)
        descend(values, rounded, at, inside, load_float32(values + at, inside), direction, controls, decay, n_decayed)


def muon(
    backend: TritonBackend,
    flat: Flat,
    mean: Array,
    stack: Stack,
    controls: Array,
    status: Array,
    momentum: float,
    decay: float,
) -> None:
    count, size = len(stack.starts), stack.rows * stack.columns
    n_blocks, options = cdiv(size, BLOCK.value), dict(SIZE=size, ALIGNED=math.gcd(16, *stack.starts), warps=WARPS)
    n_sums = min(n_blocks, PARTIAL_SUMS.value)
    sums, x = backend.empty((count, n_sums), FLOAT32), backend.empty((count, stack.rows, stack.columns), stack.dtype)
    rule = status, 1.0 - momentum, float(momentum), flat.first
    backend.launch(_nesterov, (n_sums, count), flat.gradients, mean, stack.table, sums, *rule, n_blocks, **options)
    backend.launch(
        _normalise,
        (n_blocks, count),
        x,
        flat.gradients,
        stack.table,
        sums,
        n_sums,
        RESET=not flat.overwritten,
        **options,
    )
    x = _newton_schulz(backend, x)
    step = controls, status, portable.muon_scale(stack), float(decay), flat.n_decayed
    backend.launch(_apply, (n_blocks, count), flat.values, flat.rounded, x, stack.table, *step, **options)


def _newton_schulz(backend: TritonBackend, x: Array) -> Array:
    _, rows, columns = x.shape
    factor_of, spare = _best_factor(backend, x), backend.empty(x.shape, x.dtype)
    for _ in range(portable.NEWTON_SCHULZ_STEPS):
        if rows <= columns:
            gemm(backend.device, factor_of(x), x, spare)
        else:
            gemm(backend.device, x, factor_of(x), spare)
        x, spare = spare, x
    return x


def _best_factor(backend: TritonBackend, x: Array) -> Candidate:
    """The function from x to a + b G + c G G, where G is the smaller of its two Gram matrices."""
    count, rows, columns = x.shape
    candidates: dict[str, Candidate] = {"cuBLAS": partial(_cublas_factor, backend)}
    if x.dtype != BFLOAT16:
        return candidates["cuBLAS"]
    for tile in backend.fitting(SYMMETRIC_TILES, lambda tile: tile.stages * tile.operand_bytes(x.dtype)):
        candidates[str(tile)] = partial(_symmetric_factor, backend, tile)
    kernel, sample = f"Newton-Schulz {x.dtype} {rows}x{columns}", partial(_factor_sample, rows, columns)
    return backend.tuner.choose(kernel, count * min(rows, columns), candidates, sample, lambda: (x,))


def _factor_sample(rows: int, columns: int) -> Sample:
    """Singular values around 1, where the constant does not hide the other two terms."""
    x = (random_array(FLOAT32, 1, rows, columns) / math.sqrt(max(rows, columns))).astype(BFLOAT16)
    matrix = x[0].astype(FLOAT32)
    gram = matrix @ matrix.T if rows <= columns else matrix.T @ matrix
    a, b, c = portable.NEWTON_SCHULZ
    return Sample((x,), ((a * np.eye(len(gram), dtype=FLOAT32) + b * gram + c * gram @ gram)[None],))


def _cublas_factor(backend: TritonBackend, x: Array) -> Array:
    count, rows, columns = x.shape
    side = min(rows, columns)
    gram, square = (backend.empty((count, side, side), dtype) for dtype in (x.dtype, FLOAT32))
    if rows <= columns:
        gemm(backend.device, x, x.swapaxes(1, 2), gram)
    else:
        gemm(backend.device, x.swapaxes(1, 2), x, gram)
    gemm(backend.device, gram, gram, square)
    grid = cdiv(side * side, BLOCK.value), count
    backend.launch(_polynomial, grid, gram, square, SIDE=side, SIZE=side * side, warps=WARPS)
    return gram


def _symmetric_factor(backend: TritonBackend, tile: Tile, x: Array) -> Array:
    count, rows, columns = x.shape
    side, inner = min(rows, columns), max(rows, columns)
    gram, factor = (backend.empty((count, side, side), x.dtype) for _ in range(2))
    grid, options = (cdiv(side, tile.n), cdiv(side, tile.m), count), dict(SIDE=side, **tile.options())
    backend.launch(_gram, grid, x, gram, POLYNOMIAL=False, TALL=rows > columns, INNER=inner, **options)
    backend.launch(_gram, grid, gram, factor, POLYNOMIAL=True, TALL=False, INNER=side, **options)
    return factor

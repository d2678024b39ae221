"""Muon: a stack of equal matrices is gathered into one array, whose Newton-Schulz products are batched in cuBLAS."""

import math
from collections.abc import Collection

import triton
import triton.language as tl
from triton.language import constexpr

from ..operands import FLOAT32, Array, DType, Flat, Stack
from ..portable import update as portable
from .gemm import gemm
from .launch import TritonBackend, cdiv, load_float32
from .update import BLOCK, FACTOR, SKIPPED_IN_A_ROW, WARPS, block, descend, reset, store_moment

PARTIAL_SUMS = constexpr(256)
"""The most programs that share one matrix's sum of squares."""
SMALLEST_NORM = constexpr(portable.SMALLEST_NORM)
A, B, C = map(constexpr, portable.NEWTON_SCHULZ)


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
def _polynomial(grams, squares, SIDE: constexpr, SIZE: constexpr):
    """a + b G + c G G, in place of G."""
    at, inside = block(tl.program_id(0), SIZE)
    first = tl.program_id(1).to(tl.int64) * SIZE
    factor = B * load_float32(grams + first + at, inside) + C * load_float32(squares + first + at, inside)
    tl.store(grams + first + at, factor + tl.where(at % (SIDE + 1) == 0, A, 0.0), inside)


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
    count, rows, columns = x.shape
    side, wide, spare = min(rows, columns), rows <= columns, backend.empty(x.shape, x.dtype)
    gram, square = (backend.empty((count, side, side), dtype) for dtype in (x.dtype, FLOAT32))
    for _ in range(portable.NEWTON_SCHULZ_STEPS):
        gemm(backend.device, *((x, x.swapaxes(1, 2)) if wide else (x.swapaxes(1, 2), x)), gram)
        gemm(backend.device, gram, gram, square)
        grid = cdiv(side * side, BLOCK.value), count
        backend.launch(_polynomial, grid, gram, square, SIDE=side, SIZE=side * side, warps=WARPS)
        gemm(backend.device, *((gram, x) if wide else (x, gram)), spare)
        x, spare = spare, x
    return x


def update_bytes(backend: TritonBackend, size: int, stacks: Collection[tuple[int, int, int]], dtype: DType) -> int:
    # The pool keeps a block of each size, and a matrix and its transpose ask for the same.
    shapes = {(count, min(shape), max(shape)) for count, *shape in stacks}
    return sum(count * short * ((2 * long + short) * dtype.itemsize + 4 * short) for count, short, long in shapes)

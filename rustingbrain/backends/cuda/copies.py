"""Copies, casts and sums: small jobs that CuPy would otherwise compile kernels of its own for."""

import triton
import triton.language as tl
from triton.language import constexpr

from ..operands import Array, DType
from .launch import TILE_ELEMENTS, TritonBackend, cdiv, load_float32, my_tile
from .routing import indexed

SUM_BLOCK = 4096


@triton.jit
def _copy(source, target, ADD: constexpr, SIZE: constexpr, BLOCK: constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = load_float32(source + at, at < SIZE)
    if ADD:
        values += load_float32(target + at, at < SIZE)
    tl.store(target + at, values, at < SIZE)


@triton.jit
def _sum(x, total, size, BLOCK: constexpr):
    """One program, since it sums a step's losses and no more."""
    at = size // BLOCK * BLOCK + tl.arange(0, BLOCK)
    sums = load_float32(x + at, at < size)
    for block in range(size // BLOCK):  # whole blocks need no mask, and so load vectors
        sums += tl.load(x + block * BLOCK + tl.arange(0, BLOCK))
    tl.store(total, tl.sum(sums))


@triton.jit
def _move_rows(x, y, gather, scatter, n_rows, STRIDE: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    """y[scatter[row]] = x[gather[row]]. An index of None is the row."""
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    values = tl.load(x + indexed(gather, row, row < n_rows) * STRIDE + column, inside)
    tl.store(y + indexed(scatter, row, row < n_rows) * WIDTH + column, values, inside)


@triton.jit
def _split_packed(joined, ids, positions, reach, scored, seq_len, n_scored, BLOCK: constexpr):
    sequence = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = joined + sequence * (3 * seq_len + n_scored) + column
    at, inside = sequence * seq_len + column, column < seq_len
    tl.store(ids + at, tl.load(source, inside), inside)
    tl.store(positions + at, tl.load(source + seq_len, inside), inside)
    tl.store(reach + at, tl.load(source + 2 * seq_len, inside), inside)
    rows = tl.load(source + 3 * seq_len, column < n_scored) + sequence * seq_len
    tl.store(scored + sequence * n_scored + column, rows, column < n_scored)


def copy(backend: TritonBackend, source: Array, target: Array) -> None:
    _launch_copy(backend, source, target, add=False)


def add_to(backend: TritonBackend, total: Array, x: Array) -> None:
    _launch_copy(backend, x, total, add=True)


def _launch_copy(backend: TritonBackend, source: Array, target: Array, add: bool) -> None:
    grid = (cdiv(source.size, TILE_ELEMENTS),)
    backend.launch(_copy, grid, source, target, ADD=add, SIZE=source.size, BLOCK=TILE_ELEMENTS)


def cast(backend: TritonBackend, x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else gather_into(backend, x, None, backend.empty(x.shape, dtype))


def sum(backend: TritonBackend, x: Array) -> Array:
    total = backend.empty((), x.dtype)
    backend.launch(_sum, (1,), x, total, x.size, BLOCK=SUM_BLOCK, warps=8)
    return total


def take_rows(backend: TritonBackend, x: Array, rows: Array) -> Array:
    return gather_into(backend, x, rows, backend.empty((len(rows), *x.shape[1:]), x.dtype))


def gather_into(backend: TritonBackend, x: Array, rows: Array | None, y: Array) -> Array:
    """Fills y from those rows of x, or from all, and returns it. It may have fewer columns, and another type."""
    backend.launch_tiles(_move_rows, (len(y), y.size // len(y)), x, y, rows, None, STRIDE=x.size // len(x))
    return y


def put_rows(backend: TritonBackend, x: Array, rows: Array, n_rows: int) -> Array:
    y = backend.empty((n_rows, *x.shape[1:]), x.dtype)
    y.fill(0)
    width = x.size // len(x)
    backend.launch_tiles(_move_rows, (len(x), width), x, y, None, rows, STRIDE=width)
    return y


def split_packed(backend: TritonBackend, joined: Array, seq_len: int) -> tuple[Array, Array, Array, Array]:
    batch, n_scored = len(joined), joined.shape[1] - 3 * seq_len
    ids, positions, reach, scored = (
        backend.empty((batch * width,), joined.dtype) for width in (seq_len, seq_len, seq_len, n_scored)
    )
    grid = batch, cdiv(seq_len, 128)
    backend.launch(_split_packed, grid, joined, ids, positions, reach, scored, seq_len, n_scored, BLOCK=128)
    return ids, positions, reach, scored

"""Matrix products on cuBLAS, their biases, and embeddings."""

import triton
import triton.language as tl
from triton.language import constexpr

from ..operands import Array, DType, Int8Weight, Weight, accumulation_dtype
from ..overrides import can_overwrite
from . import int8
from .copies import gather_into
from .launch import TritonBackend, cdiv, load_float32, my_tile, row_tile
from .routing import indexed
from .tuned_gemm import tuned_gemm

ALIGNMENT = 64
"""cuBLAS's fast kernels want sizes and leading dimensions of whole 16 bytes, and do best on whole 128."""
WIDE_OUTPUT = 2048
"""From here on, an odd number of outputs is worth a padded result."""


@triton.jit
def _add_bias(y, bias, n_rows, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    at = y + row * WIDTH + column
    tl.store(at, load_float32(at, inside) + load_float32(bias + column, column < WIDTH), inside)


@triton.jit
def _bias_backward(dy, dbias, n_rows, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    total = tl.sum(load_float32(dy + row * WIDTH + column, inside), 0, keep_dims=True)
    tl.atomic_add(dbias + column, total, column < WIDTH, sem="relaxed")


@triton.jit
def _embedding_backward(dy, ids, dtable, n_rows, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    token = indexed(ids, row, row < n_rows)
    at = dtable + token * WIDTH + column
    tl.atomic_add(at, load_float32(dy + row * WIDTH + column, inside), inside, sem="relaxed")


def padded(n_out: int) -> int:
    """The row length at which a product with so many outputs, such as a vocabulary of 50,257, stays fast."""
    return cdiv(n_out, ALIGNMENT) * ALIGNMENT if n_out >= WIDE_OUTPUT and n_out % 8 else n_out


def _parts(n_out: int, row_length: int) -> list[slice]:
    """Padded rows are multiplied as an aligned bulk and a short tail, so the weights need no padded copy."""
    bulk = n_out if row_length == n_out else row_length - ALIGNMENT
    return [slice(0, bulk), slice(bulk, n_out)] if bulk < n_out else [slice(0, n_out)]


def dense(backend: TritonBackend, x: Array, weight: Weight, bias: Array | None = None, wide: bool = False) -> Array:
    y, n_out = padded_dense(backend, x, weight, accumulation_dtype(x.dtype) if wide else x.dtype), weight.shape[0]
    if y.shape[1] != n_out:
        y = gather_into(backend, y, None, backend.empty((len(y), n_out), y.dtype))
    if bias is not None:
        backend.launch_tiles(_add_bias, y.shape, y, bias)
    return y


def padded_dense(backend: TritonBackend, x: Array, weight: Weight, dtype: DType) -> Array:
    """x @ weight.T in the first columns of [rows, padded(out)]."""
    n_out = weight.shape[0]
    y = backend.empty((len(x), padded(n_out)), dtype)
    if len(x) <= int8.FEW_ROWS and isinstance(weight, Int8Weight):
        return int8.matmul_few_rows(backend, y, x, weight)
    weight = int8.dequantized(backend, weight)
    for part in _parts(n_out, y.shape[1]):
        tuned_gemm(backend, x, weight.operand[part].T, y[:, part])
    return y


@can_overwrite
def dense_backward(
    backend: TritonBackend,
    dy: Array,
    x: Array,
    weight: Weight,
    dweight: Array | None,
    dbias: Array | None,
    dx: Array | None,
    overwrite: bool = False,
) -> None:
    """Without a bias, dy may have the padded rows of `padded_dense`."""
    weight = int8.dequantized(backend, weight)
    for part in _parts(weight.shape[0], dy.shape[1]):
        if dweight is not None:
            tuned_gemm(backend, dy[:, part].T, x, dweight[part], add=not overwrite)
        if dx is not None:
            tuned_gemm(backend, dy[:, part], weight.operand[part], dx, add=part.start > 0)
    if dbias is not None:  # tall tiles, for few atomic additions
        backend.launch_tiles(_bias_backward, dy.shape, dy, dbias, **row_tile(dy.shape[1], 64) | dict(ROWS=128))


def embedding(backend: TritonBackend, ids: Array, table: Weight, dtype: DType) -> Array:
    if isinstance(table, Int8Weight):
        return int8.dequantize_rows(backend, table, ids)
    return gather_into(backend, table.operand, ids, backend.empty((len(ids), table.shape[1]), dtype))


def embedding_backward(backend: TritonBackend, dy: Array, ids: Array, dtable: Array) -> None:
    backend.launch_tiles(_embedding_backward, dy.shape, dy, ids, dtable)

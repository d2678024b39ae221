"""Matrix products on cuBLAS, their biases, and embeddings."""

import triton
import triton.language as tl
from triton.language import constexpr

from ..operands import Array, DType, Weight, wide_dtype
from .launch import TritonKernels, cdiv, load_wide, my_tile, row_tile
from .products import multiply

ALIGNMENT = 64
"""cuBLAS's fast kernels want sizes and leading dimensions of whole 16 bytes, and do best on whole 128."""
WIDE_OUTPUT = 2048
"""From here on, an odd number of outputs is worth a padded result."""


@triton.jit
def _add_bias(y, bias, n_rows, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    at = y + row * WIDTH + column
    tl.store(at, load_wide(at, inside) + load_wide(bias + column, column < WIDTH), inside)


@triton.jit
def _bias_backward(dy, dbias, n_rows, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    total = tl.sum(load_wide(dy + row * WIDTH + column, inside), 0, keep_dims=True)
    tl.atomic_add(dbias + column, total, column < WIDTH, sem="relaxed")


@triton.jit
def _embedding(ids, table, y, n_rows, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    token = tl.load(ids + row, row < n_rows, other=0).to(tl.int64)
    tl.store(y + row * WIDTH + column, load_wide(table + token * WIDTH + column, inside), inside)


@triton.jit
def _embedding_backward(dy, ids, dtable, n_rows, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    token = tl.load(ids + row, row < n_rows, other=0).to(tl.int64)
    tl.atomic_add(dtable + token * WIDTH + column, load_wide(dy + row * WIDTH + column, inside), inside, sem="relaxed")


def padded(n_out: int) -> int:
    """The row length at which a product with so many outputs, such as a vocabulary of 50,257, stays fast."""
    return cdiv(n_out, ALIGNMENT) * ALIGNMENT if n_out >= WIDE_OUTPUT and n_out % 8 else n_out


def _parts(n_out: int, row_length: int) -> list[slice]:
    """Padded rows are multiplied as an aligned bulk and a short tail, so the weights need no padded copy."""
    bulk = n_out if row_length == n_out else row_length - ALIGNMENT
    return [slice(0, bulk), slice(bulk, n_out)] if bulk < n_out else [slice(0, n_out)]


class DenseKernels(TritonKernels):
    def dense(self, x: Array, weight: Weight, bias: Array | None = None, wide: bool = False) -> Array:
        y, n_out = self.padded_dense(x, weight, wide_dtype(x.dtype) if wide else x.dtype), weight.shape[0]
        if y.shape[1] != n_out:
            y = self.xp.ascontiguousarray(y[:, :n_out])
        if bias is not None:
            self.launch_tiles(_add_bias, y.shape, y, bias)
        return y

    def padded_dense(self, x: Array, weight: Weight, dtype: DType) -> Array:
        """x @ weight.T in the first columns of [rows, padded(out)]."""
        n_out = weight.shape[0]
        y = self.empty((len(x), padded(n_out)), dtype)
        for part in _parts(n_out, y.shape[1]):
            multiply(self.device, x, weight.operand[part].T, y[:, part])
        return y

    def dense_backward(
        self, dy: Array, x: Array, weight: Weight, dweight: Array | None, dbias: Array | None, dx: Array | None
    ) -> None:
        """Without a bias, dy may have the padded rows of `padded_dense`."""
        for part in _parts(weight.shape[0], dy.shape[1]):
            if dweight is not None:
                multiply(self.device, dy[:, part].T, x, dweight[part], add=True)
            if dx is not None:
                multiply(self.device, dy[:, part], weight.operand[part], dx, add=part.start > 0)
        if dbias is not None:  # tall tiles, for few atomic additions
            self.launch_tiles(_bias_backward, dy.shape, dy, dbias, **row_tile(dy.shape[1], 64) | dict(ROWS=128))

    def embedding(self, ids: Array, table: Weight, dtype: DType) -> Array:
        y = self.empty((len(ids), table.value.shape[1]), dtype)
        self.launch_tiles(_embedding, y.shape, ids, table.operand, y)
        return y

    def embedding_backward(self, dy: Array, ids: Array, dtable: Array) -> None:
        self.launch_tiles(_embedding_backward, dy.shape, dy, ids, dtable)

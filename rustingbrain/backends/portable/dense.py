"""Matrix products and embeddings."""

from typing import TYPE_CHECKING

from ..operands import Array, DType, Int8Weight, Weight

if TYPE_CHECKING:
    from ..base import Backend


def matmul(backend: "Backend", a: Array, b: Array) -> Array:
    """Wide a @ b, for [..., m, k] and [..., k, n] with equal leading axes and any strides."""
    return backend.xp.matmul(backend.widen(a), backend.widen(b))


def dense(backend: "Backend", x: Array, weight: Weight, bias: Array | None = None, wide: bool = False) -> Array:
    """x [rows, in] @ weight.T + bias [out], in x's type or wide."""
    y = backend.matmul(x, weight.operand.T)
    if bias is not None:
        y += bias
    return y if wide else y.astype(x.dtype, copy=False)


def dense_backward(
    backend: "Backend",
    dy: Array,
    x: Array,
    weight: Weight,
    dweight: Array | None,
    dbias: Array | None,
    dx: Array | None,
) -> None:
    """Overwrites dx, unless it is None. dy and dx have x's type."""
    if dweight is not None:
        dweight += backend.matmul(dy.T, x)
    if dbias is not None:
        dbias += backend.widen(dy).sum(axis=0)
    if dx is not None:
        dx[...] = backend.matmul(dy, weight.operand)


def embedding(backend: "Backend", ids: Array, table: Weight, dtype: DType) -> Array:
    """The rows of table [vocab, width] at ids [rows]."""
    if isinstance(table, Int8Weight):
        return table.rows(ids)
    return table.operand.take(ids, 0).astype(dtype, copy=False)


def embedding_backward(backend: "Backend", dy: Array, ids: Array, dtable: Array) -> None:
    backend.xp.add.at(dtable, ids, backend.widen(dy))

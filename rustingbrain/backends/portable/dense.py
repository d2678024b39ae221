"""Matrix products and embeddings."""

from ..base import Backend
from ..operands import Array, DType, Int8Weight, Weight


def matmul(backend: Backend, a: Array, b: Array) -> Array:
    return backend.xp.matmul(backend.widen(a), backend.widen(b))


def dense(backend: Backend, x: Array, weight: Weight, bias: Array | None = None, wide: bool = False) -> Array:
    y = backend.matmul(x, weight.operand.T)
    if bias is not None:
        y += bias
    return y if wide else y.astype(x.dtype, copy=False)


def dense_backward(
    backend: Backend, dy: Array, x: Array, weight: Weight, dweight: Array | None, dbias: Array | None, dx: Array | None
) -> None:
    if dweight is not None:
        dweight += backend.matmul(dy.T, x)
    if dbias is not None:
        dbias += backend.widen(dy).sum(axis=0)
    if dx is not None:
        dx[...] = backend.matmul(dy, weight.operand)


def embedding(backend: Backend, ids: Array, table: Weight, dtype: DType) -> Array:
    if isinstance(table, Int8Weight):
        return table.rows(ids)
    return table.operand.take(ids, 0).astype(dtype, copy=False)


def embedding_backward(backend: Backend, dy: Array, ids: Array, dtable: Array) -> None:
    backend.xp.add.at(dtable, ids, backend.widen(dy))

"""Matrix products and embeddings."""

from ..base import Backend
from ..operands import Array, DType, Int8Weight, Weight


class DenseKernels(Backend):
    def matmul(self, a: Array, b: Array) -> Array:
        return self.xp.matmul(self.widen(a), self.widen(b))

    def dense(self, x: Array, weight: Weight, bias: Array | None = None, wide: bool = False) -> Array:
        y = self.matmul(x, weight.operand.T)
        if bias is not None:
            y += bias
        return y if wide else y.astype(x.dtype, copy=False)

    def dense_backward(
        self, dy: Array, x: Array, weight: Weight, dweight: Array | None, dbias: Array | None, dx: Array | None
    ) -> None:
        if dweight is not None:
            dweight += self.matmul(dy.T, x)
        if dbias is not None:
            dbias += self.widen(dy).sum(axis=0)
        if dx is not None:
            dx[...] = self.matmul(dy, weight.operand)

    def embedding(self, ids: Array, table: Weight, dtype: DType) -> Array:
        if isinstance(table, Int8Weight):
            return table.rows(ids)
        return table.operand.take(ids, 0).astype(dtype, copy=False)

    def embedding_backward(self, dy: Array, ids: Array, dtable: Array) -> None:
        self.xp.add.at(dtable, ids, self.widen(dy))

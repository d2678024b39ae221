"""A low-rank adapter's products."""

from ..base import Backend
from ..operands import Array, LowRank


class LowRankKernels(Backend):
    def low_rank(self, x: Array, adapter: LowRank, y: Array) -> Array:
        hidden = (self.matmul(x, adapter.a.operand.T) * adapter.scale).astype(x.dtype, copy=False)
        for ranks, columns, outputs in adapter.pieces():
            self._add_product(hidden[:, ranks], adapter.b.operand[:, columns], y[:, outputs])
        return hidden

    def low_rank_backward(
        self, dy: Array, x: Array, hidden: Array, adapter: LowRank, da: Array, db: Array, dx: Array | None
    ) -> None:
        dhidden = self.empty(hidden.shape, hidden.dtype)
        for ranks, columns, outputs in adapter.pieces():
            dhidden[:, ranks] = self.matmul(dy[:, outputs], adapter.b.operand[:, columns].T) * adapter.scale
            self._add_product(hidden[:, ranks].T, dy[:, outputs], db[:, columns])
        self._add_product(dhidden.T, x, da)
        if dx is not None:
            self._add_product(dhidden, adapter.a.operand, dx)

    def _add_product(self, a: Array, b: Array, out: Array) -> None:
        out[...] = self.widen(out) + self.matmul(a, b)

"""Products with one matrix an expert. Tokens are gathered as the products read them."""

from ..operands import Array, Routing, Weight
from .base import CpuBase, task_rows
from .dots import dots
from .gemm import add_weight_gradient, product
from .launch import kernel
from .packing import NO_ROWS
from .replay import state
from .simd import at, load, splat, store
from .target import LANES
from .weights import packed_weight


@kernel
def _sum_by_token(task: int, thread: int, size: int, y: Array, x: Array, slots: Array) -> None:
    n = y.shape[1]
    for token in task_rows(task, size, len(y)):
        for j in range(0, n, LANES):
            total = splat(0)
            for choice in range(slots.shape[1]):
                total += load(at(x, slots[token, choice]), j, n)
            store(at(y, token), j, n, total)


class ExpertKernels(CpuBase):
    def expert_dense(self, x: Array, weight: Weight, routing: Routing) -> Array:
        return self._products(x, routing.tokens, weight, routing, forward=True)

    def expert_dense_backward(
        self, dy: Array, x: Array, weight: Weight, routing: Routing, dweight: Array | None
    ) -> Array:
        if dweight is not None:
            add_weight_gradient(self.threads, dweight, dy, x, routing.offsets, x_rows=routing.tokens)
        return self._summed(self._products(dy, NO_ROWS, weight, routing, forward=False), routing)

    def expert_combine(self, x: Array, weight: Weight, routing: Routing) -> Array:
        return self._summed(self._products(x, NO_ROWS, weight, routing, forward=True), routing)

    def expert_combine_backward(
        self, dy: Array, x: Array, weight: Weight, routing: Routing, dweight: Array | None
    ) -> Array:
        if dweight is not None:
            add_weight_gradient(self.threads, dweight, dy, x, routing.offsets, dy_rows=routing.tokens)
        return self._products(dy, routing.tokens, weight, routing, forward=False)

    def _products(self, x: Array, rows: Array, weight: Weight, routing: Routing, forward: bool) -> Array:
        y = self.empty((len(routing.tokens), weight.shape[1 if forward else 2]), x.dtype)
        if state.decoding:
            return dots(self.threads, y, x, weight, routing.offsets, rows)
        return product(self.threads, y, x, packed_weight(self.threads, weight, x, forward), routing.offsets, rows)

    def _summed(self, x: Array, routing: Routing) -> Array:
        y = self.empty((len(routing.slots), x.shape[1]), x.dtype)
        self._by_rows(_sum_by_token, y, x, routing.slots)
        return y

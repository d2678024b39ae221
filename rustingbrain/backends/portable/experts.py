"""Products with one matrix an expert. These read the experts' sizes back from the device."""

from itertools import pairwise

from ..base import Backend
from ..operands import Array, Routing, Weight


class ExpertKernels(Backend):
    def expert_dense(self, x: Array, weight: Weight, routing: Routing) -> Array:
        return self._by_expert(x[routing.tokens], weight.operand.swapaxes(1, 2), routing)

    def expert_dense_backward(
        self, dy: Array, x: Array, weight: Weight, routing: Routing, dweight: Array | None
    ) -> Array:
        self._add_weight_gradient(dy, x[routing.tokens], routing, dweight)
        return self._sum_by_token(self._by_expert(dy, weight.operand, routing), routing)

    def expert_combine(self, x: Array, weight: Weight, routing: Routing) -> Array:
        return self._sum_by_token(self._by_expert(x, weight.operand.swapaxes(1, 2), routing), routing)

    def expert_combine_backward(
        self, dy: Array, x: Array, weight: Weight, routing: Routing, dweight: Array | None
    ) -> Array:
        dy = dy[routing.tokens]
        self._add_weight_gradient(dy, x, routing, dweight)
        return self._by_expert(dy, weight.operand, routing)

    def _busy_experts(self, routing: Routing) -> list[tuple[int, slice]]:
        bounds = pairwise(self.to_numpy(routing.offsets).tolist())
        return [(expert, slice(start, stop)) for expert, (start, stop) in enumerate(bounds) if stop > start]

    def _by_expert(self, x: Array, matrices: Array, routing: Routing) -> Array:
        y = self.xp.empty((len(x), matrices.shape[2]), x.dtype)
        for expert, slots in self._busy_experts(routing):
            y[slots] = self.matmul(x[slots], matrices[expert])
        return y

    def _add_weight_gradient(self, dy: Array, x: Array, routing: Routing, dweight: Array | None) -> None:
        if dweight is not None:
            for expert, slots in self._busy_experts(routing):
                dweight[expert] += self.matmul(dy[slots].T, x[slots])

    def _sum_by_token(self, x: Array, routing: Routing) -> Array:
        return self.widen(x[routing.slots]).sum(axis=1).astype(x.dtype, copy=False)

"""Products with one matrix an expert. These read the experts' sizes back from the device."""

from itertools import pairwise
from typing import TYPE_CHECKING

from ..operands import Array, Routing, Weight

if TYPE_CHECKING:
    from ..base import Backend


def expert_dense(backend: "Backend", x: Array, weight: Weight, routing: Routing) -> Array:
    """[slots, out]: each slot's token row of x, times its expert's weight.T."""
    return _by_expert(backend, x[routing.tokens], weight.operand.swapaxes(1, 2), routing)


def expert_dense_backward(
    backend: "Backend", dy: Array, x: Array, weight: Weight, routing: Routing, dweight: Array | None
) -> Array:
    _add_weight_gradient(backend, dy, x[routing.tokens], routing, dweight)
    return _sum_by_token(backend, _by_expert(backend, dy, weight.operand, routing), routing)


def expert_combine(backend: "Backend", x: Array, weight: Weight, routing: Routing) -> Array:
    """[tokens, out]: each row of x [slots, in] times its expert's weight.T, summed by token. No gate is applied."""
    return _sum_by_token(backend, _by_expert(backend, x, weight.operand.swapaxes(1, 2), routing), routing)


def expert_combine_backward(
    backend: "Backend", dy: Array, x: Array, weight: Weight, routing: Routing, dweight: Array | None
) -> Array:
    dy = dy[routing.tokens]
    _add_weight_gradient(backend, dy, x, routing, dweight)
    return _by_expert(backend, dy, weight.operand, routing)


def _busy_experts(backend: "Backend", routing: Routing) -> list[tuple[int, slice]]:
    bounds = pairwise(backend.to_numpy(routing.offsets).tolist())
    return [(expert, slice(start, stop)) for expert, (start, stop) in enumerate(bounds) if stop > start]


def _by_expert(backend: "Backend", x: Array, matrices: Array, routing: Routing) -> Array:
    y = backend.xp.empty((len(x), matrices.shape[2]), x.dtype)
    for expert, slots in _busy_experts(backend, routing):
        y[slots] = backend.matmul(x[slots], matrices[expert])
    return y


def _add_weight_gradient(backend: "Backend", dy: Array, x: Array, routing: Routing, dweight: Array | None) -> None:
    if dweight is not None:
        for expert, slots in _busy_experts(backend, routing):
            dweight[expert] += backend.matmul(dy[slots].T, x[slots])


def _sum_by_token(backend: "Backend", x: Array, routing: Routing) -> Array:
    return backend.widen(x[routing.slots]).sum(axis=1).astype(x.dtype, copy=False)

"""Grouped GEMMs, with one matrix an expert. Tokens are gathered as the matmuls read them."""

from ..operands import Array, Routing, Weight
from .gemm import add_weight_gradient, gemm
from .gemv import gemv
from .launch import PoolBackend, kernel, task_rows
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


def expert_dense(backend: PoolBackend, x: Array, weight: Weight, routing: Routing) -> Array:
    return _grouped_gemm(backend, x, routing.tokens, weight, routing, forward=True)


def expert_dense_backward(
    backend: PoolBackend, dy: Array, x: Array, weight: Weight, routing: Routing, dweight: Array | None
) -> Array:
    if dweight is not None:
        add_weight_gradient(backend.threads, dweight, dy, x, routing.offsets, x_rows=routing.tokens)
    return _token_sums(backend, _grouped_gemm(backend, dy, NO_ROWS, weight, routing, forward=False), routing)


def expert_combine(backend: PoolBackend, x: Array, weight: Weight, routing: Routing) -> Array:
    return _token_sums(backend, _grouped_gemm(backend, x, NO_ROWS, weight, routing, forward=True), routing)


def expert_combine_backward(
    backend: PoolBackend, dy: Array, x: Array, weight: Weight, routing: Routing, dweight: Array | None
) -> Array:
    if dweight is not None:
        add_weight_gradient(backend.threads, dweight, dy, x, routing.offsets, dy_rows=routing.tokens)
    return _grouped_gemm(backend, dy, routing.tokens, weight, routing, forward=False)


def _grouped_gemm(
    backend: PoolBackend, x: Array, rows: Array, weight: Weight, routing: Routing, forward: bool
) -> Array:
    y = backend.empty((len(routing.tokens), weight.shape[1 if forward else 2]), x.dtype)
    if state.decoding:
        return gemv(backend.threads, y, x, weight, routing.offsets, rows)
    return gemm(backend.threads, y, x, packed_weight(backend.threads, weight, x, forward), routing.offsets, rows)


def _token_sums(backend: PoolBackend, x: Array, routing: Routing) -> Array:
    y = backend.empty((len(routing.slots), x.shape[1]), x.dtype)
    backend.launch_rows(_sum_by_token, y, x, routing.slots)
    return y

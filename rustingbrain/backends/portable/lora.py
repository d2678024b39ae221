"""A low-rank adapter's products."""

from ..base import Backend
from ..operands import Array, Lora


def lora(backend: Backend, x: Array, adapter: Lora, y: Array) -> Array:
    hidden = (backend.matmul(x, adapter.a.operand.T) * adapter.scale).astype(x.dtype, copy=False)
    for ranks, columns, outputs in adapter.pieces():
        backend.add_matmul(hidden[:, ranks], adapter.b.operand[:, columns], y[:, outputs])
    return hidden


def lora_backward(
    backend: Backend, dy: Array, x: Array, hidden: Array, adapter: Lora, da: Array, db: Array, dx: Array | None
) -> None:
    dhidden = backend.empty(hidden.shape, hidden.dtype)
    for ranks, columns, outputs in adapter.pieces():
        dhidden[:, ranks] = backend.matmul(dy[:, outputs], adapter.b.operand[:, columns].T) * adapter.scale
        backend.add_matmul(hidden[:, ranks].T, dy[:, outputs], db[:, columns])
    backend.add_matmul(dhidden.T, x, da)
    if dx is not None:
        backend.add_matmul(dhidden, adapter.a.operand, dx)

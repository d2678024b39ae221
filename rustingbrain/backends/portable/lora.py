"""A low-rank adapter's products."""

from typing import TYPE_CHECKING

from ..operands import Array, Lora

if TYPE_CHECKING:
    from ..base import Backend


def lora(backend: "Backend", x: Array, adapter: Lora, y: Array) -> Array:
    """Returns hidden = scale * x @ a.T, in x's type, and adds each piece's hidden @ b to its span of y."""
    hidden = (backend.matmul(x, adapter.a.operand.T) * adapter.scale).astype(x.dtype, copy=False)
    for ranks, columns, outputs in adapter.pieces():
        backend.add_matmul(hidden[:, ranks], adapter.b.operand[:, columns], y[:, outputs])
    return hidden


def lora_backward(
    backend: "Backend", dy: Array, x: Array, hidden: Array, adapter: Lora, da: Array, db: Array, dx: Array | None
) -> None:
    """Adds to dx, unless it is None."""
    dhidden = backend.empty(hidden.shape, hidden.dtype)
    for ranks, columns, outputs in adapter.pieces():
        dhidden[:, ranks] = backend.matmul(dy[:, outputs], adapter.b.operand[:, columns].T) * adapter.scale
        backend.add_matmul(hidden[:, ranks].T, dy[:, outputs], db[:, columns])
    backend.add_matmul(dhidden.T, x, da)
    if dx is not None:
        backend.add_matmul(dhidden, adapter.a.operand, dx)

"""An adapter's matmuls, with its scale and its additions folded into cuBLAS's alpha and beta."""

from ..operands import Array, Lora
from ..overrides import can_overwrite
from .gemm import gemm
from .launch import TritonBackend


def lora(backend: TritonBackend, x: Array, adapter: Lora, y: Array) -> Array:
    hidden = backend.empty((len(x), adapter.a.shape[0]), x.dtype)
    gemm(backend.device, x, adapter.a.operand.T, hidden, alpha=adapter.scale)
    for ranks, columns, outputs in adapter.pieces():
        gemm(backend.device, hidden[:, ranks], adapter.b.operand[:, columns], y[:, outputs], add=True)
    return hidden


@can_overwrite
def lora_backward(
    backend: TritonBackend,
    dy: Array,
    x: Array,
    hidden: Array,
    adapter: Lora,
    da: Array,
    db: Array,
    dx: Array | None,
    overwrite: bool = False,
) -> None:
    device = backend.device
    dhidden = backend.empty(hidden.shape, hidden.dtype)
    for ranks, columns, outputs in adapter.pieces():
        gemm(device, dy[:, outputs], adapter.b.operand[:, columns].T, dhidden[:, ranks], alpha=adapter.scale)
        gemm(device, hidden[:, ranks].T, dy[:, outputs], db[:, columns], add=not overwrite)
    gemm(device, dhidden.T, x, da, add=not overwrite)
    if dx is not None:
        gemm(device, dhidden, adapter.a.operand, dx, add=True)

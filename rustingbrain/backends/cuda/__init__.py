"""CuPy memory, cuBLAS products and Triton kernels."""

from ..base import Backend
from .backend import CupyBackend
from .device import Device, first_line

OLDEST_TUNED = 80
"""Triton emits no tensor-core code for earlier compute capabilities."""


def open_backend(index: int, tuned: bool) -> Backend:
    """The backend "cuda" if `tuned`, else "cupy". Nothing heavy is imported until a driver has been found."""
    device = Device(index)
    if not tuned:
        return CupyBackend(device)
    if device.card.capability < OLDEST_TUNED:
        return CupyBackend(device, instead_of_triton=f"Triton needs sm_{OLDEST_TUNED}")
    try:
        from .tuned import CudaBackend

        backend = CudaBackend(device)
        backend.try_a_kernel()
        return backend
    except Exception as error:  # Triton's imports, its assembler and the driver each raise types of their own
        return CupyBackend(device, instead_of_triton=f"Triton does not run here: {first_line(error)}")

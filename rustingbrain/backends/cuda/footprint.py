"""The card's memory, and what its kernels need."""

from ..footprint import Footprint, Shape
from ..operands import DType
from .device import Device


class CupyFootprint(Footprint):
    def __init__(self, device: Device) -> None:
        self._device = device

    def free(self, n_processes: int = 1) -> int:
        """Each process has a card of its own."""
        self.release()
        return self._device.free_bytes()

    def held(self) -> int:
        return self._device.held_bytes()

    def release(self) -> None:
        self._device.release_idle()


class CudaFootprint(CupyFootprint):
    """cuBLAS and the Triton kernels work in place."""

    def matmul(self, weight: Shape, rows: int, dtype: DType, backward: bool) -> int:
        return 0

"""The card's memory, and what its kernels need."""

from collections.abc import Collection

from ..base import Backend
from ..footprint import Footprint, Shape
from ..operands import DType
from .device import Device


def logits_bytes(memory_bytes: int) -> int:
    """Each chunk of logits costs a pass over the head's gradient, so chunks are as large as the card can spare."""
    return min(1 << 30, memory_bytes // 32)


def micro_batch_tokens(memory_bytes: int) -> int:
    return min(Backend.micro_batch_tokens, memory_bytes >> 20)  # a MiB for each


def update_bytes(backend: Backend, size: int, stacks: Collection[tuple[int, int, int]], dtype: DType) -> int:
    # The pool keeps a block of each size, and a matrix and its transpose ask for the same.
    shapes = {(count, min(shape), max(shape)) for count, *shape in stacks}
    return sum(count * short * ((2 * long + short) * dtype.itemsize + 4 * short) for count, short, long in shapes)


class CupyFootprint(Footprint):
    holds_host_copies = False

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

    def matmul(self, weight: Shape, rows: int, dtype: DType, stored: DType, backward: bool) -> int:
        return 0

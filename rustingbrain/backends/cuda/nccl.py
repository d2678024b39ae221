"""Sums and copies between the cards of a run, through NCCL."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..collectives import Collectives, Owned
from ..operands import BFLOAT16, FLOAT32, FLOAT64, Array
from .device import Device

# Values of ncclDataType_t and ncclRedOp_t.
NCCL_TYPES, NCCL_SUM = {FLOAT32: 7, FLOAT64: 8, BFLOAT16: 9}, 0


def import_nccl() -> Any:
    """CuPy's wrapper, or None without the library."""
    with suppress(ImportError):
        from cupy.cuda import nccl

        if nccl.available:
            return nccl
    return None


class NcclCollectives(Collectives):
    """On the device's streams, so they are captured with the step. MPI carries only NCCL's address."""

    def __init__(self, device: Device, communicator: Any) -> None:
        if (nccl := import_nccl()) is None:
            library = "nvidia-nccl-cu12" if device.driver < 13000 else "nvidia-nccl-cu13"
            raise ValueError(f"Training on several GPUs needs NCCL, which runs on Linux: run pip install '{library}<3'")
        address = communicator.bcast(nccl.get_unique_id() if communicator.rank == 0 else None)
        with device.active():
            self._all = nccl.NcclCommunicator(communicator.size, address, communicator.rank)
        self._nccl = nccl
        self._device = device
        self._stream = device.stream

    def start(self, exchange: Callable[[Owned], None], arrays: Owned) -> Callable[[], None]:
        def on(stream: Any) -> None:
            self._stream = stream
            try:
                exchange(arrays)
            finally:
                self._stream = self._device.stream

        return self._device.beside(on)

    def sum_for_all(self, array: Array) -> None:
        self._device.retain(self._all)
        self._all.allReduce(*_in_place(array), NCCL_SUM, self._stream.ptr)

    def sum_for_owners(self, arrays: Owned) -> None:
        with self._together():
            for owner, array in arrays:
                self._all.reduce(*_in_place(array), NCCL_SUM, owner, self._stream.ptr)

    def copy_from_owners(self, arrays: Owned) -> None:
        with self._together():
            for owner, array in arrays:
                self._all.broadcast(*_in_place(array), owner, self._stream.ptr)

    @contextmanager
    def _together(self) -> Iterator[None]:
        """A group of these is a reduce-scatter or an all-gather whose shares may differ in size."""
        self._device.retain(self._all)
        self._nccl.groupStart()
        try:
            yield
        finally:
            self._nccl.groupEnd()


def _in_place(array: Array) -> tuple[int, int, int, int]:
    return array.data.ptr, array.data.ptr, array.size, NCCL_TYPES[array.dtype]

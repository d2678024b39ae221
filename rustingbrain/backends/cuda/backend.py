"""The portable kernels on CuPy memory, with cuBLAS for their products."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..base import Backend
from ..operands import FLOAT32, Array, DType, accumulation_dtype
from .datasheet import peak_flops
from .device import Device
from .footprint import CupyFootprint
from .gemm import gemm
from .nccl import NcclCollectives
from .replay import Replay

OLDEST_BFLOAT16 = 80


class CupyBackend(Backend):
    """The backend "cupy". Given a reason `instead_of_triton`, it stands in for "cuda", in float32."""

    name = "cupy"
    graphs = True
    """Set it to False before the first step to launch every kernel from Python."""

    def __init__(self, device: Device, instead_of_triton: str = "") -> None:
        self.device, self.xp, self.versions = device, device.xp, dict(device.versions)
        self.footprint = CupyFootprint(device)
        self.kernel_path = "cuBLAS and the portable kernels"
        # The portable loss holds several wide copies of its logits.
        self.logits_bytes = min(256 << 20, device.card.memory_bytes // 128)
        self.micro_batch_tokens = min(self.micro_batch_tokens, device.card.memory_bytes >> 20)  # a MiB for each
        if instead_of_triton:
            self.name, self.precisions = "cuda", ("float32",)
            self.kernel_path += f" ({instead_of_triton})"
        elif device.card.capability < OLDEST_BFLOAT16:
            self.precisions = ("float32", "float64")

    def __deepcopy__(self, memo: dict[int, Any]) -> "CupyBackend":
        """A copy of a model stays on the same card and stream."""
        return self

    def describe(self) -> str:
        card, versions = self.device.card, ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return (
            f"{card.name} (sm_{card.capability}, {card.memory_bytes / 2**30:.0f} GiB), {self.kernel_path}; {versions}"
        )

    def peak_memory(self) -> int | None:
        return self.device.peak_bytes

    def datasheet_flops(self, dtype: DType) -> float | None:
        return peak_flops(self.device.card.name, dtype)

    def asarray(self, host: Any, dtype: Any = None) -> Array:
        with self.active():
            return self.device.copy_in(np.asarray(host, dtype))

    def to_numpy(self, array: Array) -> np.ndarray:
        with self.active():
            return array.get()

    def zeros(self, shape: tuple[int, ...], dtype: Any = FLOAT32) -> Array:
        with self.active():
            return self.xp.zeros(shape, dtype)

    def active(self) -> AbstractContextManager[Any]:
        return self.device.active()

    def synchronize(self) -> None:
        with self.active():
            self.device.synchronize()

    def repeatable(self, step: Callable[..., None]) -> Callable[..., None]:
        return Replay(self.device, step, self.graphs)

    def connect(self, communicator: Any) -> NcclCollectives:
        return NcclCollectives(self.device, communicator)

    def matmul(self, a: Array, b: Array) -> Array:
        if a.dtype != b.dtype:
            a, b = self.widen(a), self.widen(b)
        out = self.empty((*a.shape[:-1], b.shape[-1]), accumulation_dtype(a.dtype))
        stacks = (x.reshape(-1, *x.shape[-2:]) if x.ndim > 3 else x for x in (a, b, out))
        gemm(self.device, *stacks)
        return out

    def add_matmul(self, a: Array, b: Array, out: Array) -> None:
        gemm(self.device, a, b, out, add=True)

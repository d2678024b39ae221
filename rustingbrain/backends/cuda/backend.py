"""The portable kernels on CuPy memory, with cuBLAS for their products."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np

from ..base import Backend
from ..operands import FLOAT32, Array, DType, accumulation_dtype
from ..signatures import check_operands
from .datasheet import peak_flops
from .device import Device
from .footprint import CupyFootprint, micro_batch_tokens
from .gemm import gemm
from .nccl import NcclCollectives
from .replay import Replay

OLDEST_BFLOAT16 = 80
MAX_CONSTANTS, MAX_CONSTANT_BYTES = 64, 16 << 20
"""Copies from the host that are kept, because a capture cannot make them."""


@check_operands
class CupyBackend(Backend):
    """The backend "cupy". Given a reason `instead_of_triton`, it stands in for "cuda", in float32."""

    name = "cupy"
    graphs = True
    """Set it to False before the first step to launch every kernel from Python."""

    def __init__(self, device: Device, instead_of_triton: str = "") -> None:
        self.device, self.xp, self.versions = device, device.xp, dict(device.versions)
        self.array_type = device.xp.ndarray
        self.footprint = CupyFootprint(device)
        self._constants: dict[object, Array] = {}
        self.kernel_path = "cuBLAS and the portable kernels"
        # The portable loss holds several wide copies of its logits.
        self.logits_bytes = min(256 << 20, device.card.memory_bytes // 128)
        self.micro_batch_tokens = micro_batch_tokens(device.card.memory_bytes)
        if instead_of_triton:
            self.name, self.precisions = "cuda", ("float32",)
            self.kernel_path += f" ({instead_of_triton})"
        elif device.card.capability < OLDEST_BFLOAT16:
            self.precisions = ("float32", "float64")

    def __deepcopy__(self, memo: dict[int, Any]) -> "CupyBackend":
        """A copy of a model stays on the same card and stream."""
        return self

    @property
    def runs_ahead(self) -> bool:  # type: ignore[override]
        return self.device.is_active

    @property
    def capturing(self) -> bool:  # type: ignore[override]
        return self.device.capturing

    @property
    def home(self) -> str:
        return f"{self.name}:{self.device.index}"

    def portable(self) -> Backend:
        return self._portable

    @cached_property
    def _portable(self) -> Backend:
        return CupyBackend(self.device)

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

    def constant(self, host: np.ndarray, dtype: Any) -> Array:
        host = np.asarray(host, dtype, order="C")
        if host.nbytes > MAX_CONSTANT_BYTES:
            return self.asarray(host)
        key = host.shape, host.dtype, hashlib.sha256(host.tobytes()).digest()
        self._constants[key] = self._constants.pop(key) if key in self._constants else self.asarray(host)
        if len(self._constants) > MAX_CONSTANTS:
            del self._constants[next(iter(self._constants))]
        return self._constants[key]

    def retain(self, *objects: object) -> None:
        self.device.retain(*objects)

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

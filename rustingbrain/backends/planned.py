"""Stands for a GPU that this machine does not have, for a memory plan. It runs nothing."""

from .base import NumpyMemory
from .cuda import footprint
from .footprint import Footprint, Shape
from .operands import DType


class _PlannedFootprint(Footprint):
    holds_host_copies = False
    runtime = 1 << 30
    """CUDA's context, the libraries' kernels and NCCL's buffers."""

    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes

    def free(self, n_processes: int = 1) -> int:
        return self._memory_bytes

    def held(self) -> int:
        return 0

    def matmul(self, weight: Shape, rows: int, dtype: DType, stored: DType, backward: bool) -> int:
        return 0


class PlannedGpu(NumpyMemory):
    name = "cuda"
    precisions = ("float32", "bfloat16", "float8")
    best_precision = "bfloat16"
    widens_weights = False
    update_bytes = footprint.update_bytes

    def __init__(self, memory_bytes: int) -> None:
        self.footprint = _PlannedFootprint(memory_bytes)
        self.logits_bytes = footprint.logits_bytes(memory_bytes)
        self.micro_batch_tokens = footprint.micro_batch_tokens(memory_bytes)

    def describe(self) -> str:
        return f"a GPU of {self.footprint.free() / 2**30:g} GiB"

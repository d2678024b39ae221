"""What a backend's kernels need besides their operands and results, and how much memory there is. All in bytes."""

import math

from . import cgroups
from .operands import DType, accumulation_dtype

Shape = tuple[int, ...]


class Footprint:
    """Of the portable kernels, in the host's memory."""

    def free(self, n_processes: int = 1) -> int:
        """What this process could still take, as one of so many on the machine."""
        import psutil

        limits = [limit // n_processes - self.held() for limit in cgroups.memory_limits()]
        if hasattr(psutil, "RLIMIT_AS") and (cap := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:  # ulimit -v
            limits.append(cap - psutil.Process().memory_info().vms)
        return max(0, min([psutil.virtual_memory().available // n_processes, *limits]))

    def held(self) -> int:
        """What this process has taken."""
        import psutil

        return psutil.Process().memory_info().rss

    runtime = 0
    """The least that a process holds once its kernels are loaded."""

    holds_host_copies = True
    """Whether a tensor on its way to a file takes this same memory."""

    def release(self) -> None:
        """Give idle memory back."""

    def remakes(self, shape: Shape, dtype: DType) -> bool:
        """Whether such an activation is better made again in the backward than kept, if one pass can make it."""
        return False

    def borrows(self, size: int, idle: int) -> bool:
        """Whether a step's temporary takes an idle block of that other size."""
        return False

    def rounded(self, weight: Shape, dtype: DType) -> int:
        """The copy of a master weight in the compute type that lives as long as it does."""
        if dtype == accumulation_dtype(dtype):
            return 0
        return math.prod(weight) * dtype.itemsize

    def form(self, weight: Shape, rows: int, dtype: DType, stored: DType, in_step: bool) -> int:
        """The packed copy that is cached once a weight was multiplied twice in one direction by so many rows."""
        return 0

    def matmul(self, weight: Shape, rows: int, dtype: DType, stored: DType, backward: bool) -> int:
        """Scratch for a layer's matmuls."""
        return 4 * (math.prod(weight[-2:]) + 2 * rows * sum(weight[-2:]))

"""How the CPU runs the passes of generation."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..operands import Array
from . import memory
from .base import CpuBase
from .replay import Replay, setting, state


class Decoding(CpuBase):
    def transient(self, work: Callable[[], Any]) -> None:
        with setting(transient=True):
            memory.recycling(work)()

    def decoding(self, step: Callable[..., None], only_kernels: bool) -> Callable[..., None]:
        # A kernel that the user replaced may compute in any way.
        replaced = not type(self).__module__.startswith(__package__) or any(map(callable, vars(self).values()))
        return Replay(step, only_kernels and not replaced)

    def asarray(self, host: Any, dtype: Any = None) -> Array:
        """Large arrays start on a cache line, so that no load from weights as they lie straddles two."""
        if not isinstance(host, np.ndarray) or host.nbytes < memory.SMALL:
            return super().asarray(host, dtype)
        array = memory.zeros(host.shape, dtype or host.dtype)
        array[...] = host
        return array

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        if not state.recording:
            return memory.empty(shape, dtype)
        # Even the smallest temporaries are then reused from layer to layer.
        size = max(math.prod(shape) * np.dtype(dtype).itemsize, memory.SMALL)
        return np.ndarray(shape, dtype, memory.empty((size,), np.uint8))

    def matmul(self, a: Array, b: Array) -> Array:
        """Every product of a portable kernel comes through here."""
        if state.recording:
            state.recording.spoiled = True
        return super().matmul(a, b)

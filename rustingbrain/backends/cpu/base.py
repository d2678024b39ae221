"""What the CPU's kernel classes share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..host import HostBackend
from ..operands import FLOAT32, Array, DType
from . import memory
from .jit import helper
from .pool import usable_threads

NOTHING = np.empty(0, np.float32)
"""In place of an optional float32 array: None would compile a kernel a second time."""

TASK_ELEMENTS = 1 << 14
"""About how much a task of a row-by-row kernel covers: some microseconds of work."""


def or_nothing(array: Array | None) -> Array:
    return NOTHING if array is None else array


def or_no_rows(array: Array | None, like: Array) -> Array:
    return like[:0] if array is None else array


@helper
def task_rows(task: int, size: int, n_rows: int) -> range:
    return range(task * size, min((task + 1) * size, n_rows))


class CpuBase(HostBackend):
    def __init__(self, threads: int | None = None) -> None:
        self.threads = usable_threads(threads)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return memory.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any = FLOAT32) -> Array:
        return memory.zeros(shape, dtype)

    def rounded(self, value: Array, dtype: DType) -> None:
        """Weights are rounded as they are packed."""

    def repeatable(self, step: Callable[..., None]) -> Callable[..., None]:
        return memory.recycling(step)

    def _scratch(self, *shape: int, dtype: DType = FLOAT32) -> Array:
        return memory.scratch(self.threads, shape, dtype)

    @staticmethod
    def _row_tasks(x: Array) -> tuple[int, int]:
        """The number of tasks for x's rows, and the rows in each. It does not depend on the threads, so sums do not."""
        size = -(-TASK_ELEMENTS // x.shape[1])
        return -(-len(x) // size), size

    def _by_rows(self, kernel: Callable[..., None], x: Array, *arguments: Any) -> None:
        """Launch kernel(task, thread, rows in a task, x, *arguments)."""
        kernel(self.threads, *self._row_tasks(x), x, *arguments)

"""Cuts a kernel's rows into tasks, and stands in for its optional operands."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..operands import Array
from .jit import helper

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


def row_tasks(x: Array) -> tuple[int, int]:
    """The number of tasks for x's rows, and the rows in each. It does not depend on the threads, so sums do not."""
    size = -(-TASK_ELEMENTS // x.shape[1])
    return -(-len(x) // size), size


def by_rows(threads: int, kernel: Callable[..., None], x: Array, *arguments: Any) -> None:
    """Launch kernel(task, thread, rows in a task, x, *arguments)."""
    kernel(threads, *row_tasks(x), x, *arguments)

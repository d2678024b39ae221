"""Aligned arrays, and their reuse from one step to the next.

A large array fresh from the system costs a page fault for each 4 KiB, which takes longer than most kernels do.
"""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

LINE = 64
SMALL = 4096
"""Bytes below which NumPy's own allocator does better."""
GAP = 16 << 10
"""Between threads' scratch. A core prefetches past the end of its own, which takes lines from its neighbour."""
SHARED = 16 << 20
"""From this size on, an idle block of up to twice the size serves too: logits and packed heads take turns in it."""
SLAB = 32 << 20
"""Blocks are cut from slabs, because NumPy asks for huge pages only for large arrays. The unused rest is free."""
SPARE_FROM, MAX_SPARE_BYTES = 128 << 10, 256 << 20
"""Calls of `ops` reuse blocks from the first size on, and keep idle ones up to the second in all."""
MAX_KEPT_SCRATCH = 1 << 20


def aligned_bytes(size: int, allocate: Callable[..., np.ndarray] = np.empty) -> np.ndarray:
    block = allocate(size + LINE, np.uint8)
    start = -block.__array_interface__["data"][0] % LINE
    return block[start : start + size]


def serves(block: int, size: int) -> bool:
    return SHARED <= size <= block <= 2 * size


class _Lease:
    """The base of an array and of all its views. When the last of them goes, the block returns to its free list."""

    __slots__ = ("__array_interface__", "_block", "_free")

    def __init__(self, block: tuple[np.ndarray, dict[str, Any]], free: Any) -> None:
        self.__array_interface__, self._block, self._free = block[1], block, free

    def __del__(self) -> None:
        self._free.append(self._block)


class Recycler:
    """Free blocks by size. It holds what one step needs, since every step asks for the same sizes."""

    def __init__(self) -> None:
        self._free: dict[int, list[Any]] = defaultdict(list)
        self._slab = np.empty(0, np.uint8)

    def take(self, size: int) -> np.ndarray:
        free = self._free[size]
        if not free and size >= SHARED:
            fitting = [other for other, blocks in self._free.items() if blocks and serves(other, size)]
            free = self._free[min(fitting, default=size)]
        if free:
            return np.asarray(_Lease(free.pop(), free))  # the most recent one may still be in cache
        if size > len(self._slab):
            self._slab = aligned_bytes(max(size, SLAB))
        block, self._slab = self._slab[:size], self._slab[-(-size // LINE) * LINE :]
        return np.asarray(_Lease((block, block.__array_interface__), free))


class Spares:
    """The blocks that were freed last, for calls whose sizes come and go."""

    def __init__(self) -> None:
        self._idle: deque[Any] = deque()

    def append(self, block: Any) -> None:
        """A lease may end at any moment and in any thread, so each step here is atomic."""
        self._idle.append(block)
        with suppress(IndexError):
            while sum(len(memory) for memory, _ in list(self._idle)) > MAX_SPARE_BYTES or len(self._idle) > 32:
                self._idle.popleft()

    def take(self, size: int) -> np.ndarray:
        with suppress(IndexError):
            for _ in range(len(self._idle)):
                if len((block := self._idle.pop())[0]) == size:
                    return np.asarray(_Lease(block, self))
                self._idle.appendleft(block)
        memory = aligned_bytes(size)
        return np.asarray(_Lease((memory, memory.__array_interface__), self))


class _Current(threading.local):
    recycler: Recycler | None = None


_current = _Current()


def in_step() -> bool:
    return _current.recycler is not None


def empty(shape: tuple[int, ...], dtype: Any, spares: Spares | None = None) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < SMALL:
        return np.empty(shape, dtype)
    recycler = _current.recycler or (spares if size >= SPARE_FROM else None)
    return np.ndarray(shape, dtype, recycler.take(size) if recycler else aligned_bytes(size))


def scratch(threads: int, shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """[threads, at least shape]. The first axis of each thread's part is lengthened to leave a gap after it."""
    row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
    rows = shape[0] + -(-GAP // row_bytes)
    return empty((threads, rows + -rows % (LINE // math.gcd(LINE, row_bytes)), *shape[1:]), dtype)  # whole lines


def scratches(threads: int, *wanted: tuple[tuple[int, ...], Any]) -> tuple[np.ndarray, ...]:
    """All the scratch of one launch, by shape and type. Launches take turns, so they can share a small set."""
    return _kept_scratches(threads, wanted) or tuple(scratch(threads, *each) for each in wanted)


@lru_cache(maxsize=16)
def _kept_scratches(threads: int, wanted: Any) -> tuple[np.ndarray, ...]:
    if 4 * threads * sum(math.prod(shape) for shape, _ in wanted) > MAX_KEPT_SCRATCH:
        return ()
    outer, _current.recycler = _current.recycler, None  # a step's slab must not outlive the step
    try:
        return tuple(scratch(threads, *each) for each in wanted)
    finally:
        _current.recycler = outer


def zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, aligned_bytes(math.prod(shape) * np.dtype(dtype).itemsize, np.zeros))


def recycling(step: Callable[..., None]) -> Callable[..., None]:
    """Give a function its own recycler, which lives as long as the wrapper does."""
    recycler = Recycler()

    def run(*arguments: Any) -> None:
        outer, _current.recycler = _current.recycler, recycler
        try:
            step(*arguments)
        finally:
            _current.recycler = outer

    return run

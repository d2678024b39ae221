"""Sums and copies of device arrays between processes. Every process makes the same calls, inside its step."""

import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import zip_longest
from queue import SimpleQueue
from typing import Any

import numpy as np

from .operands import Array

Owned = Sequence[tuple[int, Array]]
"""Flat arrays, none of them empty, each with the rank that owns it."""

MESSAGE = 1 << 17
"""Elements in one MPI message. What arrives is still in the cache when it is added."""
POLL_SECONDS = 2e-4


class Collectives(ABC):
    @abstractmethod
    def start(self, exchange: Callable[[Owned], None], arrays: Owned) -> Callable[[], None]:
        """Runs one of the methods below beside the work that follows, and returns what waits for it.

        Such exchanges run in order. No method is called directly until all of them have been waited for.
        """

    @abstractmethod
    def sum_for_all(self, array: Array) -> None:
        """In place."""

    @abstractmethod
    def sum_for_owners(self, arrays: Owned) -> None:
        """In place. What the others' copies hold afterwards is undefined."""

    @abstractmethod
    def copy_from_owners(self, arrays: Owned) -> None: ...


class MpiCollectives(Collectives):
    """For arrays in the host's memory. Processes swap shares in pairs, in a fifth of the time of MPICH's reductions."""

    def __init__(self, communicator: Any) -> None:
        from mpi4py import MPI

        self._mpi, self._all, self._inbox = MPI, communicator, np.empty(MESSAGE, np.float64)
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        # A daemon, since it may be waiting for a process that has failed.
        threading.Thread(target=_serve, args=(self._jobs,), name="rustingbrain-exchange", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def start(self, exchange: Callable[[Owned], None], arrays: Owned) -> Callable[[], None]:
        if self._mpi.Query_thread() < self._mpi.THREAD_SERIALIZED:
            exchange(arrays)
            return lambda: None
        done: Future[None] = Future()
        self._jobs.put((partial(self._when_all_have_come, exchange, arrays), done))
        return done.result

    def _when_all_have_come(self, exchange: Callable[[Owned], None], arrays: Owned) -> None:
        """MPI waits by spinning, which would take a core from the kernels."""
        arrival = self._all.Ibarrier()
        while not arrival.Test():
            time.sleep(POLL_SECONDS)
        exchange(arrays)

    def sum_for_all(self, array: Array) -> None:
        self._all.Allreduce(self._mpi.IN_PLACE, array)

    def sum_for_owners(self, arrays: Owned) -> None:
        for ahead, theirs, behind, mine in self._swaps(arrays):
            received = self._inbox.view(mine.dtype)[: len(mine)]
            self._all.Sendrecv(theirs, ahead, 0, received, behind, 0)
            with np.errstate(over="ignore", invalid="ignore"):  # such a step is skipped
                mine += received

    def copy_from_owners(self, arrays: Owned) -> None:
        for ahead, theirs, behind, mine in self._swaps(arrays):
            self._all.Sendrecv(mine.view(np.uint8), behind, 0, theirs.view(np.uint8), ahead, 0)

    def _swaps(self, arrays: Owned) -> Iterator[tuple[int, Array, int, Array]]:
        """At each distance on a ring: the rank ahead with a piece of its share, and that behind with one of ours."""
        rank, size, nobody = self._all.rank, self._all.size, self._mpi.PROC_NULL

        def pieces(of: int) -> Iterator[Array]:
            return (x[at : at + MESSAGE] for owner, x in arrays if owner == of for at in range(0, len(x), MESSAGE))

        for distance in range(1, size):
            ahead, behind = (rank + distance) % size, (rank - distance) % size
            for theirs, mine in zip_longest(pieces(ahead), pieces(rank), fillvalue=arrays[0][1][:0]):
                yield ahead if len(theirs) else nobody, theirs, behind if len(mine) else nobody, mine


def _serve(jobs: SimpleQueue[Any]) -> None:
    while job := jobs.get():
        try:
            job[1].set_result(job[0]())
        except Exception as error:
            job[1].set_exception(error)
        del job  # it holds the owner, whose end stops this thread

"""Sums and copies of device arrays between processes. Every process makes the same calls, inside its step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from .operands import Array

Owned = Sequence[tuple[int, Array]]
"""Flat arrays, none of them empty, each with the rank that owns it."""

MESSAGE = 1 << 17
"""Elements in one MPI message. A sum's temporary is as large, and stays in the cache."""


class Collectives(ABC):
    @abstractmethod
    def sum_for_all(self, array: Array) -> None:
        """In place."""

    @abstractmethod
    def sum_for_owners(self, arrays: Owned) -> None:
        """In place. What the others' copies hold afterwards is undefined."""

    @abstractmethod
    def copy_from_owners(self, arrays: Owned) -> None: ...


class MpiCollectives(Collectives):
    """For arrays in the host's memory."""

    def __init__(self, communicator: Any) -> None:
        from mpi4py import MPI

        self._mpi, self._all = MPI, communicator

    def sum_for_all(self, array: Array) -> None:
        self._all.Allreduce(self._mpi.IN_PLACE, array)

    def sum_for_owners(self, arrays: Owned) -> None:
        rank, in_place = self._all.rank, self._mpi.IN_PLACE
        for messages in _rounds(arrays):
            self._mpi.Request.Waitall(
                [
                    self._all.Ireduce(*((in_place, x) if owner == rank else (x, None)), root=owner)
                    for owner, x in messages
                ]
            )

    def copy_from_owners(self, arrays: Owned) -> None:
        for messages in _rounds(arrays):
            self._mpi.Request.Waitall([self._all.Ibcast(x, root=owner) for owner, x in messages])


def _rounds(arrays: Owned) -> Iterator[Owned]:
    """One message of each array at a time, so that all the owners work at once."""
    cut = ([(owner, x[start : start + MESSAGE]) for start in range(0, len(x), MESSAGE)] for owner, x in arrays)
    return ([message for message in messages if message] for messages in zip_longest(*cut))

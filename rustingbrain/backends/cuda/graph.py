"""Who owns what a CUDA graph refers to."""

import weakref
from typing import Any


class Allocation:
    """Owns a block of the pool for the arrays in it. CuPy's own owners cannot be listed or weakly referenced."""

    def __init__(self, pointer: Any) -> None:
        self.pointer = pointer


class Graph:
    """A CUDA graph, and all that it refers to. CuPy's own graph holds bare addresses, and keeps nothing alive."""

    def __init__(self, stream: Any, retained: list[Any]) -> None:
        self.retained = retained
        self.n_bytes = 0
        """Of the memory that its temporaries lie in."""
        self._stream = stream
        self._executable: list[Any] = []
        # Destroying NCCL's communicator waits for every graph that uses it. Python frees a cycle, or what is left at
        # exit, in no fixed order, so a finalizer sets one.
        weakref.finalize(self, _clear_in_order, self._executable, retained)

    def end_capture(self) -> None:
        self._executable.append(self._stream.end_capture())

    def launch(self) -> None:
        self._executable[0].launch(self._stream)


def _clear_in_order(*lists: list[Any]) -> None:
    for objects in lists:
        objects.clear()

"""Shares one machine's GPUs or cores out between the processes on it."""

import os
from collections.abc import Callable
from typing import Any

GatherAll = Callable[[Any], list[Any]]
"""Gives every process on the machine the value that each one passed."""


def place(name: str, threads: int | None, local_rank: int, gather_all: GatherAll) -> tuple[str, int | None]:
    """The backend's name and the threads for one of several processes."""
    kind, _, asked = str(name).partition(":")
    if kind in ("auto", "cuda", "cupy"):
        from .cuda.device import visible_cards

        if cards := visible_cards():
            # A launcher may show each process all the cards, or only its own.
            index = int(asked) if asked.isdecimal() else local_rank % len(cards)
            taken = gather_all(cards[index] if index < len(cards) else local_rank)
            if len(set(taken)) < len(taken):
                cure = f"leave the number out of {name!r}" if asked else "start fewer, or use the backend cpu"
                raise ValueError(
                    f"Each process needs a GPU of its own, but {len(taken)} on this machine would share "
                    f"{len(set(taken))}: {cure}."
                )
            return name if asked else f"{'cuda' if kind == 'auto' else kind}:{index}", threads
    if kind in ("auto", "cpu") and threads is None:
        from .cpu.pool import usable_threads

        # A launcher may have bound each process to cores of its own.
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        threads = max(1, usable_threads(None) // sum(bool(cores & theirs) for theirs in gather_all(cores)))
    return name, threads

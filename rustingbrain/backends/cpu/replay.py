"""A decoding step as one call: its launches are recorded once, and then offered to the pool from compiled code.

A launch from Python costs about as long as a decoding kernel runs, and a step has ten for each layer.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..base import Backend
from ..operands import Array
from . import memory
from .jit import compile_cached
from .pool import POOL, offer
from .simd import at, prefetch

JOB_WORDS = 128
"""Room for a job: what `launch.py` hands to the threads, in 64-bit words."""
COUNTERS, N_THREADS, N_TASKS, WORKER = range(4)
"""A job's fields, which the kernel's arguments follow."""
COUNTER_WORDS = 16
"""From one thread's counter of tasks to the next, so that no two lie in one cache line."""

NOT_IN_DECODING = frozenset(
    {"describe", "datasheet_flops", "peak_memory", "connect", "repeatable", "decoding", "transient", "quantized"}
    | {"cross_entropy", "row_loss", "vocabulary_loss", "clip_gradient", "sgd", "adamw", "muon", "update_bytes"}
    | {"round_into"}
)


def may_run_in_decoding(method: str) -> bool:
    """Whether a decoding step could call the backend's method of this name."""
    if method.startswith("_") or method.endswith("_backward"):
        return False
    return hasattr(Backend, method) and method not in NOT_IN_DECODING


class Recording:
    """Jobs, which hold bare addresses, and the arrays that must outlive them."""

    def __init__(self) -> None:
        self.jobs: list[Array] = []
        self.incomplete = False
        """Something other than a kernel computed, which a replay would leave out."""
        self._kept: list[Array] = []

    def place_for(self, arguments: Any) -> int:
        """The address where the next launch is to build its job."""
        self._keep(arguments)
        self.jobs.append(np.zeros(JOB_WORDS, np.int64))
        return self.jobs[-1].ctypes.data

    def _keep(self, arguments: Any) -> None:
        """All but the step's temporaries, whose memory it goes on lending, so that it stays in cache."""
        for argument in arguments:
            if type(argument) is tuple:
                self._keep(argument)
            elif type(argument) is np.ndarray:
                owner = argument.base
                while type(owner) is np.ndarray:
                    owner = owner.base
                if type(owner) is not memory._Lease:
                    self._kept.append(argument)


class _State(threading.local):
    decoding = False
    """In a decoding step, whose matmuls read the weights unpacked."""
    transient = False
    """In a pass that leaves no packed weights behind."""
    recording: Recording | None = None


state = _State()


@contextmanager
def setting(**values: Any) -> Iterator[None]:
    """Change this thread's `state` for a while."""
    before = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(before)


def give_up_recording() -> None:
    """For code that computes without a launch. The step that it is part of will run from Python every time."""
    if state.recording:
        state.recording.incomplete = True


def _play(board: Array, n_threads: int, jobs: Array, first: int, counters: Array) -> None:
    for i in range(len(jobs)):
        for word in range(0, JOB_WORDS // 2, 8):  # the weights have pushed the jobs out of the cache
            prefetch(at(jobs, i + 1, word))
        for thread in range(jobs[i, N_THREADS]):
            counters[thread * COUNTER_WORDS] = 0
        offer(board, jobs[i, N_THREADS], jobs[i, WORKER], first + i * jobs.strides[0])


_compiled_play = compile_cached(_play, "play")


class Replay:
    """The first call runs `step` and, with `record`, notes its launches. All later ones replay those."""

    def __init__(self, step: Callable[..., None], record: bool) -> None:
        self._step = memory.recycling(step)
        self._to_record = record
        self._inputs: list[Array] = []
        self._played: tuple[Any, ...] = ()

    def __call__(self, *host: np.ndarray) -> None:
        if not self._inputs:
            self._inputs = [np.empty(x.shape, x.dtype) for x in host]
        for target, x in zip(self._inputs, host, strict=True):
            target[...] = x
        if self._played:
            POOL.run(_compiled_play, 0, *self._played)
            return
        recording = Recording() if self._to_record else None
        with setting(decoding=True, recording=recording):
            self._step(*self._inputs)
        self._to_record = False
        if recording and not recording.incomplete and all(job[WORKER] for job in recording.jobs):
            jobs = np.stack(recording.jobs)
            n_threads = int(jobs[:, N_THREADS].max())
            counters = memory.zeros((n_threads * COUNTER_WORDS,), np.int64)
            jobs[:, COUNTERS] = counters.ctypes.data
            self._recording = recording  # which keeps the jobs' arrays alive
            self._played = n_threads, jobs, jobs.ctypes.data, counters

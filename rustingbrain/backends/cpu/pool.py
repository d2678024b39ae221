"""The backend's one thread pool: Python threads that wait for jobs in compiled code, without the GIL.

A job is offered, not assigned. The caller starts on it at once, and in the end waits only for the threads that joined
in. Numba's own `prange` waits for every thread at every launch, so that two runs which share their cores take turns
in whole scheduler slices, and each is a hundred times slower.
"""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from ...checks import whole_number
from .. import cgroups
from ..operands import Array
from . import simd
from .jit import compile_cached, helper
from .simd import I64, at
from .target import PAUSE

# Places on the board that the threads share. BUSY, which they all write, has a cache line to itself.
OFFERS, JOB, WORKER, N_THREADS, GIVE_WAY, CLOSED, BUSY, PLACE = 0, 1, 2, 3, 4, 5, 24, 40

CALLER_SPINS, HELPER_SPINS = 20000, 200
"""Looks at the board before a waiting thread starts to give way to other programs between looks."""
PATIENCE = 10000
"""Looks without an offer before a thread goes to sleep: some milliseconds."""


def usable_threads(asked: int | None) -> int:
    """Numba counts the cores in the process's affinity mask; a container's quota may allow fewer."""
    cores = numba.config.NUMBA_NUM_THREADS
    if asked is not None:
        return min(whole_number("threads", asked), cores)
    return max(1, int(min([cores, *cgroups.cpu_limits()])))


@intrinsic
def _peek(_: Any, place: Any) -> Any:
    return types.int64(place), lambda _c, builder, _s, args: builder.load_atomic(args[0], "seq_cst", 8, typ=I64)


@intrinsic
def _fetch_add(_: Any, place: Any, amount: Any) -> Any:
    return types.int64(place, types.int64), lambda _c, builder, _s, args: builder.atomic_rmw("add", *args, "seq_cst")


@intrinsic
def _call(_: Any, address: Any, *arguments: Any) -> Any:
    def codegen(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        values = [builder.extract_value(args[1], i) for i in range(len(arguments))]
        builder.call(
            builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64] * len(values)).as_pointer()), values
        )

    return types.void(types.int64, types.StarArgTuple.from_types(arguments)), codegen


@intrinsic
def _pause(_: Any) -> Any:
    def codegen(_context: Any, builder: Any, _signature: Any, _args: Any) -> None:
        if PAUSE:
            simd.call(builder, PAUSE, ir.VoidType())

    return types.void(), codegen


@helper
def _wait(board: Array, spinning: bool) -> None:
    if spinning:
        _pause()
    else:
        _call(board[GIVE_WAY])


@helper
def offer(board: Array, n_threads: int, worker: int, job: int) -> None:
    """Run worker(0, job), and worker(thread, job) on each thread below n_threads that notices in time."""
    if n_threads == 1:
        _call(worker, np.int64(0), job)
        return
    board[WORKER], board[N_THREADS] = worker, n_threads
    _fetch_add(at(board, JOB), job)
    _fetch_add(at(board, OFFERS), 1)
    _call(worker, np.int64(0), job)
    # A thread counts itself busy before it looks for the job. So either it is seen here, or it finds no job.
    _fetch_add(at(board, JOB), -job)
    looks = 0
    while _peek(at(board, BUSY)):
        looks += 1
        _wait(board, looks < CALLER_SPINS)


def _serve(board: Array, thread: int) -> None:
    seen, looks = -1, 0
    while looks < PATIENCE and not _peek(at(board, CLOSED)):
        looks += 1
        offers = _peek(at(board, OFFERS))
        if offers == seen:
            _wait(board, looks < HELPER_SPINS)
            continue
        _fetch_add(at(board, BUSY), 1)
        seen, job = offers, _peek(at(board, JOB))
        if thread < board[N_THREADS]:
            looks = 0
            if job:
                _call(board[WORKER], thread, job)
        _fetch_add(at(board, BUSY), -1)


_compiled_serve = compile_cached(_serve, "serve")


class Pool:
    def __init__(self) -> None:
        self._board = np.zeros(PLACE + 1, np.int64)
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self._board[GIVE_WAY] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
        self._turn = threading.Lock()
        self._n_threads = 1
        self._asleep: dict[int, threading.Lock] = {}

    def run(self, launcher: Callable[..., None], place: int, n_threads: int, *arguments: Any) -> None:
        """Call launcher(board, n_threads, *arguments), which makes an offer. Python threads take turns.

        It builds its job at the address `place`, unless that is 0.
        """
        with self._turn:
            if self._asleep or n_threads > self._n_threads:
                self._rouse(n_threads)
            self._board[PLACE] = place
            launcher(self._board, n_threads, *arguments)

    def _rouse(self, n_threads: int) -> None:
        for thread in [thread for thread in list(self._asleep) if thread < n_threads]:
            self._asleep.pop(thread).release()
        for thread in range(self._n_threads, n_threads):
            _compiled_serve.compile((numba.typeof(self._board), types.int64))
            threading.Thread(target=self._work, args=(thread,), name=f"rustingbrain-{thread}", daemon=True).start()
            self._n_threads = thread + 1

    def _work(self, thread: int) -> None:
        bed = threading.Lock()
        while bed.acquire():
            _compiled_serve(self._board, thread)
            self._asleep[thread] = bed

    def close(self) -> None:
        self._board[CLOSED] = 1


POOL = Pool()
atexit.register(POOL.close)  # no thread may still be in compiled code when that is unloaded
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: Pool.__init__(POOL))  # a child has none of its parent's threads

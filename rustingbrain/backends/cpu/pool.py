"""Compiles kernels and runs them on Numba's thread pool, the only one that this backend uses.

A kernel is a function of (task, thread, *arguments). Threads take tasks from a shared counter, so a slow core delays
nobody; a task's result must not depend on which thread ran it, and `thread` serves only to pick scratch memory.
Kernels are compiled as plain serial code and share one parallel loop, which takes Numba a third of the time that a
`prange` in each would.
"""

import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from ...checks import whole_number
from ..operands import BFLOAT16
from .simd import I64

# Numba notices an edit only in the file that defines a cached function, so every cached name carries this.
_SOURCES = sorted(Path(__file__).parent.parent.glob("[cp]*/*.py"))
_STAMP = hashlib.sha256(b"".join(p.read_bytes() for p in _SOURCES if p.parent.name != "cuda")).hexdigest()[:10]

# Without Numba's runtime no array is reference-counted, which threads would contend for, and none can be allocated.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_WORKER = ir.FunctionType(ir.VoidType(), [I64, I64])
_BODIES: dict[str, Any] = {}

_lock = threading.Lock()
"""Numba's workqueue layer aborts if two threads enter it at once."""
_started = _forked = False


def _after_fork() -> None:
    """GNU OpenMP kills a forked child that uses its parent's pool, so such a child stays on one thread."""
    global _lock, _forked
    _lock, _forked = threading.Lock(), _started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def usable_threads(asked: int | None) -> int:
    """Numba counts the cores in the process's affinity mask; a container's quota may allow fewer."""
    most = numba.config.NUMBA_NUM_THREADS
    if asked is not None:
        return min(whole_number("threads", asked), most)
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, v1
        try:
            quota, period = (int(word) for name in files for word in Path("/sys/fs/cgroup", name).read_text().split())
        except (OSError, ValueError):  # no such controller, or "max"
            continue
        if quota > 0:
            return min(most, max(1, quota // period))
    return most


def compile_cached(function: Callable[..., Any], name: str, compiler: Callable[..., Any]) -> Any:
    """Compile with Numba's cache, which lies beside the package or else in the user's cache folder."""
    function.__qualname__ = f"{name}_{_STAMP}"
    try:
        return compiler(cache=True)(function)
    except RuntimeError:  # neither can be written
        return compiler(cache=False)(function)


def helper(function: Callable[..., Any]) -> Any:
    """A function that kernels call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


@intrinsic
def _call_worker(_: Any, worker: Any, thread: Any, job: Any) -> Any:
    def codegen(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], _WORKER.as_pointer()), args[1:])

    return types.void(types.int64, types.int64, types.int64), codegen


def _on_threads(worker: int, job: int, n_threads: int) -> None:
    for thread in numba.prange(n_threads):
        _call_worker(worker, thread, job)


_parallel = compile_cached(
    _on_threads, "on_threads", lambda cache: numba.cfunc("void(int64, int64, int64)", cache=cache, parallel=True)
)


@intrinsic(prefer_literal=True)
def _run_tasks(typing: Any, name: Any, parallel: Any, n_threads: Any, n_tasks: Any, arguments: Any) -> Any:
    """Put the counter and arguments on the stack as a job, define a worker that drains it, and run that worker."""
    body = _BODIES[name.literal_value]
    body_signature = typing.resolve_function_type(numba.typeof(body), (types.int64, types.int64, *arguments), {})
    compiled = body.overloads[body_signature.args]

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        _, parallel, n_threads, n_tasks, values = args
        context.add_linking_libs([compiled.library])
        job_value = cgutils.make_anonymous_struct(builder, [I64(0), n_tasks, values])

        worker = ir.Function(builder.module, _WORKER, builder.module.get_unique_name("worker"))
        worker.linkage = "internal"
        inner = ir.IRBuilder(worker.append_basic_block())
        job = inner.inttoptr(worker.args[1], job_value.type.as_pointer())
        counter, limit, shared = (cgutils.gep_inbounds(inner, job, 0, i) for i in range(3))
        limit, shared = inner.load(limit), cgutils.unpack_tuple(inner, inner.load(shared))
        take, work, done = (worker.append_basic_block() for _ in range(3))
        inner.branch(take)
        inner.position_at_end(take)
        task = inner.atomic_rmw("add", counter, I64(1), "monotonic")
        inner.cbranch(inner.icmp_signed("<", task, limit), work, done)
        inner.position_at_end(work)
        context.call_internal_no_propagate(inner, compiled.fndesc, body_signature, [task, worker.args[0], *shared])
        inner.branch(take)
        inner.position_at_end(done)
        inner.ret_void()

        address = builder.ptrtoint(cgutils.alloca_once_value(builder, job_value), I64)
        with builder.if_else(builder.icmp_signed(">", n_threads, I64(1))) as (several, one):
            with several:
                loop = builder.inttoptr(parallel, ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer())
                builder.call(loop, [builder.ptrtoint(worker, I64), address, n_threads])
            with one:
                builder.call(worker, [I64(0), address])

    return types.void(name, types.int64, types.int64, types.int64, arguments), codegen


def _plain(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """With bfloat16 arrays, which Numba does not know, as uint16."""
    return tuple(
        [
            _plain(a) if type(a) is tuple else a.view(np.uint16) if type(a) is np.ndarray and a.dtype == BFLOAT16 else a
            for a in arguments
        ]
    )


def kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Turns body(task, thread, *arguments) into launch(n_threads, n_tasks, *arguments)."""
    name = f"{body.__module__.rpartition('.')[2]}{body.__name__}"
    _BODIES[name] = helper(body)

    def run(parallel: int, n_threads: int, n_tasks: int, *arguments: Any) -> None:
        _run_tasks(name, parallel, n_threads, n_tasks, arguments)

    compiled = compile_cached(run, name, lambda cache: numba.njit(cache=cache, nogil=True, **_OPTIONS))

    def launch(n_threads: int, n_tasks: int, *arguments: Any) -> None:
        global _started
        plain = _plain(arguments)
        with _lock:
            _started = True
            compiled(_parallel.address, 1 if _forked else min(n_threads, n_tasks), n_tasks, *plain)

    return launch

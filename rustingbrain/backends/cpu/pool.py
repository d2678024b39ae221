"""Compiles kernels and runs them on Numba's thread pool, the only one that this backend uses.

A kernel is a function of (task, thread, *arguments). Each thread starts on its own run of the tasks, so rows tend to
stay in one core's cache from kernel to kernel, and then helps the others, so a slow core delays nobody. A task's result
must not depend on which thread ran it: `thread` serves only to pick scratch memory.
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
from . import simd
from .simd import I64

# Numba notices an edit only in the file that defines a cached function, so every cached name carries this.
_SOURCES = [path for name in ("cpu", "portable") for path in sorted(Path(__file__).parents[1].glob(f"{name}/*.py"))]
_STAMP = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:10]

CGROUP = Path("/sys/fs/cgroup")

# Without Numba's runtime no array is reference-counted, which threads would contend for, and none can be allocated.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_WORKER = ir.FunctionType(ir.VoidType(), [I64, I64])
_COUNTER = ir.ArrayType(I64, 16)
"""Tasks taken from one thread's share, padded so that no two counters lie in one cache line."""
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
            quota, period = (int(word) for name in files for word in (CGROUP / name).read_text().split())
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


def _define_worker(module: Any, job_type: Any, run_task: Callable[..., None]) -> Any:
    """worker(thread, job) drains its own share of the tasks, and then each other thread's."""
    worker = ir.Function(module, _WORKER, module.get_unique_name("worker"))
    worker.linkage = "internal"
    builder, thread = ir.IRBuilder(worker.append_basic_block()), worker.args[0]
    job = builder.load(builder.inttoptr(worker.args[1], job_type.as_pointer()))
    counters, n_threads, n_tasks, arguments = cgutils.unpack_tuple(builder, job, 4)
    with cgutils.for_range(builder, n_threads) as visit:
        owner = builder.urem(builder.add(thread, visit.index), n_threads)
        first, stop = (builder.udiv(builder.mul(builder.add(owner, I64(i)), n_tasks), n_threads) for i in (0, 1))
        take, work, done = (worker.append_basic_block() for _ in range(3))
        builder.branch(take)
        builder.position_at_end(take)
        counter = builder.gep(counters, [owner, simd.I32(0)])
        task = builder.add(first, builder.atomic_rmw("add", counter, I64(1), "monotonic"))
        builder.cbranch(builder.icmp_signed("<", task, stop), work, done)
        builder.position_at_end(work)
        run_task(builder, [task, thread, *cgutils.unpack_tuple(builder, arguments)])
        builder.branch(take)
        builder.position_at_end(done)
    builder.ret_void()
    return worker


@intrinsic(prefer_literal=True)
def _run_tasks(typing: Any, name: Any, parallel: Any, n_threads: Any, n_tasks: Any, arguments: Any) -> Any:
    """Put the counters and arguments on the stack as a job, and run the named kernel's worker on it."""
    body = _BODIES[name.literal_value]
    body_signature = typing.resolve_function_type(numba.typeof(body), (types.int64, types.int64, *arguments), {})
    compiled = body.overloads[body_signature.args]

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        _, parallel, n_threads, n_tasks, values = args
        context.add_linking_libs([compiled.library])
        counters = builder.alloca(_COUNTER, n_threads)
        with cgutils.for_range(builder, n_threads) as loop:
            builder.store(I64(0), builder.gep(counters, [loop.index, simd.I32(0)]))
        job = cgutils.make_anonymous_struct(builder, [counters, n_threads, n_tasks, values])
        worker = _define_worker(
            builder.module,
            job.type,
            lambda inner, values: context.call_internal_no_propagate(inner, compiled.fndesc, body_signature, values),
        )
        address = builder.ptrtoint(cgutils.alloca_once_value(builder, job), I64)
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
            compiled(_parallel.address, 1 if _forked else max(1, min(n_threads, n_tasks)), n_tasks, *plain)

    return launch

"""What all Numba kernels share: from a function of one task to a launch that the pool's threads run together.

A kernel is a function of (task, thread, *arguments). Each thread starts on its own run of the tasks, so rows tend to
stay in one core's cache from kernel to kernel, and then helps the others, so a slow core delays nobody. A task's result
must not depend on which thread ran it: `thread` serves only to pick scratch memory.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from ..host import HostBackend
from ..operands import BFLOAT16, FLOAT32, Array, DType
from . import memory
from .jit import compile_cached, helper
from .pool import PLACE, POOL, offer, usable_threads
from .replay import COUNTER_WORDS, JOB_WORDS, WORKER, state
from .simd import I32, I64

NOTHING = np.empty(0, np.float32)
"""In place of an optional float32 array: None would compile a kernel a second time."""
TASK_ELEMENTS = 1 << 14
"""About how much a task of a row-by-row kernel covers: some microseconds of work."""
_WORKER = ir.FunctionType(ir.VoidType(), [I64, I64])
_COUNTER = ir.ArrayType(I64, COUNTER_WORDS)
"""Tasks taken from one thread's share."""
_BODIES: dict[str, Any] = {}
"""Launchers know their kernel by name: Numba cannot cache a function that closes over a compiled one."""


def _define_worker(module: Any, job_type: Any, run_task: Callable[..., None]) -> Any:
    """worker(thread, job) drains its own share of the tasks, and then each other thread's."""
    worker = ir.Function(module, _WORKER, module.get_unique_name("worker"))
    worker.linkage = "internal"
    builder, thread = ir.IRBuilder(worker.append_basic_block()), worker.args[0]
    job = builder.load(builder.inttoptr(worker.args[1], job_type.as_pointer()))
    counters, n_threads, n_tasks, _, arguments = cgutils.unpack_tuple(builder, job, 5)
    with cgutils.for_range(builder, n_threads) as visit:
        owner = builder.urem(builder.add(thread, visit.index), n_threads)
        first, stop = (builder.udiv(builder.mul(builder.add(owner, I64(i)), n_tasks), n_threads) for i in (0, 1))
        counter = builder.gep(counters, [owner, I32(0)])
        take, work, done = (worker.append_basic_block() for _ in range(3))
        # Look before taking: on many cores, writes to the counters of finished shares would queue up.
        next_task = builder.add(first, builder.load_atomic(counter, "monotonic", 8, typ=I64))
        builder.cbranch(builder.icmp_signed("<", next_task, stop), take, done)
        builder.position_at_end(take)
        task = builder.add(first, builder.atomic_rmw("add", counter, I64(1), "monotonic"))
        builder.cbranch(builder.icmp_signed("<", task, stop), work, done)
        builder.position_at_end(work)
        run_task(builder, [task, thread, *cgutils.unpack_tuple(builder, arguments)])
        builder.branch(take)
        builder.position_at_end(done)
    builder.ret_void()
    return worker


@intrinsic(prefer_literal=True)
def _job(typing: Any, name: Any, n_threads: Any, n_tasks: Any, arguments: Any, place: Any) -> Any:
    """The addresses of the named kernel's worker and of its job, which lies at `place` or on the caller's stack."""
    body = _BODIES[name.literal_value]
    body_signature = typing.resolve_function_type(numba.typeof(body), (types.int64, types.int64, *arguments), {})
    compiled = body.overloads[body_signature.args]

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, n_threads, n_tasks, values, place = args
        context.add_linking_libs([compiled.library])
        counters = builder.alloca(_COUNTER, n_threads)
        with cgutils.for_range(builder, n_threads) as loop:
            builder.store(I64(0), builder.gep(counters, [loop.index, I32(0)]))
        job = cgutils.make_anonymous_struct(builder, [counters, n_threads, n_tasks, I64(0), values])
        worker = _define_worker(
            builder.module,
            job.type,
            lambda inner, values: context.call_internal_no_propagate(inner, compiled.fndesc, body_signature, values),
        )
        worker, stack = (builder.ptrtoint(pointer, I64) for pointer in (worker, cgutils.alloca_once(builder, job.type)))
        if context.get_abi_sizeof(job.type) <= 8 * JOB_WORDS:  # or else the recording finds its place empty
            stack = builder.select(builder.icmp_unsigned("==", place, I64(0)), stack, place)
        builder.store(builder.insert_value(job, worker, WORKER), builder.inttoptr(stack, job.type.as_pointer()))
        return context.make_tuple(builder, signature.return_type, [worker, stack])

    return types.UniTuple(types.int64, 2)(name, types.int64, types.int64, arguments, types.int64), codegen


def _plain(arguments: tuple[Any, ...]) -> list[Any]:
    """With bfloat16 arrays, which Numba does not know, as uint16. Tuples that start with an array may hold some."""
    plain = list(arguments)
    for i, argument in enumerate(arguments):
        if type(argument) is np.ndarray:
            if argument.dtype.type is BFLOAT16.type:
                plain[i] = argument.view(np.uint16)
        elif type(argument) is tuple and type(argument[0]) is np.ndarray:
            plain[i] = tuple(_plain(argument))
    return plain


def kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Turns body(task, thread, *arguments) into launch(n_threads, n_tasks, *arguments)."""
    name = f"{body.__module__.rpartition('.')[2]}{body.__name__}"
    _BODIES[name] = helper(body)

    def launcher(board: Array, n_threads: int, n_tasks: int, *arguments: Any) -> None:
        offer(board, n_threads, *_job(name, n_threads, n_tasks, arguments, board[PLACE]))

    compiled = compile_cached(launcher, name)

    def launch(n_threads: int, n_tasks: int, *arguments: Any) -> None:
        place = state.recording.place_for(arguments) if state.recording else 0
        POOL.run(compiled, place, max(1, min(n_threads, n_tasks)), n_tasks, *_plain(arguments))

    return launch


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


class PoolBackend(HostBackend):
    """The threads and the memory that kernels run on."""

    _spares: memory.Spares | None = None

    def __init__(self, threads: int | None = None) -> None:
        self.threads = usable_threads(threads)

    def expect_single_calls(self) -> None:
        self._spares = memory.Spares()

    def launch_rows(self, kernel: Callable[..., None], x: Array, *arguments: Any) -> None:
        """Launch kernel(task, thread, rows in a task, x, *arguments)."""
        kernel(self.threads, *row_tasks(x), x, *arguments)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        if not state.recording:
            return memory.empty(shape, dtype, self._spares)
        # In a recorded step, even the smallest temporaries are reused from layer to layer.
        size = max(math.prod(shape) * np.dtype(dtype).itemsize, memory.SMALL)
        return np.ndarray(shape, dtype, memory.empty((size,), np.uint8))

    def zeros(self, shape: tuple[int, ...], dtype: Any = FLOAT32) -> Array:
        return memory.zeros(shape, dtype)

    def asarray(self, host: Any, dtype: Any = None) -> Array:
        """Large arrays start on a cache line, so that no load from unpacked weights straddles two."""
        if not isinstance(host, np.ndarray) or host.nbytes < memory.SMALL:
            return super().asarray(host, dtype)
        array = memory.zeros(host.shape, dtype or host.dtype)
        array[...] = host
        return array

    def scratch(self, *shape: int, dtype: DType = FLOAT32) -> Array:
        """An array of at least that shape for each thread."""
        return memory.scratch(self.threads, shape, dtype)

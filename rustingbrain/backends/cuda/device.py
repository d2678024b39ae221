"""The only door to the driver: memory, copies, launches, cuBLAS and graph capture, all on one stream."""

import ctypes
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..base import BackendUnavailableError
from ..operands import BFLOAT16, E4M3, E5M2, FLOAT32, FLOAT64, Array, accumulation_dtype
from .graph import Allocation, Graph

# Values of cudaDataType, cublasComputeType_t, cublasGemmAlgo_t, cublasMath_t and CUfunction_attribute.
DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, BFLOAT16: 14, E4M3: 28, E5M2: 29}
COMPUTE_TYPES = {FLOAT32: 68, FLOAT64: 70}  # 68 is true float32: TF32 would be 77
DEFAULT_ALGORITHM = -1
NO_REDUCED_PRECISION_REDUCTION = 16
MAX_DYNAMIC_SHARED_BYTES = 8

WORKSPACE_BYTES = 32 << 20
"""What cuBLAS asks for on Hopper. Without a workspace of ours, a captured product may allocate on every replay."""


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    """90 for sm_90."""
    multiprocessors: int
    shared_bytes: int
    """The most that one block may use."""
    memory_bytes: int


class Matrices(NamedTuple):
    """A column-major operand, as cuBLAS is told of it. Strides count elements."""

    array: Array
    transposed: bool
    leading: int
    batch_stride: int


class NotWarmError(Exception):
    """A step in capture needs a kernel that has yet to be loaded or tuned, so it must run eagerly once more."""


class KernelError(RuntimeError):
    """A kernel does not compile or load, or none of its configs works on this card."""


class WrongResultError(KernelError):
    """A kernel runs, and disagrees with the portable one."""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def driver_version() -> int:
    """13020 for a driver of CUDA 13.2, and 0 for none. Asking it directly spares most machines CuPy's import."""
    version = ctypes.c_int(0)
    with suppress(OSError):
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuDriverGetVersion(
            ctypes.byref(version)
        )
    return version.value


def import_cupy() -> Any:
    import cupy

    return cupy


def import_cublas() -> Any:
    """CuPy's own wrapper refuses to run during capture."""
    from nvmath.bindings import cublas

    return cublas


def import_cublaslt() -> Any:
    from nvmath.bindings import cublasLt

    return cublasLt


def import_cudnn() -> Any:
    """Its frontend, or None unless both that and the library are installed."""
    with suppress(ImportError, OSError, RuntimeError):
        import cudnn

        if cudnn.backend_version():
            return cudnn
    return None


def visible_cards() -> list[str]:
    """What tells each card from the machine's others, whatever CUDA_VISIBLE_DEVICES says. It opens none of them."""
    with suppress(Exception):  # opening a backend will say what is wrong
        if driver_version():
            cupy = import_cupy()
            return [cupy.cuda.runtime.deviceGetPCIBusId(i) for i in range(cupy.cuda.runtime.getDeviceCount())]
    return []


def _install_advice(opening: str, extra: str) -> str:
    from ...extras import install_line

    return f'{opening} run {install_line(extra)} or use backend="cpu".'


class Device:
    """One card, with a stream and a cuBLAS handle of our own."""

    def __init__(self, index: int) -> None:
        self.driver = driver_version()
        if self.driver < 12000:
            reason = "the NVIDIA driver is older than CUDA 12" if self.driver else "no NVIDIA driver was found"
            raise BackendUnavailableError(reason, self._install_advice("Install a current driver and"))
        try:
            self.xp = import_cupy()
            count = self._count_cards()
            if index < count:
                self._open(index)
        except Exception as error:  # a missing library raises whichever type its loader likes
            reason = f"CUDA did not start ({first_line(error)})"
            raise BackendUnavailableError(reason, self._install_advice("To fix it,")) from error
        if index >= count:
            reason = f"there is no card {index}, as the driver shows {count}"
            raise BackendUnavailableError(reason, 'Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use backend="cpu".')

    def _install_advice(self, opening: str) -> Callable[[], str]:
        """Worded only if it is shown: "auto" comes this way without a card, and pip's records are slow to read."""
        return partial(_install_advice, opening, "cuda12" if 0 < self.driver < 13000 else "cuda13")

    def _count_cards(self) -> int:
        cupy = self.xp
        try:
            return cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if "cudaErrorNoDevice" in str(error):
                return 0
            raise

    def _open(self, index: int) -> None:
        cupy, cublas = self.xp, import_cublas()
        facts = cupy.cuda.runtime.getDeviceProperties(index)
        sizes = facts["multiProcessorCount"], facts["sharedMemPerBlockOptin"], facts["totalGlobalMem"]
        self.card = Card(facts["name"].decode(), 10 * facts["major"] + facts["minor"], *sizes)
        self.index = index
        self.peak_bytes = 0
        self.n_launches = 0
        """Of our kernels and of cuBLAS. It tells whether a call that failed can have changed its operands."""
        self._cublas = cublas
        self._lock = threading.RLock()
        self._active_thread: int | None = None
        self._pool = self._main_pool = cupy.get_default_memory_pool()
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._capturing: Graph | None = None
        self._allocations: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self._functions: list[Any] = []
        self._second_stream: Any = None
        with self._selected():
            # A blocking stream keeps in order with the default one, where a user's own CuPy code runs.
            self.stream = cupy.cuda.Stream(non_blocking=False)
            self._staging = [(np.empty(0, np.uint8), cupy.cuda.Event(disable_timing=True)) for _ in range(2)]
        with self.active():
            self._main_pool.free_all_blocks()  # what earlier models left would count towards our peak
            cupy.arange(2, dtype=np.int32).get()  # fails here, not mid-run, if CuPy cannot compile its kernels
            self._handle, self.workspace = cublas.create(), cupy.empty((WORKSPACE_BYTES,), np.uint8)
            weakref.finalize(self, cublas.destroy, self._handle).atexit = False
            cublas.set_stream(self._handle, self.stream.ptr)  # first, because it discards the workspace
            cublas.set_workspace(self._handle, self.workspace.data.ptr, WORKSPACE_BYTES)
            cublas.set_math_mode(self._handle, NO_REDUCED_PRECISION_REDUCTION)
            blas = cublas.get_version(self._handle)
        self.versions = {
            "CUDA driver": f"{self.driver // 1000}.{self.driver % 1000 // 10}",
            "CuPy": cupy.__version__,
            "cuBLAS": f"{blas // 10000}.{blas // 100 % 100}.{blas % 100}",
        }

    def open_cublaslt(self) -> tuple[Any, int]:
        """cuBLASLt's bindings and a handle."""
        lt = import_cublaslt()
        with self.active():
            handle = lt.create()
        weakref.finalize(self, lt.destroy, handle).atexit = False
        return lt, handle

    def open_cudnn(self) -> tuple[Any, int] | None:
        """cuDNN's frontend and a handle on our stream, where it is installed and starts."""
        if cudnn := import_cudnn():
            with self.active(), suppress(RuntimeError):
                handle = cudnn.create_handle()
                weakref.finalize(self, cudnn.destroy_handle, handle).atexit = False
                cudnn.set_stream(handle=handle, stream=self.stream.ptr)
                return cudnn, handle
        return None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Threads take turns, or one's work would land in the other's capture."""
        cupy = self.xp
        with self._lock, self._selected(), self.stream, cupy.cuda.using_allocator(self._allocate):
            outer, self._active_thread = self._active_thread, threading.get_ident()
            try:
                yield
            finally:
                self._active_thread = outer

    @property
    def is_active(self) -> bool:
        return self._active_thread == threading.get_ident()

    @property
    def capturing(self) -> bool:
        return self._capturing is not None and self.is_active

    @contextmanager
    def _selected(self) -> Iterator[None]:
        """Selecting a card makes a context on it. So the default, card 0, is restored only if it was in use."""
        cupy = self.xp
        previous = cupy.cuda.runtime.getDevice() if cupy.cuda.driver.ctxGetCurrent() else self.index
        cupy.cuda.runtime.setDevice(self.index)
        try:
            yield
        finally:
            if previous != self.index:
                cupy.cuda.runtime.setDevice(previous)

    # Memory

    def held_bytes(self) -> int:
        with self.active():  # the pool answers for the selected card
            return self._held_bytes()

    def _held_bytes(self) -> int:
        return self._main_pool.total_bytes() + sum(graph.n_bytes for graph in self._graphs)

    def free_bytes(self) -> int:
        cupy = self.xp
        with self.active():
            return cupy.cuda.runtime.memGetInfo()[0]

    def release_idle(self) -> None:
        with self.active():
            self._main_pool.free_all_blocks()

    def _allocate(self, size: int) -> Any:
        cupy = self.xp
        try:
            pointer = self._pool.malloc(size)
        except MemoryError:
            free, total = cupy.cuda.runtime.memGetInfo()
            raise MemoryError(
                f"The GPU is out of memory: {size / 2**20:,.1f} MiB more were needed, with {free / 2**20:,.1f} of "
                f"{total / 2**20:,.0f} MiB free and {self._held_bytes() / 2**20:,.0f} MiB held by this process. "
                "Lower micro_batch_size (--micro-batch-size), which keeps the result, or seq_len or the model's size."
            ) from None
        self.peak_bytes = max(self.peak_bytes, self._held_bytes())
        if self._capturing:
            return pointer
        allocation = Allocation(pointer)
        self._allocations.add(allocation)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pointer.ptr, size, allocation, self.index), 0)

    def copy_in(self, host: np.ndarray) -> Array:
        """cupy.asarray would stage it in a pinned block of the next power of two, and keep that block for good."""
        cupy = self.xp
        array = cupy.empty(host.shape, host.dtype)
        array.set(host, self.stream)  # the driver has taken its copy of pageable memory when this returns
        return array

    def upload(self, target: Array, pieces: Sequence[tuple[int, np.ndarray]]) -> None:
        """Queue one copy into the bytes `target`, of host arrays at their offsets, and return at once.

        Two pinned buffers take turns, so the host fills one while the other still waits behind a running step.
        """
        cupy = self.xp
        self._staging.reverse()
        pinned, copied = self._staging[0]
        copied.synchronize()
        if pinned.size < target.size:
            pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(target.size), np.uint8, target.size)
            self._staging[0] = pinned, copied
        for offset, host in pieces:
            pinned[offset : offset + host.nbytes] = host.ravel().view(np.uint8)
        target.set(pinned[: target.size], self.stream)
        copied.record(self.stream)

    # Work

    def load(self, cubin: bytes, name: str, threads: int, shared_bytes: int) -> Callable[[tuple, list], None]:
        """A kernel, as a function of its grid and its arguments: arrays, NumPy scalars, or None for a null pointer."""
        cupy, stream = self.xp, self.stream
        module = cupy.cuda.function.Module()
        module.load(cubin)
        function = module.get_function(name)
        self._functions.append(function)  # graphs retain the device, and so its modules
        if shared_bytes > 48 << 10:
            cupy.cuda.driver.funcSetAttribute(function.ptr, MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        return lambda grid, arguments: function(grid, (threads,), arguments, shared_bytes, stream)

    def gemm(
        self, batch: int, m: int, n: int, k: int, a: Matrices, b: Matrices, c: Matrices, beta: float, alpha: float = 1.0
    ) -> None:
        """Column-major c [m, n] = alpha * a [m, k] @ b [k, n] + beta * c, summed in the accumulation type."""
        cublas, wide = self._cublas, accumulation_dtype(a.array.dtype)
        factors = np.array([alpha, beta], wide)  # passed by address, and read at once

        def told(x: Matrices) -> tuple[int, ...]:
            plain = x.array.data.ptr, DATA_TYPES[x.array.dtype], x.leading
            return plain if batch == 1 else (*plain, x.batch_stride)

        head = self._handle, int(a.transposed), int(b.transposed), m, n, k
        operands = factors.ctypes.data, *told(a), *told(b), factors[1:].ctypes.data, *told(c)
        if batch == 1:
            cublas.gemm_ex(*head, *operands, COMPUTE_TYPES[wide], DEFAULT_ALGORITHM)
        else:
            cublas.gemm_strided_batched_ex(*head, *operands, batch, COMPUTE_TYPES[wide], DEFAULT_ALGORITHM)
        self.n_launches += 1

    def capture(self, work: Callable[[], object]) -> Graph:
        """Capture `work` as a CUDA graph, without running it. It must have run once, so that its kernels are loaded.

        Nobody can tell which arrays CuPy's own kernels touch, so the graph retains every array of this device that
        exists now. Those made during capture lie in a pool of the graph's own, where they reuse each other's memory.
        """
        cupy = self.xp
        graph = Graph(self.stream, [self, *self._allocations])
        owner = weakref.proxy(graph)  # the pool may outlive the graph, and must not keep its memory
        index = self.index

        def new_block(size: int) -> Any:
            # The graph owns it. A pool would free it when memory runs short, and would never free it when dropped.
            block = cupy.cuda.Memory(size)
            owner.retained.append(block)
            owner.n_bytes += size
            return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.ptr, size, None, index), 0)

        collecting = gc.isenabled()
        self._main_pool.free_all_blocks()
        self._graphs.add(graph)
        self.stream.begin_capture()
        try:
            self._capturing = graph
            self._pool = cupy.cuda.MemoryPool(new_block)
            gc.disable()  # a collection could unload a module or destroy a handle in mid-capture
            work()
        except BaseException:
            with suppress(RuntimeError):  # the stream is usable again once this is called, even if it raises
                self.stream.end_capture()
            raise
        finally:
            self._capturing = None
            self._pool = self._main_pool
            if collecting:
                gc.enable()
        graph.end_capture()
        return graph

    def beside(self, work: Callable[[Any], None]) -> Callable[[], None]:
        """Queue work(stream) on a second stream, behind all that ours has so far. The result makes ours wait for it.

        The two events are edges of the graph in capture, if any.
        """
        cupy = self.xp
        if self._second_stream is None:
            self._second_stream = cupy.cuda.Stream(non_blocking=True)
        ready, done = cupy.cuda.Event(disable_timing=True), cupy.cuda.Event(disable_timing=True)
        ready.record(self.stream)
        self._second_stream.wait_event(ready)
        work(self._second_stream)
        done.record(self._second_stream)
        return partial(self.stream.wait_event, done)

    def retain(self, *objects: object) -> None:
        """Keep a library's objects, such as a plan, alive as long as the graph in capture, if any. Arrays need none."""
        if self._capturing:
            self._capturing.retained += objects

    def refuse_in_capture(self) -> None:
        """Called before work that a graph cannot hold: loading, tuning or checking a kernel."""
        if self._capturing:
            raise NotWarmError("it needs another kernel each time")

    def seconds(self, work: Callable[[], object]) -> float:
        """How long the card takes over `work`."""
        cupy = self.xp
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        start.record(self.stream)
        work()
        stop.record(self.stream)
        stop.synchronize()
        return cupy.cuda.get_elapsed_time(start, stop) / 1000

    def synchronize(self) -> None:
        self.stream.synchronize()

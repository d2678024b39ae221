"""The parts of CuPy that the backend uses, over the simulated card, and the patches that put them in its way."""

import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import cupy as real_cupy
import numpy as np

from rustingbrain.backends.cuda import compiler, device

from . import arrays, programs
from .blas import Cublas, CublasLt
from .gpu import INDEX, Fault, Memory, MemoryPool


@contextmanager
def _setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class Stream:
    ptr = 0x5000

    def __init__(self, gpu, non_blocking=False):
        gpu.require_selected(stream=False)
        self._gpu, self._outer = gpu, []
        self.ptr += non_blocking  # the device's second stream

    def __enter__(self):
        self._gpu.require_selected(stream=False)
        self._outer.append(self._gpu.current_stream)
        self._gpu.current_stream = self

    def __exit__(self, *error):
        self._gpu.current_stream = self._outer.pop()

    def synchronize(self):
        self._gpu.wait()

    def wait_event(self, event):
        if self.ptr == Stream.ptr:
            self._gpu.second.join(event.count)
        else:
            self._gpu.second.after = event.count

    def begin_capture(self):
        self._gpu.begin_capture()

    def end_capture(self):
        return self._gpu.end_capture()


class Event:
    def __init__(self, gpu, disable_timing=False):
        gpu.require_selected(stream=False)
        self._gpu, self._uploads, self.clock = gpu, [], None

    def record(self, stream=None):
        self._uploads, self.clock = list(self._gpu.uploads), self._gpu.clock
        self.count = (self._gpu if stream.ptr == Stream.ptr else self._gpu.second).n_submitted

    def synchronize(self):
        self._gpu.wait(self._uploads)


class Module:
    """Its "cubin" is the variant itself."""

    def __init__(self, gpu):
        self._gpu = gpu

    def load(self, cubin):
        self._gpu.require_selected()
        if self._gpu.record is not None:
            raise Fault("a module was loaded during capture")
        self._variant = cubin
        self._gpu.variants.append(cubin)

    def get_function(self, name):
        return Function(self._gpu, self._variant)


class Function:
    SHARED_BYTES = 50 << 10
    """What every simulated kernel claims to need: more than a launch gets without asking first."""

    def __init__(self, gpu, variant):
        self._gpu, self._variant, self.ptr, self.allowed = gpu, variant, self, 48 << 10

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        if not (isinstance(grid, tuple) and block == (32 * self._variant.warps,) and isinstance(stream, Stream)):
            raise Fault("a launch with the wrong grid, block or stream")
        if not self.SHARED_BYTES == shared_mem <= self.allowed:
            raise Fault("a launch without its shared memory")
        programs.launch(self._gpu, self._variant, grid, args)


def _set_function_attribute(function, attribute, value):
    assert attribute == real_cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    function.allowed = value


def _unowned_memory(gpu, ptr, size, owner, device_id):
    """It keeps only `owner` alive. With one it stands in for a loan, and without for a pool's block."""
    memory = gpu.memories[ptr]
    return weakref.proxy(memory) if owner is None else SimpleNamespace(memory=memory, size=size, owner=owner)


def _compile(variant, capability):
    metadata = SimpleNamespace(name="kernel", num_warps=variant.warps, shared=Function.SHARED_BYTES)
    return SimpleNamespace(asm={"cubin": variant}, metadata=metadata)


class Cupy:
    __version__ = "simulated"
    ndarray = arrays.DeviceArray

    def __init__(self, gpu):
        self._gpu, card = gpu, gpu.card
        pool = MemoryPool(gpu)
        gpu.allocator, self.get_default_memory_pool = pool.malloc, lambda: pool
        properties = dict(name=card.name.encode(), major=card.capability // 10, minor=card.capability % 10)
        properties |= dict(multiProcessorCount=card.multiprocessors, totalGlobalMem=card.memory_bytes)
        self.cuda = SimpleNamespace(
            Event=partial(Event, gpu),
            Memory=partial(Memory, gpu),
            MemoryPointer=lambda memory, offset: memory,
            MemoryPool=partial(MemoryPool, gpu),
            Stream=partial(Stream, gpu),
            UnownedMemory=partial(_unowned_memory, gpu),
            alloc_pinned_memory=arrays.Pinned,
            driver=SimpleNamespace(
                ctxGetCurrent=lambda: int(gpu.current_device in gpu.contexts), funcSetAttribute=_set_function_attribute
            ),
            function=SimpleNamespace(Module=partial(Module, gpu)),
            get_elapsed_time=lambda start, stop: stop.clock - start.clock,
            runtime=SimpleNamespace(
                CUDARuntimeError=real_cupy.cuda.runtime.CUDARuntimeError,
                deviceGetPCIBusId=lambda index: f"0000:{index:02x}:00.0",
                getDevice=lambda: gpu.current_device,
                setDevice=gpu.set_device,
                getDeviceCount=lambda: INDEX + 1,
                getDeviceProperties=lambda index: properties | dict(sharedMemPerBlockOptin=card.shared_bytes),
                memGetInfo=lambda: (card.memory_bytes - gpu.allocated, card.memory_bytes),
            ),
            using_allocator=partial(_setting, gpu, "allocator"),
        )

    def empty(self, shape, dtype=float):
        self._gpu.require_selected()
        return arrays.empty(self._gpu, shape, dtype)

    def zeros(self, shape, dtype=float):
        array = self.empty(shape, dtype)
        array.fill(0)
        return array

    def may_share_memory(self, a, b):
        return np.may_share_memory(a.raw, b.raw)

    def __getattr__(self, name):
        """Any other function that both CuPy and NumPy have."""
        if name in ("array", "asarray", "random", "linalg") or not hasattr(real_cupy, name):
            raise AttributeError(f"the simulated CuPy has no {name}")
        function = getattr(np, name)
        return function if isinstance(function, np.ufunc) else partial(arrays.compute, self._gpu, name, function)


def install(monkeypatch, gpu, cudnn=None):
    """Until `monkeypatch` is undone, the backends "cuda:1" and "cupy:1" open on `gpu`."""
    cupy, gpu.cublas = Cupy(gpu), Cublas(gpu)
    monkeypatch.setattr(device, "driver_version", lambda: 13020)
    monkeypatch.setattr(device, "import_cupy", lambda: cupy)
    monkeypatch.setattr(device, "import_cublas", lambda: gpu.cublas)
    monkeypatch.setattr(device, "import_cublaslt", lambda: CublasLt(gpu))
    monkeypatch.setattr(device, "import_cudnn", lambda: cudnn)
    monkeypatch.setattr(compiler, "compile_variant", _compile)

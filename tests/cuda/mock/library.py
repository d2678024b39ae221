"""Builds the mock libraries, points the installed CuPy and nvmath at them in memory, and logs what they are asked."""

import atexit
import ctypes
import functools
import importlib
import importlib.machinery
import importlib.util
import mmap
import re
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import rustingbrain

PACKAGE = str(Path(rustingbrain.__file__).parent)
DRIVER = "libcuda.so.1"
ALIASES = ("libcublas.so.13", "libcublasLt.so.13", "libnccl.so.2")
"""Empty libraries that depend on the mock. Once they are loaded, nobody looks for the real ones."""
STATIC_RUNTIME_USERS = ("cupy_backends.cuda.api.runtime", "cupy.cuda.cub", "cupy.cuda.thrust")
NOT_SUPPORTED = 801


class Event(NamedTuple):
    kind: str
    """Work is a kernel, copy, gemm, collective or graph, with "captured " before it if it went into a graph.

    The others are capture, wait, destroy, and three kinds of trouble: a breach of a rule, a risk that only the
    relaxed mode of capture allows, and a gap, which is a call that the mock lacks.
    """
    name: str
    where: str
    """The innermost lines of rustingbrain that led to it."""


events: list[Event] = []
triton_kernels: set[str] = set()
_mock = None


def build(folder):
    from cuda.pathfinder import find_nvidia_header_directory

    # The runtime's wheel lacks the folder crt/, which Triton's has.
    triton_headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    headers = ["-isystem", find_nvidia_header_directory("cudart"), "-isystem", triton_headers]
    sources = sorted(Path(__file__).parent.glob("src/*.cpp"))

    def link(name, *inputs):
        subprocess.run(["g++", "-shared", f"-Wl,-soname,{name}", "-o", folder / name, *inputs], check=True)

    link(DRIVER, "-std=c++17", "-Wall", "-fPIC", "-Wl,-Bsymbolic", *headers, *sources)
    for name in ALIASES:
        link(name, "-Wl,--no-as-needed", folder / DRIVER)


def load(folder):
    """For the rest of the process, which must not have imported CuPy yet."""
    global _mock
    assert "cupy" not in sys.modules, "tests/cuda/mock needs a process of its own: run make test-cupy"
    _mock = ctypes.CDLL(str(folder / DRIVER), ctypes.RTLD_GLOBAL)
    for name in ALIASES:
        ctypes.CDLL(str(folder / name))
    _mock.mock_listen(_listener)
    atexit.register(_mock.mock_listen, None)
    _redirect_static_runtimes_on_import()
    _redirect_bindings("cuda.bindings.cyruntime")
    _redirect_bindings("cuda.bindings.cydriver")
    _report_arrays()


def trouble():
    return {event for event in events if event.kind in ("breach", "risk", "gap")}


def forget_work():
    events[:] = trouble()


def cupy_kernels():
    """The launches of CuPy's own kernels, in a graph or not."""
    return {event for event in events if event.kind.endswith("kernel") and event.name not in triton_kernels}


def count(kind):
    return sum(event.kind == kind for event in events)


def cards_with_a_context():
    return [card for card in (0, 1) if _mock.mock_has_context(card)]


def parameter_bytes():
    """The size of each parameter of the kernel that was loaded last, by its cubin."""
    sizes = []
    while size := _mock.mock_parameter_bytes(len(sizes)):
        sizes.append(size)
    return sizes


def note(kind, name):
    places = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename.startswith(PACKAGE):
            places.append(f"{frame.f_code.co_filename[len(PACKAGE) + 1 :]}:{line}")
        if len(places) == 2:
            break
    events.append(Event(kind, name, " from ".join(places)))


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _listener(kind, name):
    note(kind.decode(), name.decode())


@functools.cache
def _function(name):
    """The mock's, or else one that reports a gap."""

    @ctypes.CFUNCTYPE(ctypes.c_int)
    def gap():
        note("gap", name)
        return NOT_SUPPORTED

    return getattr(_mock, name, None) or getattr(_mock, f"{name}_v2", None) or gap


def _address(name):
    return ctypes.cast(_function(name), ctypes.c_void_p).value


def _redirect_static_runtimes_on_import():
    loader = importlib.machinery.ExtensionFileLoader
    create_module = loader.create_module

    def redirected(self, spec):
        if spec.name in STATIC_RUNTIME_USERS:
            _redirect_static_runtime(spec.origin)
        return create_module(self, spec)

    loader.create_module = redirected


def _redirect_static_runtime(path):
    """CuPy's extensions keep their symbols, so each entry of the runtime inside them can start with a jump to ours."""
    symbols = subprocess.run(["nm", path], capture_output=True, text=True, check=True).stdout
    init_offset, init = re.search(r"^(\w+) T (PyInit_\w+)$", symbols, re.M).groups()
    base = ctypes.cast(ctypes.CDLL(path)[init], ctypes.c_void_p).value - int(init_offset, 16)
    entries = re.findall(r"^(\w+) t (cuda[A-Z]\w+|__cuda(?:Push|Pop|GetKernel|LaunchKernel)\w*)$", symbols, re.M)
    any_access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    for offset, name in entries:
        entry = base + int(offset, 16)
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(entry & -mmap.PAGESIZE), 2 * mmap.PAGESIZE, any_access)
        jump = b"\x49\xbb" + _address(name).to_bytes(8, "little") + b"\x41\xff\xe3"  # mov r11, address; jmp r11
        ctypes.memmove(entry, jump, len(jump))


def _redirect_bindings(module):
    """From 14.3 on, CuPy takes the runtime and the driver from the capsules of cuda.bindings."""
    for name, capsule in importlib.import_module(module).__pyx_capi__.items():
        if name.startswith("cu"):
            ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(capsule), ctypes.c_void_p(_address(name)))


def _report_arrays():
    """Tells the mock which parts of the pools' blocks are live arrays."""
    import cupy

    # Bound here, because arrays are still freed after Python has cleared this module.
    made, freed = _mock.mock_array_made, _mock.mock_array_freed
    made.argtypes = ctypes.c_void_p, ctypes.c_size_t
    freed.argtypes = (ctypes.c_void_p,)

    class Hook(cupy.cuda.MemoryHook):
        def malloc_postprocess(self, mem_ptr, mem_size, **_):
            if mem_ptr:
                made(mem_ptr, mem_size)

        def free_postprocess(self, mem_ptr, **_):
            freed(mem_ptr)

    Hook().__enter__()

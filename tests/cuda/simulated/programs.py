"""Runs a Triton kernel's own source in Triton's interpreter, from the arguments as they were marshalled.

A pointer may touch only the array that it was derived from. Programs run in a shuffled order. A masked load without
`other` gives poison. Arithmetic on bfloat16, TF32 products and false alignment hints are faults.
"""

import functools
import math
import types
from collections import Counter
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from rustingbrain.backends.cuda.compiler import ALIGNED, POINTERS
from rustingbrain.backends.operands import BFLOAT16, E4M3, E5M2

from .arrays import DeviceArray
from .gpu import POISON, Fault

SCALARS = {"i32": (np.int32, tl.int32), "i64": (np.int64, tl.int64), "fp32": (np.float32, tl.float32)}
LARGEST_GRID = (2**31 - 1, 65535, 65535)


class Pointer(tl.pointer_type):
    """The interpreter hands a pointer's type on to all that derive from it, so the type can carry the bounds."""

    def __init__(self, name, raw):
        super().__init__(getattr(tl, raw.dtype.name))
        self.argument, self.raw, self.start = name, raw, raw.ctypes.data
        self.moved = Counter()

    def touch(self, addresses, mask, *ways):
        touched = addresses[np.broadcast_to(mask, addresses.shape)]
        if touched.size and not self.start <= int(touched.min()) <= int(touched.max()) < self.start + self.raw.nbytes:
            raise Fault(f"an unmasked access outside the array `{self.argument}`")
        for way in ways:
            self.moved[self.argument, way, self.raw.nbytes] += touched.size * self.raw.itemsize


def _widened(x):
    return TensorHandle(x.data.view(BFLOAT16).astype(np.float32), tl.float32) if x.dtype.scalar.is_bf16() else x


class StrictBuilder(interpreter.InterpreterBuilder):
    def create_masked_load(self, ptrs, mask, other, *rest):
        pointer = ptrs.dtype.scalar
        pointer.touch(ptrs.data, mask.data, "read")
        if other is None:
            poison = np.full(ptrs.data.size * pointer.raw.itemsize, POISON, np.uint8)
            kind = pointer.element_ty
            other = TensorHandle(poison.view(interpreter._get_np_dtype(kind)).reshape(ptrs.data.shape), kind)
        return super().create_masked_load(ptrs, mask, other, *rest)

    def create_masked_store(self, ptrs, value, mask, *rest):
        ptrs.dtype.scalar.touch(ptrs.data, mask.data, "written")
        return super().create_masked_store(ptrs, value, mask, *rest)

    def create_atomic_rmw(self, op, ptr, val, mask, *rest):
        ptr.dtype.scalar.touch(ptr.data, mask.data, "read", "written")
        return super().create_atomic_rmw(op, ptr, val, mask, *rest)

    def cast_impl(self, src, dst_type):
        """The interpreter keeps bfloat16 as uint16, and its own cast truncates where a card rounds."""
        if dst_type.scalar.is_bf16():
            return TensorHandle(src.data.astype(BFLOAT16).view(np.uint16), tl.bfloat16)
        return super().cast_impl(_widened(src), dst_type)

    def create_fp_to_fp(self, src, dst_type, rounding_mode):
        """A card rounds to the nearest even FP8 code and saturates, where the interpreter does neither."""
        if not dst_type.scalar.is_fp8():
            return super().create_fp_to_fp(src, dst_type, rounding_mode)
        dtype = E4M3 if dst_type.scalar.is_fp8e4nv() else E5M2
        largest = float(ml_dtypes.finfo(dtype).max)
        return TensorHandle(src.data.clip(-largest, largest).astype(dtype).view(np.uint8), dst_type.scalar)

    def binary_op(self, lhs, rhs, op):
        if lhs.dtype.scalar.is_bf16():
            raise Fault("arithmetic on bfloat16: widen it first")
        return super().binary_op(lhs, rhs, op)

    def create_dot(self, a, b, d, input_precision, *rest):
        if a.dtype.scalar.is_fp32() and input_precision.name != "IEEE":
            raise Fault("a float32 product that a card would round to TF32")
        return super().create_dot(_widened(a), _widened(b), d, input_precision, *rest)


BUILDER = interpreter.interpreter_builder
BUILDER.__class__ = StrictBuilder
BUILDER.options = interpreter.InterpreterOptions(sanitize_overflow=False)  # it checks nothing outside debug mode
interpreter._get_np_dtype = functools.partial(
    lambda plain, known, kind: known.get(name := kind.scalar.name) or known.setdefault(name, plain(kind)),
    interpreter._get_np_dtype,
    {},
)


@functools.cache
def _interpreted(function):
    """On a copy of its globals, which the rewriter adds to."""
    copy = types.FunctionType(function.__code__, dict(function.__globals__), function.__name__, function.__defaults__)
    return interpreter.FunctionRewriter(copy).rewrite_ast()


@functools.cache
def _patches():
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    patches = {(owner, name): getattr(owner, name) for owner, name, _ in scope._changes}
    scope.restore()
    return patches | {(triton.JITFunction, "__call__"): lambda self, *a, **k: _interpreted(self.fn)(*a, **k)}


@contextmanager
def _interpreting():
    """Only for the length of a launch, so that the same process can also compile."""
    scope = interpreter._LangPatchScope()
    for (owner, name), value in _patches().items():
        scope.set_attr(owner, name, value)
    try:
        yield
    finally:
        scope.restore()


def _bind(variant, values):
    """The kernel's arguments by name, read from `values` as its entry would read them."""
    if len(values) != sum(kind != "constexpr" for kind in variant.types) + 2 or values[-2:] != [None, None]:
        raise Fault("the entry takes each run-time argument, and then two scratch pointers")
    bound, values = dict(variant.constants), iter(values)
    for name, kind in zip(variant.kernel.arg_names, variant.types, strict=False):
        if kind == "constexpr":
            bound[name] = None
            continue
        value = next(values)
        if kind in SCALARS and type(value) is SCALARS[kind][0]:
            data, tl_type = np.array([value]), SCALARS[kind][1]
        elif isinstance(value, DeviceArray) and POINTERS[value.dtype] == kind.removesuffix(ALIGNED):
            if kind.endswith(ALIGNED) and value.data.ptr % 16:
                raise Fault(f"`{name}` is compiled as aligned, and is not")
            data, tl_type = np.array([value.data.ptr], np.uint64), Pointer(name, value.raw)
        else:
            raise Fault(f"`{name}` is compiled as {kind}, and was passed {type(value)}")
        bound[name] = tl.tensor(TensorHandle(data, tl_type), tl_type)
    return bound


def _shuffled(count):
    """Never in order, yet the same each time, so that atomic sums repeat to the bit."""
    order = np.random.default_rng(count).permutation(count)
    return order[::-1] if (np.diff(order) > 0).all() else order


def launch(gpu, variant, grid, values):
    grid, arguments = (*grid, 1, 1)[:3], _bind(variant, values)
    if not all(type(size) is int and 0 < size <= most for size, most in zip(grid, LARGEST_GRID, strict=True)):
        raise Fault(f"no card launches the grid {grid}")
    pointers = [x.dtype for x in arguments.values() if isinstance(x, tl.tensor) and x.dtype.is_ptr()]
    total = math.prod(grid)

    def work():
        order = _shuffled(total) if not gpu.sparse else sorted({0, total // 2, total - 1})
        most = Counter()
        with _interpreting():
            BUILDER.set_grid_dim(*grid)
            for number in order:
                BUILDER.set_grid_idx(*np.unravel_index(number, grid))
                variant.kernel(**arguments)
                for pointer in pointers:
                    most |= pointer.moved
                    pointer.moved.clear()
        gpu.clock += total
        # Each program counts as the busiest, up to the whole array: what is read again comes from the cache.
        return sum(min(moved * total, size) for (_, _, size), moved in most.items())

    def work_once():
        """On a sparse card, where the layers of a model would only repeat each other."""
        if (key := (variant, grid, *(pointer.raw.shape for pointer in pointers))) not in gpu.sampled:
            gpu.sampled[key] = work()
        return gpu.sampled[key]

    name = variant.kernel.__name__.lstrip("_")
    gpu.submit(name, work_once if gpu.sparse else work, [x.loan.memory for x in values if isinstance(x, DeviceArray)])

"""Device arrays. They refuse what CuPy's refuse, and every operation on them goes through the card's queue."""

import math
from types import SimpleNamespace

import numpy as np

from rustingbrain.backends.operands import BFLOAT16

from .gpu import INDEX

READS_A_SIZE = {"argwhere", "bincount", "flatnonzero", "nonzero", "unique"}
NOT_FOR_BFLOAT16 = {"sort": NotImplementedError, "argsort": NotImplementedError, "at": TypeError}
USES_CUPYS_CUBLAS = {"matmul", "dot", "einsum", "tensordot"}


def empty(gpu, shape, dtype):
    dtype, shape = np.dtype(dtype), tuple(shape) if np.iterable(shape) else (shape,)
    loan = gpu.allocator(math.prod(shape) * dtype.itemsize)
    return DeviceArray(gpu, loan.memory.bytes[: loan.size].view(dtype).reshape(shape), loan)


def _unwrap(x, found):
    if isinstance(x, DeviceArray):
        found.append(x)
        return x.raw
    if isinstance(x, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(x)(_unwrap(item, found) for item in x) if type(x) in (tuple, list) else x


def _prepare(gpu, name, arguments, options):
    """The same call on the arrays' raw memory, if CuPy would allow it."""
    arrays = []
    arguments, options = _unwrap(arguments, arrays), {key: _unwrap(x, arrays) for key, x in options.items()}
    narrow = [x for x in arrays if x.dtype == BFLOAT16]
    if narrow and name in NOT_FOR_BFLOAT16:
        raise NOT_FOR_BFLOAT16[name](f"{name} does not support bfloat16")
    if name in USES_CUPYS_CUBLAS and any(x.ndim > 2 for x in narrow):
        raise TypeError("data type 'E' not understood")
    if name in USES_CUPYS_CUBLAS and gpu.record is not None:
        raise NotImplementedError("calling cuBLAS API during stream capture is currently unsupported")
    if name in READS_A_SIZE or (name == "where" and len(arguments) == 1):
        gpu.host_transfer("D2H")
    return arguments, options, arrays


def _submit(gpu, name, work, arrays):
    moved, sparse = sum(x.nbytes for x in arrays), gpu.sparse

    def run():
        if not sparse:
            work()
        return moved

    gpu.submit(f"cupy.{name}", run, [x.loan.memory for x in arrays])


def compute(gpu, name, function, *arguments, **options):
    """An operation that returns a view or a new array."""
    arguments, options, arrays = _prepare(gpu, name, arguments, options)
    with np.errstate(all="ignore"):  # during capture this sees stale values, and only its shape is used
        result = np.asarray(function(*arguments, **options))
    for x in arrays:
        if np.may_share_memory(result, x.raw):
            return DeviceArray(gpu, result, x.loan)
    out = empty(gpu, result.shape, result.dtype)
    if name == "astype" and result.flags.fnc:
        out = out.reshape(result.shape[::-1]).T
    raw, known = out.raw, result if gpu.record is None else None
    _submit(
        gpu, name, lambda: np.copyto(raw, function(*arguments, **options) if known is None else known), [*arrays, out]
    )
    return out


def mutate(gpu, name, function, *arguments, **options):
    arguments, options, arrays = _prepare(gpu, name, arguments, options)
    _submit(gpu, name, lambda: function(*arguments, **options), arrays)


def _method(name):
    return lambda self, *arguments, **options: compute(
        self.gpu, name, getattr(np.ndarray, name), self, *arguments, **options
    )


def _attribute(name):
    return property(lambda self: getattr(self.raw, name))


def _host_read(convert):
    return lambda self: convert(self.get())


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, gpu, raw, loan):
        self.gpu, self.raw, self.loan = gpu, raw, loan

    dtype, flags, itemsize, nbytes = map(_attribute, ["dtype", "flags", "itemsize", "nbytes"])
    ndim, shape, size, strides = map(_attribute, ["ndim", "shape", "size", "strides"])
    astype, copy, ravel, reshape, view = map(_method, ["astype", "copy", "ravel", "reshape", "view"])
    swapaxes, transpose, argmax, argsort = map(_method, ["swapaxes", "transpose", "argmax", "argsort"])
    take, clip, cumsum, squeeze = map(_method, ["take", "clip", "cumsum", "squeeze"])
    max, mean, min, sum, any, all = map(_method, ["max", "mean", "min", "sum", "any", "all"])
    __bool__, __float__, __int__, item, tolist = map(_host_read, [bool, float, int, np.ndarray.item, np.ndarray.tolist])
    T = property(lambda self: self.transpose())
    device = SimpleNamespace(id=INDEX)
    data = property(lambda self: SimpleNamespace(ptr=self.raw.ctypes.data))

    def __len__(self):
        return len(self.raw)

    def __deepcopy__(self, memo):
        return self.copy()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        if method == "at":
            return mutate(self.gpu, "at", ufunc.at, *inputs)
        if method != "__call__":
            return NotImplemented
        if out is None:
            return compute(self.gpu, ufunc.__name__, ufunc, *inputs, **options)
        mutate(self.gpu, ufunc.__name__, ufunc, *inputs, out=out, **options)
        return out[0]

    def _index(self, key):
        """With an ellipsis, so that integers give a view and not a scalar."""
        parts = []
        for part in key if isinstance(key, tuple) else (key,):
            if isinstance(part, list | np.ndarray):
                host, part = np.asarray(part), empty(self.gpu, np.shape(part), np.asarray(part).dtype)
                part.set(host)
            if isinstance(part, DeviceArray) and part.dtype == bool:
                self.gpu.host_transfer("D2H")
            parts.append(part)
        return tuple(parts) if any(part is ... for part in parts) else (*parts, ...)

    def __getitem__(self, key):
        return compute(self.gpu, "take", np.ndarray.__getitem__, self, self._index(key))

    def __setitem__(self, key, value):
        mutate(self.gpu, "copy", np.ndarray.__setitem__, self, self._index(key), value)

    def fill(self, value):
        mutate(self.gpu, "fill", np.ndarray.fill, self, value)

    def get(self):
        self.gpu.host_transfer("D2H")
        self.gpu.wait()
        return np.array(self.raw, order="C")

    def set(self, arr, stream=None):
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError(f"{arr!r} cannot be set to a {self.dtype} array")
        if arr.shape != self.shape or not self.flags.forc:
            raise ValueError("Shape mismatch, or a target that is not contiguous")
        self.gpu.host_transfer("H2D")
        if isinstance(getattr(getattr(arr.base, "base", None), "obj", None), Pinned):
            self.gpu.start_upload(arr)
        self.raw[...] = arr


class Pinned(bytearray):
    pass

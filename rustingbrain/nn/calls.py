"""Runs an operation on whatever a user gives it: tensors in their own pass, and arrays in a pass made for them."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ..backends import Backend, backend_for, is_on_gpu
from ..backends.operands import BFLOAT16, FLOAT32, FLOAT64, IGNORED, Array, DType, Weight, accumulation_dtype
from ..backends.signatures import first_out_of_range, trusted
from .module import Parameter
from .tape import Pass
from .tensor import Node, Operand, Tensor, current_pass, lift, on_device, pass_of


def is_float(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    return isinstance(dtype, np.dtype) and (dtype.kind == "f" or dtype == BFLOAT16)


def placement(operands: Sequence[Any], asked: str | Backend | None) -> tuple[Backend, DType, Any]:
    """The backend and the compute type for these arrays, and one of them that is on a GPU, if any is."""
    dtype, gpu_array = None, None
    for x in operands:
        if x is not None and type(x) is not np.ndarray and is_on_gpu(x):
            gpu_array = x
        if is_float(x) and not isinstance(x, np.generic) and (dtype is None or x.dtype == FLOAT64):
            dtype = x.dtype
    run = current_pass.get()
    if asked is None and run and (gpu_array is None) == (run.backend.xp is np):
        asked = run.backend  # on a GPU, the stream that may be in capture
    return *_settled(backend_for(gpu_array, asked), dtype), gpu_array


@cache
def _usable(precisions: tuple[str, ...], dtype: DType | None) -> tuple[bool, DType]:
    if dtype is not None and dtype in (FLOAT64, BFLOAT16) and (dtype == FLOAT64 or "bfloat16" in precisions):
        return dtype.name in precisions, dtype
    return True, FLOAT32


def _settled(backend: Backend, dtype: DType | None) -> tuple[Backend, DType]:
    has_it, dtype = _usable(backend.precisions, dtype)
    return backend if has_it else backend.portable(), dtype


def brought(backend: Backend, x: Any) -> Any:
    """A user's array, which may lie elsewhere, as one that `lift` takes."""
    if type(x) is np.ndarray:
        return x if backend.xp is np else backend.asarray(x) if is_float(x) else x
    return x.get() if backend.xp is np and is_on_gpu(x) else x


def returned(backend: Backend, y: Array, gpu_array: Any) -> Array:
    """A result, on the side that the user's arrays came from."""
    if (gpu_array is None) == (backend.xp is np):
        return y
    return backend.to_numpy(y) if gpu_array is None else backend_for(gpu_array).asarray(y)


class Call:
    """`with Call(...) as call`: `call.operands` are tensors or parameters, and `call.result` gives the answer back."""

    operands: list[Any]

    def __init__(self, name: str, backend: str | Backend | None, *operands: Any, indices: Any = None) -> None:
        self.name, self._given = name, operands
        self._recorded = any(isinstance(x, Operand) for x in operands)
        if self._recorded:
            self.run = pass_of(*operands)
        else:
            chosen, dtype, self._gpu_array = placement((*operands, indices), backend)
            self.run = Pass(chosen, dtype)
        self._active = self.run.backend.active()

    def __enter__(self) -> "Call":
        self._active.__enter__()
        try:
            self.operands = [x if isinstance(x, Operand) else self._lifted(x) for x in self._given]
        except BaseException:
            self._active.__exit__(None, None, None)
            raise
        trusted.depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        trusted.depth -= 1
        self._active.__exit__(None, None, None)

    def _lifted(self, x: Any) -> Tensor:
        return lift(self.run, x if self._recorded else brought(self.run.backend, x))

    def require(self, fits: object, rule: str) -> None:
        if not fits:
            shapes = " and ".join(str(x.shape) for x in self.operands)
            raise ValueError(f"{self.name} takes {rule}, but was given shapes {shapes}.")

    def rows(self, x: Any, n_axes: int = 1, dtype: DType | None = None) -> Tensor:
        """With the last `n_axes` as columns, by default in the compute type. Without any rows it gets one, of zeros."""
        x = x.as_tensor(self.run).astype(self.run.dtype if dtype is None else dtype)
        width = math.prod(x.shape[-n_axes:])
        if 0 in x.shape:
            self.require(width, "no axis of size 0 but the leading ones")
            return Tensor(self.run.backend.zeros((1, width), x.dtype), self.run, constant=True)
        return x if x.shape[1:] == (width,) else x.reshape(-1, width)

    def parameter(self, x: Any) -> Any:
        """Layers read their weights from a Parameter, and add to its gradient. A tensor gets one that stands for it."""
        if not isinstance(x, Tensor):
            return x
        self.require(0 not in x.shape, "no weight with an axis of size 0")
        run, parameter, wide = self.run, Parameter(x.shape), accumulation_dtype(self.run.dtype)
        is_matrix = len(x.shape) > 1
        parameter.weight = run.backend.as_weight(x.data, run.dtype) if is_matrix else Weight(run.backend.widen(x.data))
        if run.training and not x.constant:
            gradient, dtype = run.backend.empty(x.shape, wide), x.dtype
            gradient.fill(0)
            run.stand_ins[parameter] = gradient
            stand_in = Tensor(x.data, run, Node(gradient))
            run.remember(lambda _: [run.stand_ins.pop(parameter).astype(dtype, copy=False)], [x], [stand_in])
        return parameter

    def integers(self, name: str, x: Any, size: int) -> Array:
        return checked_indices(self.run, name, x if self._recorded else brought(self.run.backend, x), size, True)

    def result(self, y: Tensor, shape: tuple[int, ...] | None = None) -> Any:
        if shape is not None and y.shape != shape:
            y = (y[:0] if 0 in shape else y).reshape(shape)
        return y if self._recorded else self.array(y.data)

    def array(self, y: Array) -> Array:
        return y if self._recorded else returned(self.run.backend, y, self._gpu_array)


def checked_indices(run: Pass, name: str, indices: Any, size: int, ignorable: bool) -> Array:
    """int32, from 0 to below `size`, or IGNORED where that is allowed.

    A CUDA graph cannot raise an error. There a wrong index is replaced, and makes the step's loss NaN.
    """
    backend, xp = run.backend, run.backend.xp
    indices = on_device(backend, indices)
    if indices.dtype.kind not in "iu" and indices.size:
        raise ValueError(f"{name} must be integers, not {indices.dtype}.")
    if not backend.capturing:
        host = indices if xp is np else backend.to_numpy(indices)
        if wrong := first_out_of_range(host, size, ignorable):
            raise ValueError(f"{name}{wrong}, out of range: ids are 0 to {size - 1}{', or -100' * ignorable}.")
    if xp is not np:
        wide = indices.astype(np.int64)
        fits = ((wide >= 0) & (wide < size)) | ((wide == IGNORED) & ignorable)
        run.all_in_range.append(fits.all())
        indices = xp.where(fits, wide, 0)
    return indices.astype(np.int32, order="C", copy=False)

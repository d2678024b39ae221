"""Runs an operation on whatever a user gives it: tensors in their own pass, and arrays in a pass made for them."""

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
    dtype = gpu_array = None
    for x in operands:
        if is_on_gpu(x):
            gpu_array = x
        elif not isinstance(x, np.ndarray | np.generic):
            continue
        if (dtype is None and is_float(x)) or x.dtype == FLOAT64:
            dtype = x.dtype
    run = current_pass.get()
    if asked is None and run and (gpu_array is None) == (run.backend.xp is np):
        asked = run.backend  # on a GPU, the stream that may be in capture
    backend = backend_for(gpu_array, asked)
    if dtype is not None and dtype == FLOAT64:
        return backend if "float64" in backend.precisions else backend.portable(), FLOAT64, gpu_array
    narrow = dtype is not None and dtype == BFLOAT16 and "bfloat16" in backend.precisions
    return backend, BFLOAT16 if narrow else FLOAT32, gpu_array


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


@cache
def _cpu_pass() -> Pass:
    """Without gradients, a pass holds no state."""
    return Pass(backend_for(None), FLOAT32)


class Call:
    """`with Call(...) as call`: `call.operands` have a shape, and `call.result` gives the answer back.

    An operand is a tensor, a parameter, or an array that is ready for the kernels.
    """

    __slots__ = ("_active", "_gpu_array", "_recorded", "name", "operands", "run")
    operands: Sequence[Any]

    def __init__(self, name: str, backend: str | Backend | None, *operands: Any, indices: Any = None) -> None:
        self.name, self.operands = name, operands
        self._active: Any = None
        self._gpu_array = None
        self._recorded = False
        # The usual call, which on small arrays is over before the general one has begun.
        if backend is None and (indices is None or type(indices) is np.ndarray):
            for x in operands:
                if type(x) is not np.ndarray or x.dtype is not FLOAT32 or not x.flags.c_contiguous:
                    break
            else:
                self.run = _cpu_pass()
                return
        if [x for x in operands if isinstance(x, Operand)]:
            self.run, self._recorded = pass_of(*operands), True
        else:
            chosen, dtype, self._gpu_array = placement((*operands, indices), backend)
            self.run = Pass(chosen, dtype)
        with self.run.backend.active():
            self.operands = [x if isinstance(x, Operand) else self._lifted(x) for x in operands]
        self._active = self.run.backend.active()

    def __enter__(self) -> "Call":
        if self._active:
            self._active.__enter__()
        trusted.depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        trusted.depth -= 1
        if self._active:
            self._active.__exit__(None, None, None)

    def _lifted(self, x: Any) -> Array:
        return lift(self.run, x if self._recorded else brought(self.run.backend, x)).data

    def tensor(self, x: Any) -> Tensor:
        return x.as_tensor(self.run) if isinstance(x, Operand) else Tensor(x, self.run, Node(), True)

    def require(self, fits: object, rule: str) -> None:
        if not fits:
            shapes = " and ".join(str(x.shape) for x in self.operands)
            raise ValueError(f"{self.name} takes {rule}, but was given shapes {shapes}.")

    def rows(self, x: Any, n_axes: int = 1, dtype: DType | None = None) -> Tensor:
        """With the last `n_axes` as columns, by default in the compute type. Without any rows it gets one, of zeros."""
        shape, run = x.shape, self.run
        width = shape[-1] if n_axes == 1 else shape[-2] * shape[-1]
        dtype = run.dtype if dtype is None else dtype
        if 0 in shape:
            self.require(width, "no axis of size 0 but the leading ones")
            return self.tensor(run.backend.zeros((1, width), dtype))
        if isinstance(x, Operand):
            x = x.as_tensor(run).astype(dtype)
            return x if shape[1:] == (width,) else x.reshape(-1, width)
        return Tensor((x if x.dtype is dtype else x.astype(dtype)).reshape(-1, width), run, Node(), True)

    def parameter(self, x: Any) -> Parameter:
        """Layers read their weights from a Parameter, and add to its gradient. Anything else gets one as a stand-in."""
        if isinstance(x, Parameter):
            return x
        run, shape, data = self.run, x.shape, x.data if isinstance(x, Tensor) else x
        if 0 in shape:
            self.require(False, "no weight with an axis of size 0")
        parameter = Parameter(shape)
        parameter.weight = run.backend.as_weight(data, run.dtype) if len(shape) > 1 else Weight(run.backend.widen(data))
        if run.gradients is not None and isinstance(x, Tensor) and not x.constant:
            gradient, dtype = run.backend.empty(shape, accumulation_dtype(run.dtype)), x.dtype
            gradient.fill(0)
            run.stand_ins[parameter] = gradient
            stand_in = Tensor(data, run, Node(gradient))
            run.remember(lambda _: [run.stand_ins.pop(parameter).astype(dtype, copy=False)], [x], [stand_in])
        return parameter

    def integers(self, name: str, x: Any, size: int) -> Array:
        return checked_indices(self.run, name, x if self._recorded else brought(self.run.backend, x), size, True)

    def result(self, y: Tensor, shape: tuple[int, ...] | None = None) -> Any:
        if shape is None or y.shape == shape:
            return y if self._recorded else self.array(y.data)
        whole: Any = y if self._recorded else y.data
        return self.array((whole[:0] if 0 in shape else whole).reshape(shape))

    def array(self, y: Array) -> Array:
        return y if self._recorded or not self._active else returned(self.run.backend, y, self._gpu_array)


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
    return indices.astype(np.int32, order="C", copy=run.training)

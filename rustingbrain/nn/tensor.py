"""Tensors, and their arithmetic as plain array code that runs on every backend.

Arithmetic is done in the accumulation type, and its result keeps that type until a layer rounds it. Every tensor's
data is C-contiguous, and its gradient has its shape and type.
"""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..backends import Backend
from ..backends.operands import BFLOAT16, Array, DType, Scale, Weight, accumulation_dtype
from ..backends.signatures import trusted

if TYPE_CHECKING:
    from .tape import Pass

Axes = int | Sequence[int] | None

current_pass: ContextVar["Pass | None"] = ContextVar("current_pass", default=None)
"""The pass whose block or loss is running, for expressions that have a Parameter in them but no Tensor."""


@dataclass(eq=False, slots=True)
class Node:
    """Where a tensor's gradient collects."""

    gradient: Array | None = None


class Operand:
    """The operators of a Tensor and of a Parameter. The other side may also be an array or a number."""

    __slots__ = ()
    __array_ufunc__ = None  # so that `array * tensor` comes here

    def as_tensor(self, run: "Pass") -> "Tensor":
        raise NotImplementedError

    @property
    def tensor(self) -> "Tensor":
        return self if isinstance(self, Tensor) else self.as_tensor(pass_of())

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError(f"NumPy cannot take a {type(self).__name__}, and would lose its gradient. Use rb.ops.")

    def __add__(self, other: Any) -> "Tensor":
        return apply(lambda _, a, b: (a + b, lambda dy: dy, lambda dy: dy), self, other)

    def __sub__(self, other: Any) -> "Tensor":
        return apply(_subtract, self, other)

    def __rsub__(self, other: Any) -> "Tensor":
        return apply(_subtract, other, self)

    def __mul__(self, other: Any) -> "Tensor":
        return apply(lambda _, a, b: (a * b, lambda dy: dy * b, lambda dy: dy * a), self, other)

    def __truediv__(self, other: Any) -> "Tensor":
        return apply(_divide, self, other)

    def __rtruediv__(self, other: Any) -> "Tensor":
        return apply(_divide, other, self)

    def __matmul__(self, other: Any) -> "Tensor":
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> "Tensor":
        return _matmul(other, self)

    def __neg__(self) -> "Tensor":
        return self * -1

    def __pow__(self, exponent: float) -> "Tensor":
        power = float(exponent)
        return apply(lambda _, x: (x**power, lambda dy: dy * power * x ** (power - 1 if power else 0)), self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __getitem__(self, index: Any) -> "Tensor":
        """NumPy's indexing. On a GPU a boolean mask has no fixed shape, so inside a step use `ops.where` instead."""
        x = self.tensor
        backend, shape = x.run.backend, x.shape
        parts = [_index_part(backend, part) for part in (index if isinstance(index, tuple) else (index,))]
        index = tuple(parts)

        def backward(dy: Array) -> Array:
            dx = backend.xp.zeros(shape, accumulation_dtype(dy.dtype))
            if any(isinstance(part, backend.array_type) for part in parts):  # an element may be taken twice
                backend.xp.add.at(dx, index, backend.widen(dy))
            else:
                dx[index] = dy
            return dx

        return x.moved(x.data[index], backward)

    def reshape(self, *shape: Any) -> "Tensor":
        x = self.tensor
        before = x.shape
        return x.run.record(lambda dy: [dy.reshape(before)], [x], x.data.reshape(*shape), learns=False)[0]

    def swapaxes(self, first: int, second: int) -> "Tensor":
        x = self.tensor
        return x.moved(x.data.swapaxes(first, second), lambda dy: dy.swapaxes(first, second))

    @property
    def T(self) -> "Tensor":
        """With all axes reversed."""
        x = self.tensor
        return x.moved(x.data.T, lambda dy: dy.T)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        return self.tensor.sum(axis, keepdims)

    def detach(self) -> "Tensor":
        """The same values, through which no gradient flows."""
        x = self.tensor
        return Tensor(x.data, x.run, constant=True)

    def __lt__(self, other: Any) -> Array:
        return self._compared("less", other)

    def __le__(self, other: Any) -> Array:
        return self._compared("less_equal", other)

    def __gt__(self, other: Any) -> Array:
        return self._compared("greater", other)

    def __ge__(self, other: Any) -> Array:
        return self._compared("greater_equal", other)

    def _compared(self, name: str, other: Any) -> Array:
        x = self.tensor
        backend = x.run.backend
        return getattr(backend.xp, name)(backend.widen(x.data), backend.widen(lift(x.run, other).data))


@dataclass(eq=False, slots=True)
class Tensor(Operand):
    """An array in a pass, whose operations are recorded for the backward. A model's are [rows, width], a row a token.

    It has `+ - * / @ **`, negation, indexing, `reshape`, `swapaxes`, `T`, `sum` and `mean`, as a NumPy array does.
    Comparisons give boolean arrays, for `ops.where`.
    """

    data: Array
    run: "Pass"
    node: Node = field(default_factory=Node)
    constant: bool = False
    """Nobody wants its gradient."""
    remake: Callable[[], Array] | None = None
    """Gives `data` again in one cheap pass, from arrays that the tape holds anyway."""
    gradient_scale: Scale | None = None
    """If it is given, the gradient may arrive as a Float8 with this scale."""

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    def as_tensor(self, run: "Pass") -> "Tensor":
        return self

    def kept(self) -> Callable[[], Array]:
        """What a record holds to have `data` in its backward."""
        data = self.data
        if self.remake and self.run.backend.footprint.remakes(data.shape, data.dtype):
            return self.remake
        return lambda: data

    def moved(self, y: Array, backward: Callable[[Array], Array], dtype: DType | None = None) -> "Tensor":
        """Records y, which has this tensor's elements in another order or type."""
        own = self.dtype
        y = contiguous(y, own if dtype is None else dtype)
        return self.run.record(lambda dy: [contiguous(backward(dy), own)], [self], y, learns=False)[0]

    def astype(self, dtype: DType) -> "Tensor":
        return self if self.dtype == dtype else self.moved(self.data, lambda dy: dy, np.dtype(dtype))

    def __add__(self, other: Any) -> "Tensor":
        if isinstance(other, Tensor) and other.run is self.run and fuses(self.data, other.data):
            total = self.run.backend.add(self.data, other.data)
            return self.run.record(lambda dy: (dy, dy), [self, other], total, learns=False)[0]
        return Operand.__add__(self, other)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        if axis is None and not keepdims and self.data.size:
            return self._total()
        axes = self._axes(axis)
        kept_shape = tuple(1 if i in axes else size for i, size in enumerate(self.shape))
        return apply(lambda _, x: (x.sum(axis=axes, keepdims=keepdims), lambda dy: dy.reshape(kept_shape)), self)

    def _total(self) -> "Tensor":
        """Most functions end in one, so it has kernels."""
        backend, shape, dtype = self.run.backend, self.shape, self.dtype

        def backward(dy: Array) -> list[Array]:
            dx = backend.empty(shape or (1,), dtype)
            row = backend.empty((1, dx.shape[-1]), dy.dtype)
            row[...] = dy
            backend.copy_columns(row, dx.reshape(-1, row.size))
            return [dx.reshape(shape)]

        with trusted:
            total = backend.sum(backend.widen(self.data).ravel())
        return self.run.record(backward, [self], contiguous(total, total.dtype), learns=False)[0]

    def mean(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        return self.sum(axis, keepdims) / math.prod(self.shape[i] for i in self._axes(axis))

    def _axes(self, axis: Axes) -> tuple[int, ...]:
        return tuple(range(self.ndim)) if axis is None else normalize_axis_tuple(axis, self.ndim)

    def __eq__(self, other: Any) -> Array:
        return NotImplemented if other is None else self._compared("equal", other)

    def __ne__(self, other: Any) -> Array:
        return NotImplemented if other is None else self._compared("not_equal", other)

    def __hash__(self) -> int:
        return id(self)


def fuses(a: Array, b: Array) -> bool:
    """Whether the kernel `add` takes them."""
    return a.shape == b.shape and a.dtype == b.dtype and a.ndim > 0 and a.size > 0


def contiguous(x: Array, dtype: DType) -> Array:
    if isinstance(x, np.generic):  # NumPy gives a scalar where a result has no axes
        x = np.array(x)
    return x.astype(dtype, order="C", copy=False)


def pass_of(*operands: Any) -> "Pass":
    runs = [x.run for x in operands if isinstance(x, Tensor)]
    if any(run is not runs[0] for run in runs):
        raise ValueError("A Tensor is of use only inside the step or the call of value_and_grad that made it.")
    if not (run := runs[0] if runs else current_pass.get()):
        raise ValueError("A Parameter can be computed with only inside a block or a loss. Its array is `value`.")
    return run


def on_device(backend: Backend, x: Any) -> Array:
    """An array, list or number as an array of the backend, in whichever type it has."""
    array: Array = x if type(x) is backend.array_type else np.asarray(x)
    if array.dtype.kind not in "biuf" and array.dtype != BFLOAT16:
        raise ValueError(f"An operand must hold real numbers, not {array.dtype}.")
    return array if type(array) is backend.array_type else backend.constant(array, array.dtype)


def lift(run: "Pass", x: Any, stays: bool = False) -> Tensor:
    """Any operand as a tensor. An array becomes a constant in the compute type, if it has that, and else a wide one.

    In training it is copied, unless it `stays` as it is: its owner may change it before the backward reads it.
    """
    if isinstance(x, Operand):
        return x.as_tensor(run)
    x = on_device(run.backend, x)
    dtype = run.dtype if x.dtype == run.dtype else accumulation_dtype(run.dtype)
    return Tensor(x.astype(dtype, order="C", copy=run.training and not stays), run, constant=True)


def apply(function: Callable[..., Sequence[Any]], *operands: Any) -> Tensor:
    """Records function(backend, *wide arrays), which returns its result and, for each operand, a function of dy.

    Those give the operand's gradient in any shape that broadcasts with the operand's.
    """
    run = pass_of(*operands)
    backend, wide = run.backend, accumulation_dtype(run.dtype)
    tensors = [None if type(x) in (int, float) else lift(run, x) for x in operands]
    arrays = [backend.widen(tensor.data) if tensor else float(x) for tensor, x in zip(tensors, operands, strict=True)]
    with np.errstate(all="ignore"):
        y, *backwards = function(backend, *arrays)
    # A constant's backward is dropped here, and with it the arrays that it holds.
    wanted = [x and not x.constant and (f, x.shape, x.dtype) for x, f in zip(tensors, backwards, strict=True)]

    def backward(dy: Array) -> list[Array | None]:
        with np.errstate(all="ignore"):
            return [_fitted(backend, each[0](dy), *each[1:]) if each else None for each in wanted]

    return run.record(backward, tensors, contiguous(y, wide), learns=False)[0]


def _fitted(backend: Backend, gradient: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    """Summed over the axes along which an operand of this shape was broadcast, and spread along those it was summed."""
    if gradient.shape != shape:
        extra = gradient.ndim - len(shape)
        axes = tuple(i for i, size in enumerate(gradient.shape) if i < extra or (shape[i - extra] == 1 != size))
        if axes:
            gradient = gradient.sum(axis=axes, keepdims=True)
        gradient = backend.xp.broadcast_to(gradient.reshape(gradient.shape[extra:]), shape).copy()
    return contiguous(gradient, dtype)


def _subtract(_: Backend, a: Array, b: Array) -> Sequence[Any]:
    return a - b, lambda dy: dy, lambda dy: -dy


def _divide(_: Backend, a: Array, b: Array) -> Sequence[Any]:
    y = a / b
    return y, lambda dy: dy / b, lambda dy: -dy * y / b


def _index_part(backend: Backend, part: Any) -> Any:
    if isinstance(part, list | np.ndarray):
        return on_device(backend, np.array(part, None if len(np.ravel(part)) else np.int32))
    return part.copy() if hasattr(part, "ndim") else part


def _matmul(left: Any, right: Any) -> Tensor:
    """NumPy's rules: a vector counts as one row on the left and one column on the right, and stacks broadcast."""
    run = pass_of(left, right)
    a, b = lift(run, left), lift(run, right)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"Shapes {a.shape} and {b.shape} cannot be multiplied as matrices.")
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])
    if b.ndim == 1:
        b = b.reshape(b.shape[0], 1)
    if a.ndim == 1 or b.ndim == 2:
        a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    product = _matrix_product if b.ndim == 2 and a.data.size and b.data.size else _stack_product
    return apply(product, a, b).reshape(shape)


def _matrix_product(backend: Backend, a: Array, b: Array) -> Sequence[Any]:
    """On the dense kernels, where a @ b is the input's gradient of a layer whose weight is b."""
    y = backend.empty((len(a), b.shape[1]), a.dtype)
    backend.dense_backward(a, y, Weight(b), None, None, y)

    def b_gradient(dy: Array) -> Array:
        db = backend.zeros(b.shape, b.dtype)
        backend.dense_backward(a, dy, Weight(b), db, None, None)
        return db

    return y, lambda dy: backend.dense(dy, Weight(b)), b_gradient


def _stack_product(backend: Backend, a: Array, b: Array) -> Sequence[Any]:
    """CuPy's own `@` cannot be captured in a CUDA graph, and the kernel `matmul` can."""
    xp, stack = backend.xp, np.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def product(x: Array, y: Array) -> Array:
        if not (x.size and y.size):
            return xp.zeros((*stack, x.shape[-2], y.shape[-1]), x.dtype)
        return backend.matmul(*(xp.broadcast_to(each, (*stack, *each.shape[-2:])) for each in (x, y)))

    return product(a, b), lambda dy: product(dy, b.swapaxes(-1, -2)), lambda dy: product(a.swapaxes(-1, -2), dy)

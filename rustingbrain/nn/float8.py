"""Training with FP8 operands in the matmuls of Dense layers: E4M3 for activations and weights, E5M2 for gradients.

A cast of its own would cost most of what FP8 gains, so the kernel that makes an operand writes it in 8 bits. In the
forward, a norm or a SwiGLU therefore waits until its result is used. In the backward, a Dense layer's output says in
`gradient_scale` how it wants its gradient.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..backends import Backend
from ..backends.operands import E4M3, E5M2, FLOAT8_MULTIPLE, Array, DType, Float8, Scale, Slot
from .lora import Adapter
from .module import Parameter
from .tape import Pass
from .tensor import Node, Tensor

TYPICAL_AMAX = {E4M3: 256, E5M2: 1024}
"""The recent maximum gets a code of half of this up to this. The largest are 448 and 57,344: gradients jump."""


class Scales(NamedTuple):
    x: Scale
    weight: Scale
    dy: Scale


def takes_float8(parameter: Parameter) -> bool:
    """Embeddings, the head, routers and experts stay in bfloat16, as do matrices that tensor cores cannot tile."""
    return len(parameter.shape) == 2 and parameter.hidden and not any(n % FLOAT8_MULTIPLE for n in parameter.shape)


class Float8State:
    """A trainer's scales. They are no part of a checkpoint, because each is measured anew on its first use."""

    def __init__(self, backend: Backend, parameters: Iterable[Parameter]) -> None:
        matrices, dtypes = list(filter(takes_float8, parameters)), (E4M3, E4M3, E5M2)
        if not matrices:
            raise ValueError(
                f'precision="float8" needs Dense layers whose sizes are multiples of {FLOAT8_MULTIPLE}, and this '
                'model has none. Use "bfloat16".'
            )
        slots = np.zeros((len(matrices), len(dtypes), len(Slot)), np.float32)
        slots[..., Slot.SCALE] = 1
        slots[..., Slot.HEADROOM] = [1 / TYPICAL_AMAX[dtype] for dtype in dtypes]
        self._backend = backend
        self._slots = backend.asarray(slots)
        self.scales = {
            matrix: Scales(*(Scale(self._slots[i, j], dtype) for j, dtype in enumerate(dtypes)))
            for i, matrix in enumerate(matrices)
        }
        self.measured: set[Scale] = set()
        self._weights: dict[Parameter, Float8] = {}

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a step's micro-batches, which share the weights' codes and all scales."""
        try:
            yield
        finally:
            self._weights.clear()
        self._backend.update_scales(self._slots.reshape(-1, len(Slot)))

    def cast(self, x: Array, scale: Scale) -> Float8:
        if scale not in self.measured:
            self._backend.to_float8(x, scale)
            self._backend.update_scales(scale.slot.reshape(1, -1))
            self.measured.add(scale)
        return self._backend.to_float8(x, scale)

    def weight(self, parameter: Parameter) -> Float8:
        if parameter not in self._weights:
            self._weights[parameter] = self.cast(parameter.weight.operand, self.scales[parameter].weight)
        return self._weights[parameter]


class Deferred(Tensor):
    """A result that is computed when it is first used: by make(scale) in FP8, or by make(None) as `data`."""

    def __init__(self, run: Pass, shape: tuple[int, ...], make: Callable[[Scale | None], Any]) -> None:
        self.run, self.node, self.constant = run, Node(), False
        self.remake = self.gradient_scale = None
        self.make = make
        self._shape = shape
        self._data = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self.run.dtype

    @property
    def data(self) -> Array:
        if self._data is None:
            self._data = self.make(None)
        return self._data


def dense(state: Float8State, x: Tensor, weight: Parameter, adapter: Adapter | None) -> Tensor:
    """An adapter's own thin matmuls stay in bfloat16, so it needs x and dy in both forms."""
    run, backend, scales = x.run, x.run.backend, state.scales[weight]
    if isinstance(x, Deferred) and scales.x in state.measured and not adapter:
        x8 = x.make(scales.x)
    else:
        x8 = state.cast(x.data, scales.x)
    y = backend.empty((x.shape[0], weight.shape[0]), run.dtype)
    backend.float8_matmul(x8, state.weight(weight), y, False)
    data = x.data if adapter else None
    adapter_backward = adapter.add_to(run, data, y) if adapter else None
    x8_t, shape = x8.T if run.learns(weight) else None, x.shape

    def backward(dy: Array | Float8) -> tuple[Array]:
        dy8 = dy if isinstance(dy, Float8) else state.cast(dy, scales.dy)
        if x8_t:
            add = weight not in run.unwritten
            run.unwritten.discard(weight)
            backend.float8_matmul(dy8.T, x8_t, run.gradient(weight), add)
        dx = backend.empty(shape, run.dtype)
        backend.float8_matmul(dy8, state.weight(weight).T, dx, False)
        if adapter_backward:
            adapter_backward(dy, data, dx)
        return (dx,)

    (result,) = run.record(backward, [x], y)
    result.gradient_scale = scales.dy if scales.dy in state.measured and not adapter else None
    return result


def rms_norm(x: Tensor, branch: Tensor | None, gain: Parameter, eps: float) -> tuple[Tensor, Tensor]:
    run, backend = x.run, x.run.backend
    total, unadded, scale = x.data, branch.data if branch else None, None
    branch_scale = branch.gradient_scale if branch else None

    def make_normed(float8: Scale | None) -> Array | Float8:
        nonlocal total, unadded, scale
        operands = total, unadded, gain.value, eps
        total, y, scale = backend.rms_norm_float8(*operands, float8) if float8 else backend.rms_norm(*operands)
        unadded = None
        return y

    def make_total(float8: Scale | None) -> Array | Float8:
        nonlocal total, unadded
        if unadded is not None:  # the sum is wanted before the norm
            total, unadded = backend.add(total, unadded), None
        return backend.to_float8(total, float8) if float8 else total

    def backward(dtotal: Array | None, dy: Array | None) -> tuple[Array, Array | Float8]:
        if dy is None:
            return dtotal, dtotal
        operands = dy, dtotal, total, scale, gain.value, run.gradient(gain)
        if branch_scale:
            return backend.rms_norm_backward_float8(*operands, branch_scale)
        dx = backend.rms_norm_backward(*operands)
        return dx, dx

    outputs = Deferred(run, x.shape, make_total), Deferred(run, x.shape, make_normed)
    run.remember(backward, [x, branch], outputs)
    return outputs


def swiglu(gate_up: Tensor) -> Tensor:
    run, backend, data, gradient_scale = gate_up.run, gate_up.run.backend, gate_up.data, gate_up.gradient_scale

    def make(float8: Scale | None) -> Array | Float8:
        return backend.swiglu_float8(data, float8) if float8 else backend.swiglu(data)

    def backward(dy: Array) -> tuple[Array | Float8]:
        if gradient_scale:
            return (backend.swiglu_backward_float8(dy, data, gradient_scale),)
        return (backend.swiglu_backward(dy, data, None)[0],)

    y = Deferred(run, (len(data), data.shape[1] // 2), make)
    run.remember(backward, [gate_up], [y])
    return y

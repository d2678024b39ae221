"""The kernels as checked functions of NumPy arrays, CuPy arrays or tensors.

The arrays choose the backend: NumPy runs on "cpu" and CuPy on its own card, unless `backend=` names another. The result
is of the arrays' kind. Any leading axes and any strides work. The first operand sets the precision, float32 or
bfloat16, and float64 anywhere takes the portable kernels. Operands that do not fit raise ValueError with their shapes.
Given a Tensor or a Parameter, inside a block, a loss or `value_and_grad`, a function records its backward.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .backends import Backend
from .backends.operands import Array, DType, Heads, accumulation_dtype
from .backends.portable.loss import sigmoid as _sigmoid
from .checks import number, whole_number
from .nn import ops as fused
from .nn.attention import rope_table
from .nn.calls import Call, brought
from .nn.tensor import apply, on_device

__all__ = [
    *("dense", "rms_norm", "swiglu", "rope", "attention", "route", "moe", "cross_entropy"),
    *("exp", "log", "sqrt", "tanh", "sigmoid", "log_sigmoid", "relu", "gelu"),
    *("softmax", "log_softmax", "where", "concatenate"),
]

type Where = str | Backend | None

ERF = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
"""Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7. NumPy has no erf."""


def dense(x: Any, weight: Any, bias: Any = None, *, backend: Where = None) -> Any:
    """x @ weight.T + bias, for x [..., in], weight [out, in] and bias [out]."""
    with Call("dense", backend, x, weight, *([] if bias is None else [bias])) as call:
        x, weight, *bias = call.operands
        fits = len(weight.shape) == 2 and x.shape[-1:] == weight.shape[1:]
        fits = fits and (not bias or bias[0].shape == weight.shape[:1])
        call.require(fits, "x [..., in], weight [out, in], bias [out]")
        y = fused.dense(call.rows(x), call.parameter(weight), call.parameter(bias[0]) if bias else None)
        return call.result(y, (*x.shape[:-1], weight.shape[0]))


def rms_norm(x: Any, gain: Any, eps: float = 1e-5, *, backend: Where = None) -> Any:
    """x / sqrt(mean(x ** 2) + eps) * gain over the last axis, for x [..., width] and gain [width]."""
    with Call("rms_norm", backend, x, gain) as call:
        x, gain = call.operands
        call.require(x.shape and x.shape[-1:] == gain.shape, "x [..., width] and gain [width]")
        y = fused.rms_norm(call.rows(x), None, call.parameter(gain), number("eps", eps, zero=True))[1]
        return call.result(y, x.shape)


def swiglu(gate: Any, up: Any, *, backend: Where = None) -> Any:
    """silu(gate) * up, for two arrays of one shape."""
    with Call("swiglu", backend, gate, up) as call:
        gate, up = call.operands
        call.require(gate.shape and gate.shape == up.shape, "gate and up of one shape [..., width]")
        return call.result(fused.swiglu_apart(call.rows(gate), call.rows(up)), gate.shape)


def rope(x: Any, base: float = 10000.0, *, backend: Where = None) -> Any:
    """Rotary positions, counted from 0, for [..., seq, heads, head_dim]. Column i pairs with i + head_dim / 2."""
    with Call("rope", backend, x) as call:
        (x,) = call.operands
        call.require(len(x.shape) > 2 and x.shape[-1] % 2 == 0, "[..., seq, heads, head_dim] with an even head_dim")
        rows, (seq_len, n_heads, head_dim), run = call.rows(x, 2), x.shape[-3:], call.run
        tables = _rope_tables(run.backend, run.dtype, rows.shape[0], seq_len or 1, head_dim, number("base", base))
        if packed := _packed(call, x.shape):
            tables = packed.indices, tables[1]
        return call.result(fused.rotated(rows, Heads(n_heads, 0, head_dim), *tables), x.shape)


def _packed(call: Call, shape: tuple[int, ...]) -> Any:
    """The positions of a fine-tuning step in which examples share sequences, if this call is part of one."""
    if packed := call.run.packed:
        fits = shape[-3] == packed.seq_len and math.prod(shape[:-2]) == len(packed.indices)
        call.require(fits, "whole sequences in a step of packed examples")
    return packed


@lru_cache(maxsize=8)
def _rope_tables(backend: Backend, dtype: DType, n_rows: int, seq_len: int, head_dim: int, base: float) -> Any:
    """Kept, because a CUDA graph cannot copy them from the host."""
    table = rope_table(base ** (-np.arange(0, head_dim, 2) / head_dim), seq_len)
    return backend.asarray(np.arange(n_rows) % seq_len, np.int32), backend.asarray(table, accumulation_dtype(dtype))


def attention(q: Any, k: Any, v: Any, window: int | None = None, *, backend: Where = None) -> Any:
    """Causal attention over [..., seq, heads, head_dim]. k and v may have fewer heads, which groups of queries share.

    With a `window`, a query sees so many positions, its own included.
    """
    with Call("attention", backend, q, k, v) as call:
        q, k, v = call.operands
        fits = len(q.shape) > 2 and k.shape == v.shape and k.shape[:-2] + k.shape[-1:] == q.shape[:-2] + q.shape[-1:]
        fits = fits and len(k.shape) > 2 and k.shape[-2] and q.shape[-2] % k.shape[-2] == 0
        call.require(fits, "q [..., seq, heads, head_dim], and k and v alike or with a divisor of its heads")
        shape, (seq_len, n_heads, n) = q.shape, q.shape[-3:]
        window = None if window is None or whole_number("window", window) >= seq_len else int(window)
        if n % 2:  # kernels read pairs of columns
            q, k, v = map(call.tensor, (q, k, v))
            q, k, v = (concatenate([x, np.zeros((*x.shape[:-1], 1))], -1) for x in (q * math.sqrt(1 + 1 / n), k, v))
        qkv = fused.side_by_side(call.rows(q, 2), call.rows(k, 2), call.rows(v, 2))
        reach = packed.reach if (packed := _packed(call, shape)) else None
        if reach is not None and window:
            reach = call.run.backend.xp.minimum(reach, np.int32(window - 1))
        y = fused.attention(qkv, Heads(n_heads, k.shape[-2], n + n % 2, window), 1 if 0 in shape else seq_len, reach)
        return call.result(y.reshape(-1, n + 1)[:, :n] if n % 2 else y, shape)


def route(logits: Any, k: int, *, backend: Where = None) -> tuple[Any, Any]:
    """For logits [..., experts]: the gates and the int32 indices [..., k] of the k likeliest experts, in that order.

    The gates are the softmax over all experts, scaled to sum to 1 unless k is 1. Ties go to the lower index.
    """
    with Call("route", backend, logits) as call:
        (logits,) = call.operands
        call.require(logits.shape and whole_number("k", k) <= logits.shape[-1], f"logits [..., experts >= k = {k}]")
        wide, shape = accumulation_dtype(call.run.dtype), (*logits.shape[:-1], int(k))
        routing, gates = fused.route(call.rows(logits, dtype=wide), int(k), bool(k > 1), None, wide)
        experts = routing.experts[: math.prod(shape[:-1])].reshape(shape)
        return call.result(fused.some_rows(gates, routing.slots.ravel()), shape), call.array(experts)


def moe(x: Any, router: Any, gate_up: Any, down: Any, k: int, *, backend: Where = None) -> Any:
    """A mixture of SwiGLU experts, gated as by `route`, with no balance loss.

    x is [..., d], router [experts, d], gate_up [experts, 2 * hidden, d] with the gate first, down [experts, d, hidden].
    """
    with Call("moe", backend, x, router, gate_up, down) as call:
        x, *weights = call.operands
        n, d, hidden = weights[2].shape if len(weights[2].shape) == 3 else (0, 0, 0)
        fits = [x.shape[-1:], *(w.shape for w in weights)] == [(d,), (n, d), (n, 2 * hidden, d), (n, d, hidden)]
        rule = f"x [..., d], router [E, d], gate_up [E, 2h, d] and down [E, d, h], with E >= k = {k}"
        call.require(fits and whole_number("k", k) <= n, rule)
        router, gate_up, down = map(call.parameter, weights)
        return call.result(fused.moe(call.rows(x), router, gate_up, down, int(k), bool(k > 1), None), x.shape)


def cross_entropy(logits: Any, targets: Any, *, backend: Where = None) -> Any:
    """Each target's loss, for logits [..., classes] and integer targets [...]. A target of -100 gives 0."""
    with Call("cross_entropy", backend, logits, indices=targets) as call:
        (logits,) = call.operands
        shape = tuple(np.shape(targets) if isinstance(targets, int | list | tuple) else targets.shape)
        call.require(logits.shape and logits.shape[:-1] == shape, f"logits [..., classes] for targets {shape}")
        rows = call.rows(logits, dtype=getattr(logits, "dtype", None))
        targets = call.integers("targets", [0] if 0 in shape else targets, logits.shape[-1])
        return call.result(fused.cross_entropy(rows, targets.ravel()), shape)


# The rest are plain array code, and turn bfloat16 into float32.
# Each rule returns its result, and then a function from dy to each operand's gradient.


def _plain(rule: Callable[..., Sequence[Any]], backend: Where, *operands: Any) -> Any:
    with Call(rule.__name__, backend, *operands) as call:
        tensors = map(call.tensor, call.operands)
        return call.result(apply(lambda device, *arrays: rule(device.xp, *arrays), *tensors))


def exp(x: Any, *, backend: Where = None) -> Any:
    """e ** x."""
    return _plain(lambda xp, x: ((y := xp.exp(x)), lambda dy: dy * y), backend, x)


def log(x: Any, *, backend: Where = None) -> Any:
    """The natural logarithm."""
    return _plain(lambda xp, x: (xp.log(x), lambda dy: dy / x), backend, x)


def sqrt(x: Any, *, backend: Where = None) -> Any:
    """The square root."""
    return _plain(lambda xp, x: ((y := xp.sqrt(x)), lambda dy: dy / (2 * y)), backend, x)


def tanh(x: Any, *, backend: Where = None) -> Any:
    """The hyperbolic tangent."""
    return _plain(lambda xp, x: ((y := xp.tanh(x)), lambda dy: dy * (1 - y * y)), backend, x)


def sigmoid(x: Any, *, backend: Where = None) -> Any:
    """1 / (1 + exp(-x))."""
    return _plain(lambda xp, x: ((y := _sigmoid(xp, x)), lambda dy: dy * y * (1 - y)), backend, x)


def log_sigmoid(x: Any, *, backend: Where = None) -> Any:
    """log(sigmoid(x)), which stays finite for very negative x."""
    return _plain(lambda xp, x: (-xp.logaddexp(-x, 0), lambda dy: dy * _sigmoid(xp, -x)), backend, x)


def relu(x: Any, *, backend: Where = None) -> Any:
    """max(x, 0)."""
    return _plain(lambda xp, x: ((y := xp.maximum(x, 0)), lambda dy: dy * (y > 0)), backend, x)


def gelu(x: Any, *, backend: Where = None) -> Any:
    """x times the normal distribution's CDF: PyTorch's default, and not the approximation by tanh."""

    def rule(xp: Any, x: Array) -> Sequence[Any]:
        t, bell, tail = 1 / (1 + ERF[0] / math.sqrt(2) * xp.abs(x)), xp.exp(-0.5 * x * x), 0
        for coefficient in ERF[1]:
            tail = (tail + coefficient / 2) * t
        cdf = xp.where(x < 0, tail * bell, 1 - tail * bell)
        return x * cdf, lambda dy: dy * (cdf + x * bell / math.sqrt(2 * math.pi))

    return _plain(rule, backend, x)


def softmax(x: Any, axis: int = -1, *, backend: Where = None) -> Any:
    """exp(x), scaled to sum to 1 along the axis."""

    def rule(xp: Any, x: Array) -> Sequence[Any]:
        y = xp.exp(_below_peak(x, axis))
        y /= y.sum(axis=axis, keepdims=True)
        return y, lambda dy: y * (dy - (dy * y).sum(axis=axis, keepdims=True))

    return _plain(rule, backend, x)


def log_softmax(x: Any, axis: int = -1, *, backend: Where = None) -> Any:
    """log(softmax(x)), which stays finite for unlikely classes."""

    def rule(xp: Any, x: Array) -> Sequence[Any]:
        y = _below_peak(x, axis)
        y -= xp.log(xp.exp(y).sum(axis=axis, keepdims=True))
        return y, lambda dy: dy - xp.exp(y) * dy.sum(axis=axis, keepdims=True)

    return _plain(rule, backend, x)


def _below_peak(x: Array, axis: int) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    return x - x.max(axis=axis, keepdims=True) if x.size else x.copy()


def where(condition: Any, x: Any, y: Any, *, backend: Where = None) -> Any:
    """x where the boolean array is true, and y elsewhere. All three broadcast."""
    with Call("where", backend, x, y, indices=condition) as call:
        xp, mask = call.run.backend.xp, on_device(call.run.backend, brought(call.run.backend, condition)).copy()

        def rule(_: Backend, x: Array, y: Array) -> Sequence[Any]:
            return xp.where(mask, x, y), lambda dz: xp.where(mask, dz, 0), lambda dz: xp.where(mask, 0, dz)

        return call.result(apply(rule, *map(call.tensor, call.operands)))


def concatenate(operands: Sequence[Any], axis: int = 0, *, backend: Where = None) -> Any:
    """Joins them along an axis that they already have."""

    def rule(xp: Any, *arrays: Array) -> Sequence[Any]:
        along = normalize_axis_index(axis, arrays[0].ndim)
        if len({(x.ndim, *x.shape[:along], *x.shape[along + 1 :]) for x in arrays}) > 1:
            raise ValueError(f"Shapes {[x.shape for x in arrays]} cannot be joined along axis {axis}.")
        cuts = pairwise(accumulate((x.shape[along] for x in arrays), initial=0))
        parts = [(*[slice(None)] * along, slice(*cut)) for cut in cuts]
        return xp.concatenate(arrays, along), *(lambda dy, part=part: dy[part] for part in parts)

    if not (operands := list(operands)):
        raise ValueError("concatenate needs at least one array.")
    return _plain(rule, backend, *operands)

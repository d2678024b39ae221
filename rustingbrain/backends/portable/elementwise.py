"""Addition, activations, SwiGLU and dropout."""

from typing import TYPE_CHECKING

import numpy as np

from ..operands import Array
from .loss import sigmoid, softmax

if TYPE_CHECKING:
    from ..base import Backend

DROPOUT_BITS = 24


def mix(h: Array) -> Array:
    """Scrambles uint32 values: MurmurHash3's finaliser. Numba compiles this same function."""
    h = (h ^ (h >> np.uint32(16))) * np.uint32(0x85EBCA6B) & np.uint32(0xFFFFFFFF)
    h = (h ^ (h >> np.uint32(13))) * np.uint32(0xC2B2AE35) & np.uint32(0xFFFFFFFF)
    return h ^ (h >> np.uint32(16))


def dropout_threshold(rate: float) -> int:
    """An element is kept if the top DROPOUT_BITS of its hash reach this."""
    return round(rate * (1 << DROPOUT_BITS))


def add(backend: "Backend", a: Array, b: Array) -> Array:
    """a + b, of one shape and type."""
    return (backend.widen(a) + backend.widen(b)).astype(a.dtype, copy=False)


def activate(backend: "Backend", z: Array, name: str) -> Array:
    """One of ACTIVATIONS. "linear" returns z itself."""
    if name == "linear":
        return z
    xp, wide = backend.xp, backend.widen(z)
    if name == "relu":
        y = xp.maximum(wide, 0)
    elif name == "tanh":
        y = xp.tanh(wide)
    elif name == "softmax":
        y = softmax(xp, wide)[0]
    else:
        y = sigmoid(xp, wide) * wide if name == "swish" else sigmoid(xp, wide)
    return y.astype(z.dtype, copy=False)


def activate_backward(backend: "Backend", dy: Array, z: Array, y: Array, name: str) -> Array:
    if name == "linear":
        return dy
    dy, y = backend.widen(dy), backend.widen(y)
    if name == "relu":
        dz = dy * (y > 0)
    elif name == "tanh":
        dz = dy * (1 - y * y)
    elif name == "softmax":
        dz = y * (dy - (dy * y).sum(axis=1, keepdims=True))
    elif name == "sigmoid":
        dz = dy * y * (1 - y)
    else:
        dz = dy * (y + sigmoid(backend.xp, backend.widen(z)) * (1 - y))
    return dz.astype(z.dtype, copy=False)


def swiglu(backend: "Backend", gate_up: Array, row_scale: Array | None = None) -> Array:
    """silu(gate) * up, for the two halves of [rows, 2 * hidden], times the wide row_scale [rows]."""
    gate, up, opening = _gate_up_sigmoid(backend, gate_up)
    y = gate * opening * up
    if row_scale is not None:
        y *= row_scale[:, None]
    return y.astype(gate_up.dtype, copy=False)


def swiglu_backward(
    backend: "Backend", dy: Array, gate_up: Array, row_scale: Array | None
) -> tuple[Array, Array | None]:
    """The gradients of gate_up and row_scale."""
    gate, up, opening = _gate_up_sigmoid(backend, gate_up)
    dy, silu, drow_scale = backend.widen(dy), gate * opening, None
    if row_scale is not None:
        drow_scale = (dy * silu * up).sum(axis=1)
        dy = dy * row_scale[:, None]
    dgate = dy * up * (opening + silu * (1 - opening))
    return backend.xp.concatenate([dgate, dy * silu], axis=1).astype(gate_up.dtype, copy=False), drow_scale


def _gate_up_sigmoid(backend: "Backend", gate_up: Array) -> tuple[Array, Array, Array]:
    wide, hidden = backend.widen(gate_up), gate_up.shape[1] // 2
    gate = wide[:, :hidden]
    return gate, wide[:, hidden:], sigmoid(backend.xp, gate)


def dropout(backend: "Backend", x: Array, rate: float, key: Array, site: int, first_row: int) -> Array:
    """Zeroes a share `rate` of x and scales up the rest. It is its own backward.

    The mask is a hash of key (int32 [1]), site, first_row + row and column, the same on every backend.
    """
    xp = backend.xp
    rows = xp.arange(first_row, first_row + len(x), dtype=np.uint32)
    columns = xp.arange(x.shape[1], dtype=np.uint32)
    row_keys = mix(mix(key.astype(np.uint32) ^ np.uint32(site)) ^ rows)
    kept = mix(row_keys[:, None] ^ columns) >> np.uint32(32 - DROPOUT_BITS) >= dropout_threshold(rate)
    return xp.where(kept, backend.widen(x) / (1 - rate), 0).astype(x.dtype, copy=False)

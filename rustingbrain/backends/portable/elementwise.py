"""Addition, SwiGLU and dropout."""

import numpy as np

from ..base import Backend
from ..operands import Array

DROPOUT_BITS = 24


def mix(h: Array) -> Array:
    """Scrambles uint32 values: MurmurHash3's finaliser. Numba compiles this same function."""
    h = (h ^ (h >> np.uint32(16))) * np.uint32(0x85EBCA6B) & np.uint32(0xFFFFFFFF)
    h = (h ^ (h >> np.uint32(13))) * np.uint32(0xC2B2AE35) & np.uint32(0xFFFFFFFF)
    return h ^ (h >> np.uint32(16))


def dropout_threshold(rate: float) -> int:
    """An element is kept if the top DROPOUT_BITS of its hash reach this."""
    return round(rate * (1 << DROPOUT_BITS))


class ElementwiseKernels(Backend):
    def add(self, a: Array, b: Array) -> Array:
        return (self.widen(a) + self.widen(b)).astype(a.dtype, copy=False)

    def swiglu(self, gate_up: Array, row_scale: Array | None = None) -> Array:
        gate, up, sigmoid = self._gate_up_sigmoid(gate_up)
        y = gate * sigmoid * up
        if row_scale is not None:
            y *= row_scale[:, None]
        return y.astype(gate_up.dtype, copy=False)

    def swiglu_backward(self, dy: Array, gate_up: Array, row_scale: Array | None) -> tuple[Array, Array | None]:
        gate, up, sigmoid = self._gate_up_sigmoid(gate_up)
        dy, silu, drow_scale = self.widen(dy), gate * sigmoid, None
        if row_scale is not None:
            drow_scale = (dy * silu * up).sum(axis=1)
            dy = dy * row_scale[:, None]
        dgate = dy * up * (sigmoid + silu * (1 - sigmoid))
        return self.xp.concatenate([dgate, dy * silu], axis=1).astype(gate_up.dtype, copy=False), drow_scale

    def _gate_up_sigmoid(self, gate_up: Array) -> tuple[Array, Array, Array]:
        wide, hidden = self.widen(gate_up), gate_up.shape[1] // 2
        gate = wide[:, :hidden]
        return gate, wide[:, hidden:], 0.5 + 0.5 * self.xp.tanh(0.5 * gate)  # tanh cannot overflow

    def dropout(self, x: Array, rate: float, key: Array, site: int, first_row: int) -> Array:
        xp = self.xp
        rows = xp.arange(first_row, first_row + len(x), dtype=np.uint32)
        columns = xp.arange(x.shape[1], dtype=np.uint32)
        row_keys = mix(mix(key.astype(np.uint32) ^ np.uint32(site)) ^ rows)
        kept = mix(row_keys[:, None] ^ columns) >> np.uint32(32 - DROPOUT_BITS) >= dropout_threshold(rate)
        return xp.where(kept, self.widen(x) / (1 - rate), 0).astype(x.dtype, copy=False)

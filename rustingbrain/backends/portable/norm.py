"""Residual addition with RMSNorm."""

from ..base import Backend
from ..operands import Array


def rms_norm(backend: Backend, x: Array, branch: Array | None, gain: Array, eps: float) -> tuple[Array, Array, Array]:
    total = x if branch is None else backend.add(x, branch)
    wide = backend.widen(total)
    scale = 1 / backend.xp.sqrt((wide * wide).mean(axis=1) + eps)
    return total, (wide * scale[:, None] * gain).astype(x.dtype, copy=False), scale


def rms_norm_backward(
    backend: Backend, dy: Array, dtotal: Array | None, total: Array, scale: Array, gain: Array, dgain: Array | None
) -> Array:
    dy, unit = backend.widen(dy), backend.widen(total) * scale[:, None]
    if dgain is not None:
        dgain += (dy * unit).sum(axis=0)
    dunit = dy * gain
    dx = (dunit - unit * (dunit * unit).mean(axis=1, keepdims=True)) * scale[:, None]
    if dtotal is not None:
        dx += backend.widen(dtotal)
    return dx.astype(total.dtype, copy=False)

"""Residual addition with RMSNorm."""

from typing import TYPE_CHECKING

from ..operands import Array

if TYPE_CHECKING:
    from ..base import Backend


def rms_norm(backend: "Backend", x: Array, branch: Array | None, gain: Array, eps: float) -> tuple[Array, Array, Array]:
    """Returns total = x + branch (x itself without one), total * scale * gain, and scale.

    scale, wide [rows], is 1 / sqrt(mean(total ** 2) + eps), of total as it is stored.
    """
    total = x if branch is None else backend.add(x, branch)
    wide = backend.widen(total)
    scale = 1 / backend.xp.sqrt((wide * wide).mean(axis=1) + eps)
    return total, (wide * scale[:, None] * gain).astype(x.dtype, copy=False), scale


def rms_norm_backward(
    backend: "Backend", dy: Array, dtotal: Array | None, total: Array, scale: Array, gain: Array, dgain: Array | None
) -> Array:
    """The gradient of x, which is also that of branch. dtotal is what reached total from its other users."""
    dy, unit = backend.widen(dy), backend.widen(total) * scale[:, None]
    if dgain is not None:
        dgain += (dy * unit).sum(axis=0)
    dunit = dy * gain
    dx = (dunit - unit * (dunit * unit).mean(axis=1, keepdims=True)) * scale[:, None]
    if dtotal is not None:
        dx += backend.widen(dtotal)
    return dx.astype(total.dtype, copy=False)

"""Losses."""

from typing import TYPE_CHECKING, Any

from ..operands import Array

if TYPE_CHECKING:
    from ..base import Backend


def sigmoid(xp: Any, z: Array) -> Array:
    return 1 / (1 + xp.exp(xp.minimum(-z, 80)))  # exp(80) is finite in float32


def softmax(xp: Any, scores: Array) -> tuple[Array, Array]:
    """The softmax over the last axis, and the logsumexp with that axis kept."""
    peak = scores.max(axis=-1, keepdims=True)
    weights = xp.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    return weights / total, peak + xp.log(total)


def cross_entropy(backend: "Backend", logits: Array, targets: Array, losses: Array, gradient: bool) -> None:
    """Writes each row's loss to the wide losses [rows] and, if asked, their gradient over the logits.

    Both are zero for an ignored target.
    """
    xp, wide = backend.xp, backend.widen(logits)
    real, chosen = targets >= 0, (xp.arange(len(logits)), xp.maximum(targets, 0))
    probabilities, lse = softmax(xp, wide)
    losses[...] = xp.where(real, lse[:, 0] - wide[chosen], 0)
    if gradient:
        probabilities[chosen] -= 1
        logits[...] = xp.where(real[:, None], probabilities, 0)


def row_loss(backend: "Backend", name: str, x: Array, targets: Array, weights: Array | None, losses: Array) -> Array:
    """Writes one of LOSSES, times weights [rows], to losses [rows]. Returns the gradient of their sum, in x's type.

    targets are wide and shaped like x. "mse" compares x itself; the cross-entropies take x as logits. "mse" and
    "binary_cross_entropy" are means over the columns.
    """
    xp, wide = backend.xp, backend.widen(x)
    if name == "cross_entropy":
        probabilities, lse = softmax(xp, wide)
        each, gradient = targets * (lse - wide), probabilities - targets
    elif name == "binary_cross_entropy":
        softplus = xp.logaddexp(wide, 0)
        each, gradient = softplus - wide * targets, xp.exp(wide - softplus) - targets
    else:
        error = wide - targets
        each, gradient = error * error, error + error
    losses[...] = each.sum(axis=1) if x.shape[1] > 1 else each[:, 0]
    if name != "cross_entropy" and x.shape[1] > 1:
        losses /= x.shape[1]
        gradient /= x.shape[1]
    if weights is not None:
        losses *= weights
        gradient *= weights[:, None]
    return gradient.astype(x.dtype, copy=False)

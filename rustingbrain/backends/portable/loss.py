"""Cross-entropy."""

from typing import Any

from ..base import Backend
from ..operands import Array


def softmax(xp: Any, scores: Array) -> tuple[Array, Array]:
    """The softmax over the last axis, and the logsumexp with that axis kept."""
    peak = scores.max(axis=-1, keepdims=True)
    weights = xp.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    return weights / total, peak + xp.log(total)


class LossKernels(Backend):
    def cross_entropy(self, logits: Array, targets: Array, losses: Array, gradient: bool) -> None:
        xp, wide = self.xp, self.widen(logits)
        real, chosen = targets >= 0, (xp.arange(len(logits)), xp.maximum(targets, 0))
        probabilities, lse = softmax(xp, wide)
        losses[...] = xp.where(real, lse[:, 0] - wide[chosen], 0)
        if gradient:
            probabilities[chosen] -= 1
            logits[...] = xp.where(real[:, None], probabilities, 0)

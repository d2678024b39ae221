"""Draws tokens from logits."""

import math
from typing import TYPE_CHECKING

import numpy as np

from ..operands import BANNED, SEEN, Array, Sampling

if TYPE_CHECKING:
    from ..base import Backend


def sample(backend: "Backend", logits: Array, marks: Array, shares: Array, sampling: Sampling, tokens: Array) -> None:
    """Draws tokens, int32 [rows], from wide logits [rows, vocab], and marks them SEEN in marks, int8 like logits.

    A token is the first id at which the probabilities so far sum to more than the row's share, wide and below 1.
    It is -1 if the logit of an id that is not BANNED is not finite.
    """
    xp, penalty, wide = backend.xp, sampling.repetition_penalty, logits.dtype.type
    with np.errstate(all="ignore"):
        scores = xp.where(marks == SEEN, xp.where(logits > 0, logits / penalty, logits * penalty), logits)
        sound = (xp.isfinite(scores) | (marks == BANNED)).all(axis=1)
        scores = xp.where(marks == BANNED, wide(-np.inf), scores)
        if sampling.sharpness == math.inf:
            drawn = scores.argmax(axis=1)
        else:
            running = _weights(backend, scores.max(axis=1, keepdims=True) - scores, sampling).cumsum(1, np.float64)
            drawn = (running > shares[:, None] * running[:, -1:]).argmax(axis=1)
    tokens[...] = xp.where(sound, drawn, -1)
    marks[...] = xp.where(xp.arange(marks.shape[1]) == tokens[:, None], np.int8(SEEN), marks)


def _weights(backend: "Backend", gaps: Array, sampling: Sampling) -> Array:
    """Proportional to the probabilities, from how far each score lies below the highest."""
    xp, zero, top_k = backend.xp, gaps.dtype.type(0), sampling.top_k
    weights = xp.exp(gaps * -sampling.sharpness)
    if top_k is not None and top_k < gaps.shape[1]:
        weights = xp.where(gaps <= xp.sort(gaps, axis=1)[:, top_k - 1 : top_k], weights, zero)
    if sampling.top_p < 1:
        order = xp.arange(len(gaps))[:, None], gaps.argsort(axis=1)
        running = weights[order].cumsum(1, np.float64)
        enough = xp.where(running >= sampling.top_p * running[:, -1:], gaps[order], zero + np.inf)
        weights = xp.where(gaps <= enough.min(axis=1, keepdims=True), weights, zero)
    return xp.where(weights >= sampling.min_p, weights, zero)

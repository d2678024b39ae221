"""Draws tokens. Nothing is sorted: a cut among the logits is found by bisection, a pass over them for each bit."""

import math
from typing import Any

import numpy as np

from ..operands import BANNED, SEEN, Array, Sampling
from .jit import helper
from .launch import PoolBackend, kernel
from .simd import at, exp, if_at_most, keep_lanes, load, max_lane, maximum, splat, store, sum_lanes
from .target import LANES

INFINITY_BITS = 0x7F800000
SPAN = 16 * LANES
"""Weights that the draw passes over at a time."""


@helper
def _within(gaps: Any, amounts: Any, n: int, reach: float) -> float:
    """The sum of the amounts whose gap is at most `reach`. Both are padded to whole spans."""
    a = b = splat(0)
    for j in range(0, n, 2 * LANES):
        k, stop = j + LANES, j + 2 * LANES
        a += if_at_most(load(gaps, j, stop), reach, load(amounts, j, stop), 0)
        b += if_at_most(load(gaps, k, stop), reach, load(amounts, k, stop), 0)
    return sum_lanes(a + b)


@helper
def _min_reach(gaps: Any, amounts: Any, n: int, wanted: float) -> Any:
    """The least reach within which lies `wanted`. Floats that are not negative are ordered as their bits are."""
    low, high = 0, INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        if _within(gaps, amounts, n, np.int32(middle).view(np.float32)) >= wanted:
            high = middle
        else:
            low = middle + 1
    return np.int32(low).view(np.float32)


@helper
def _draw(weights: Any, n: int, share: float) -> int:
    """The id at that share of the weights. Where rounding passes them all, it is the last that has any."""
    left, start = share * _within(weights, weights, n, math.inf), 0
    for span in range(0, n, SPAN):
        sums = splat(0)
        for j in range(span, span + SPAN, LANES):
            sums += load(weights, j, j + LANES)
        total = sum_lanes(sums)
        if total > 0:
            start = span
            if left < total:
                break
            left -= total
    else:
        left = math.inf
    token = start
    for j in range(start, start + SPAN):
        if weights[j] > 0:
            token, left = j, left - weights[j]
            if left < 0:
                break
    return token


@helper
def _pick(logits: Any, marks: Any, n: int, settings: Any, share: float, scratch: Array) -> int:
    sharpness, top_k, top_p, min_p, penalty = settings
    gaps, weights, padded = at(scratch, 0), at(scratch, 1), scratch.shape[1]
    peaks, faults = splat(-math.inf), splat(0)
    for j in range(0, padded, LANES):
        mark, x = keep_lanes(load(marks, j, n), 0, n - j, BANNED), load(logits, j, n)
        if penalty != 1:
            x = if_at_most(SEEN, mark, if_at_most(x, 0, x * penalty, x / penalty), x)
        faults += if_at_most(BANNED, mark, 0, x * 0)
        peaks = maximum(store(gaps, j, padded, if_at_most(BANNED, mark, -math.inf, x)), peaks)
    peak = max_lane(peaks)
    if sum_lanes(faults) != 0 or peak == -math.inf:
        return -1
    if sharpness == math.inf:
        j = 0
        while max_lane(load(gaps, j, padded)) != peak:
            j += LANES
        while gaps[j] != peak:
            j += 1
        return j

    for j in range(0, padded, LANES):
        store(gaps, j, padded, peak - load(gaps, j, padded))
        store(weights, j, padded, 1)
    reach = _min_reach(gaps, weights, padded, top_k) if top_k < n else math.inf
    for j in range(0, padded, LANES):
        gap = load(gaps, j, padded)
        store(weights, j, padded, if_at_most(gap, reach, exp(gap * -sharpness), 0))
    if top_p < 1:
        reach = _min_reach(gaps, weights, padded, top_p * _within(gaps, weights, padded, math.inf))
    for j in range(0, padded if top_p < 1 or min_p else 0, LANES):
        weight = if_at_most(load(gaps, j, padded), reach, load(weights, j, padded), 0)
        store(weights, j, padded, if_at_most(min_p, weight, weight, 0))
    return _draw(weights, padded, share)


@kernel
def _sample(
    task: int, thread: int, logits: Array, marks: Array, shares: Array, settings: Any, tokens: Array, scratch: Array
) -> None:
    token = _pick(at(logits, task), at(marks, task), logits.shape[1], settings, shares[task], scratch[thread])
    tokens[task] = token
    if token >= 0:
        marks[task, token] = SEEN


def sample(backend: PoolBackend, logits: Array, marks: Array, shares: Array, sampling: Sampling, tokens: Array) -> None:
    rows, vocab = logits.shape
    numbers = sampling.sharpness, min(sampling.top_k or vocab, vocab), sampling.top_p, sampling.min_p
    settings = tuple(map(float, (*numbers, sampling.repetition_penalty)))
    _sample(
        backend.threads, rows, logits, marks, shares, settings, tokens, backend.scratch(2, -(-vocab // SPAN) * SPAN)
    )

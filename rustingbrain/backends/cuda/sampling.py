"""Draws tokens, one program a row. Nothing is sorted: a cut among the logits is found a bit at a time."""

import math

import triton
import triton.language as tl
from triton.language import constexpr

from .. import operands
from ..operands import Array, Sampling
from .launch import TritonBackend, load_float32, power_of_two

SEEN, BANNED = constexpr(operands.SEEN), constexpr(operands.BANNED)
EVERYTHING = constexpr(2**31 - 1)
MAX_BLOCK = 4096


@triton.jit
def _scores(row, column, VOCAB):
    """The penalised logits, with minus infinity for ids that cannot be drawn, and which ids can."""
    logits, marks, penalty = row
    x, mark = load_float32(logits + column, column < VOCAB), tl.load(marks + column, column < VOCAB, other=BANNED)
    x = tl.where(mark == SEEN, tl.where(x > 0, x / penalty, x * penalty), x)
    return tl.where(mark == BANNED, float("-inf"), x), mark != BANNED


@triton.jit
def _weights(row, column, peak, sharpness, reach, least, VOCAB):
    """Zero past `reach` and below `least`. Also the bits of each gap to the peak, which are ordered as gaps are."""
    scores, _ = _scores(row, column, VOCAB)
    gaps = (peak - scores).to(tl.int32, bitcast=True)
    weights = tl.exp((scores - peak) * sharpness)
    return tl.where((gaps <= reach) & (weights >= least), weights, 0.0), gaps


@triton.jit
def _within(row, peak, sharpness, reach, least, COUNT, VOCAB, BLOCK):
    """The weight, or with COUNT the number, of the ids within reach."""
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        weights, gaps = _weights(row, start + tl.arange(0, BLOCK), peak, sharpness, reach, least, VOCAB)
        sums += (gaps <= reach).to(tl.float32) if COUNT else weights
    return tl.sum(sums)


@triton.jit
def _least_reach(row, peak, sharpness, wanted, COUNT, VOCAB, BLOCK):
    reach, bit = tl.full([], EVERYTHING, tl.int32), tl.full([], 1 << 30, tl.int32)
    for _ in range(31):
        enough = _within(row, peak, sharpness, reach - bit, 0.0, COUNT, VOCAB, BLOCK) >= wanted
        reach, bit = tl.where(enough, reach - bit, reach), bit // 2
    return reach


@triton.jit
def _sample(logits, marks, shares, tokens, penalty, sharpness, top_k, top_p, min_p, VOCAB: constexpr, BLOCK: constexpr):
    """A sharpness of None is greedy, and a top_k or top_p of None cuts nothing."""
    index = tl.program_id(0).to(tl.int64)
    row, first = (logits + index * VOCAB, marks + index * VOCAB, penalty), tl.arange(0, BLOCK)
    peaks, best, faults = tl.full([BLOCK], float("-inf"), tl.float32), first, tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        scores, allowed = _scores(row, start + first, VOCAB)
        faults |= (allowed & ~(tl.abs(scores) < float("inf"))).to(tl.int32)
        best, peaks = tl.where(scores > peaks, start + first, best), tl.where(scores > peaks, scores, peaks)
    peak = tl.max(peaks)
    token = tl.min(tl.where(peaks == peak, best, VOCAB))
    if sharpness is not None:
        reach = tl.full([], EVERYTHING, tl.int32)
        if top_k is not None:
            reach = _least_reach(row, peak, sharpness, top_k, True, VOCAB, BLOCK)
        if top_p is not None:
            wanted = top_p * _within(row, peak, sharpness, reach, 0.0, False, VOCAB, BLOCK)
            reach = tl.minimum(_least_reach(row, peak, sharpness, wanted, False, VOCAB, BLOCK), reach)
        left = tl.load(shares + index) * _within(row, peak, sharpness, reach, min_p, False, VOCAB, BLOCK)
        # The last id with any weight that starts at or below the share, so that no rounding can pass them all.
        for start in range(0, VOCAB, BLOCK):
            weights, _ = _weights(row, start + first, peak, sharpness, reach, min_p, VOCAB)
            last = tl.max(tl.where((weights > 0) & (tl.cumsum(weights, 0) - weights <= left), start + first, -1))
            token, left = tl.where(last >= 0, last, token), left - tl.sum(weights)
    sound = tl.max(faults) == 0
    tl.store(tokens + index, tl.where(sound, token, -1))
    tl.debug_barrier()  # every thread has read its marks
    tl.store(marks + index * VOCAB + token, SEEN, sound)


def sample(
    backend: TritonBackend, logits: Array, marks: Array, shares: Array, sampling: Sampling, tokens: Array
) -> None:
    (rows, vocab), top_k = logits.shape, sampling.top_k
    settings = (
        float(sampling.repetition_penalty),
        None if sampling.sharpness == math.inf else sampling.sharpness,
        float(top_k) if top_k and top_k < vocab else None,
        float(sampling.top_p) if sampling.top_p < 1 else None,
        float(sampling.min_p),
    )
    block = min(power_of_two(vocab), MAX_BLOCK)
    options = dict(VOCAB=vocab, BLOCK=block, warps=max(block // 256, 4))
    backend.launch(_sample, (rows,), logits, marks, shares, tokens, *settings, **options)

"""Cross-entropy."""

import math
from typing import Any

from ..operands import FLOAT32, Array
from . import memory
from .jit import helper
from .launch import PoolBackend, kernel, task_rows
from .simd import at, exp, keep_lanes, load, max_lane, maximum, splat, store, sum_lanes
from .target import LANES


@helper
def exponentials(scores: Any, n: int, weights: Any) -> tuple[float, float]:
    """Writes exp(scores - their peak) to the float32 row `weights`. Returns the sum, and the logsumexp."""
    peaks, sums = splat(-math.inf), splat(0)
    for j in range(0, n, LANES):
        peaks = maximum(keep_lanes(load(scores, j, n), 0, n - j, -math.inf), peaks)
    peak = max_lane(peaks)
    for j in range(0, n, LANES):
        sums += keep_lanes(store(weights, j, n, exp(load(scores, j, n) - peak)), 0, n - j, 0)
    return sum_lanes(sums), peak + math.log(sum_lanes(sums))


@kernel
def _cross_entropy(
    task: int, thread: int, size: int, logits: Array, targets: Array, losses: Array, gradient: bool, scratch: Array
) -> None:
    n, weights = logits.shape[1], at(scratch, thread)
    for i in task_rows(task, size, len(logits)):
        row, target = at(logits, i), targets[i]
        if target < 0:
            losses[i] = 0
            for j in range(0, n if gradient else 0, LANES):
                store(row, j, n, 0)
            continue
        total, lse = exponentials(row, n, weights)
        losses[i] = lse - sum_lanes(load(row, target, target + 1))
        if gradient:
            weights[target] -= total
            for j in range(0, n, LANES):
                store(row, j, n, load(weights, j, n) * (1 / total))


def cross_entropy(backend: PoolBackend, logits: Array, targets: Array, losses: Array, gradient: bool) -> None:
    scratch = memory.scratches(backend.threads, (logits.shape[1:], FLOAT32))
    backend.launch_rows(_cross_entropy, logits, targets, losses, gradient, *scratch)

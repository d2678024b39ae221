"""Times work on a device that may run behind the host."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from .workloads import Workload

MAX_IN_FLIGHT = 64
_steps = itertools.count(1)


def time_calls(call: Callable[[], Any], finish: Callable[[Any], Any], seconds: float, rounds: int) -> list[float]:
    """Seconds a call, in each of `rounds` that last about `seconds` and end with finish(the last result).

    Calls go out in growing bursts, so that a GPU stays busy and yet never has much more than a round queued.
    """
    times = []
    for _ in range(rounds):
        start, done, burst = time.perf_counter(), 0, 1
        while burst > 0:
            for _ in range(burst):
                result = call()
            finish(result)
            done, elapsed = done + burst, time.perf_counter() - start
            burst = min(int((seconds - elapsed) * done / elapsed), MAX_IN_FLIGHT * done)
        times.append(elapsed / done)
    return times


def time_steps(trainer: Any, workload: Workload, seconds: float, rounds: int) -> list[float]:
    """For anything with a Trainer's `step`. Batches vary, and are drawn before the clock starts."""
    batches = itertools.cycle([workload.batch(next(_steps)) for _ in range(8)])
    return time_calls(lambda: trainer.step(*next(batches)), float, seconds, rounds)

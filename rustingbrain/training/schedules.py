"""A schedule maps a step, counted from 0, to a multiple of the optimiser's learning rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ..checks import number, whole_number

Schedule = Callable[[int], float]


@dataclass(frozen=True)
class WarmupCosine:
    """A straight rise over `warmup` steps, then half a cosine down to `floor` at `steps`, where it stays."""

    steps: int
    warmup: int = 0
    floor: float = 0.0

    def __post_init__(self) -> None:
        whole_number("steps", self.steps)
        whole_number("warmup", self.warmup, least=0)
        number("floor", self.floor, zero=True)

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return (step + 1) / self.warmup
        progress = min(1.0, (step - self.warmup) / max(1, self.steps - self.warmup))
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2

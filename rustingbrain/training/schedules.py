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
        return self.floor + (1 - self.floor) * (self._after_warmup(step) if step < self.steps else 0)

    def _after_warmup(self, step: int) -> float:
        return (1 + math.cos(math.pi * (step - self.warmup) / (self.steps - self.warmup))) / 2


@dataclass(frozen=True)
class WarmupStableDecay(WarmupCosine):
    """The same rise, then the full rate, and a straight fall to `floor` over the last `decay` share of the steps."""

    decay: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        if number("decay", self.decay) > 1:
            raise ValueError(f"decay is a share of the steps, at most 1, not {self.decay!r}.")

    def _after_warmup(self, step: int) -> float:
        return min(1.0, (self.steps - step) / max(1, min(self.decay * self.steps, self.steps - self.warmup)))

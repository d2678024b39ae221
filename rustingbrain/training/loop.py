"""Runs a Trainer over batches for a budget, with validation and reports."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..checks import number, whole_number
from ..data.batches import spread_sample
from .schedules import WarmupCosine
from .trainer import Loss, Trainer

Batch = tuple[np.ndarray, np.ndarray]

WARMUP_SHARE, MOST_WARMUP = 0.15, 1000
N_VALIDATIONS = 10
REPORT_SECONDS = 0.25
"""A report reads from the device, which makes a GPU wait for the host."""
MOST_SKIPPED = 10
WHOLE_VALIDATION = 1 << 17
"""The last validation covers at least this many held-out tokens, or a tenth of those trained on if that is more."""


class DivergedError(ArithmeticError):
    """Gradients stopped being finite."""


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever of these comes first."""

    steps: int | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        if self.steps is not None or self.minutes is None:
            whole_number("steps", self.steps)
        if self.minutes is not None:
            number("minutes", self.minutes)

    def spent(self, step: int, seconds: float) -> float:
        return min(1.0, max(step / (self.steps or math.inf), seconds / 60 / (self.minutes or math.inf)))

    def schedule(self, step: int, spent: float) -> float:
        """Warm up, then decay to zero at the end, which under a time limit is forecast from the pace so far."""
        steps = round(step / spent) if spent else self.steps or sys.maxsize
        return WarmupCosine(steps, min(math.ceil(steps * WARMUP_SHARE), MOST_WARMUP))(step)


@dataclass
class History:
    """How a run went, or is going."""

    losses: list[float] = field(default_factory=list)
    """Each step's training loss."""
    val_losses: dict[int, float] = field(default_factory=dict)
    """By the number of steps taken."""
    tokens: int = 0
    tokens_per_second: float = 0.0
    """While stepping: without validation, and without the first step, which may compile kernels."""
    seconds: float = 0.0
    spent: float = 0.0
    """The share of the budget."""
    skipped_updates: int = 0

    @property
    def steps(self) -> int:
        return len(self.losses)

    @property
    def loss(self) -> float:
        """The mean training loss of the last few steps."""
        return float(np.mean(self.losses[-min(20, 1 + self.steps // 10) :]))

    @property
    def val_loss(self) -> float | None:
        return self.val_losses[max(self.val_losses)] if self.val_losses else None


def run(
    trainer: Trainer,
    batches: Callable[[int], Batch],
    budget: Budget,
    validation: Batch | None,
    report: Callable[[History], None],
) -> History:
    history, step, validated_tokens = History(), 0, 0
    unread: list[Loss] = []
    # The clock starts after the first step.
    start = reported = math.inf
    validating, next_validation = 0.0, 1 / N_VALIDATIONS
    trainer.schedule = lambda _: budget.schedule(step, history.spent)

    while history.spent < 1:
        inputs, targets = batches(step)
        unread.append(trainer.step(inputs, targets))
        step, history.tokens = step + 1, history.tokens + inputs.size
        now = time.perf_counter()
        history.spent = budget.spent(step, max(0, now - start))
        validate = validation is not None and history.spent >= next_validation
        if step > 1 and history.spent < 1 and not validate and now < reported + REPORT_SECONDS:
            continue

        history.losses += map(float, unread)
        unread.clear()
        _check_finite(trainer, history)
        reported = time.perf_counter()
        start = min(start, reported)
        if step > 1:
            history.tokens_per_second = (history.tokens - inputs.size) / (reported - start - validating)
        if validate and validation is not None:
            # A token costs a third as much to validate as to train, so those on the way take about 3% of the run.
            on_the_way = max((history.tokens - validated_tokens) // 10, inputs.size)
            most = on_the_way if history.spent < 1 else max(WHOLE_VALIDATION, history.tokens // 10)
            history.val_losses[step] = trainer.evaluate(*spread_sample(validation, most))
            next_validation = min(1, (math.floor(history.spent * N_VALIDATIONS + 1e-9) + 1) / N_VALIDATIONS)
            validating, validated_tokens = validating + time.perf_counter() - reported, history.tokens
        history.seconds = time.perf_counter() - start
        report(history)
    return history


def _check_finite(trainer: Trainer, history: History) -> None:
    history.skipped_updates = trainer.skipped_updates
    if (skipped := trainer.skipped_in_a_row) >= MOST_SKIPPED or (
        skipped and history.spent >= 1 and not math.isfinite(history.losses[-1])
    ):
        raise DivergedError(
            f"Training diverged: since step {history.steps - skipped + 1} no gradient was finite. "
            f"Try a learning rate below {trainer.optimizer.lr:g}."
        )

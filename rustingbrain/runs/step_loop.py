"""Runs a Trainer over batches for a budget, with validation, reports and checkpoints."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..data.batches import Batch
from ..formats.metrics import Line
from ..training.distributed import World
from ..training.evaluation import expert_load
from ..training.schedules import WarmupCosine, WarmupStableDecay
from ..training.settings import RunSettings
from ..training.trainer import Loss, Trainer

WARMUP_SHARE, MUON_WARMUP_SHARE, MAX_WARMUP = 0.15, 0.02, 1000
DECAY_SHARE = 0.6
N_VALIDATIONS = 10
REPORT_SECONDS = 0.25
"""A report reads from the device, which makes a GPU wait for the host."""
MAX_SKIPPED = 10
WHOLE_VALIDATION = 1 << 17
"""The last validation covers at least this many held-out tokens, or a tenth of those trained on if that is more."""
MAX_SAMPLED, MAX_VALIDATED = 1 << 20, 1 << 24
LOAD_STEPS, LOAD_TOKENS = 100, 4096
"""How often the experts' load is measured, and on how much text."""


class DivergedError(ArithmeticError):
    """Gradients stopped being finite."""


@dataclass(frozen=True)
class TrainingData:
    batch: Callable[[int], Batch]
    """Of a step. It depends on nothing else, so a resumed run needs no position in the data."""
    validation: Callable[[int], Batch] | None
    """About so many held-out tokens, or all that there are."""
    fingerprint: str
    bytes_per_token: float
    description: str


@dataclass
class History:
    """How a run went, or is going. With the Trainer's state it is all that a resumed run needs."""

    losses: list[float] = field(default_factory=list)
    """Each step's training loss."""
    val_losses: dict[int, float] = field(default_factory=dict)
    """By the number of steps taken."""
    tokens: int = 0
    tokens_per_second: float = 0.0
    """While stepping: without validation and saving, and without the first step, which may compile kernels."""
    seconds: float = 0.0
    spent: float = 0.0
    """The share of the budget."""
    skipped_updates: int = 0
    interrupted: int = 0
    """The number of the signal that stopped the run early, if one did."""
    rate_share: float = 0.0
    """What the schedule gave for the last step."""
    sample_tokens: int = 0
    """Validations on the way all take this many, so that they compare."""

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


def share_spent(settings: RunSettings, step: int, seconds: float) -> float:
    return min(1.0, max(step / settings.most_steps, seconds / 60 / (settings.minutes or math.inf)))


def _rate_share(settings: RunSettings, step: int, history: History) -> float:
    """Warm up, and decay to zero at the end, which under a time limit is forecast from the pace so far."""
    steps = round(step / history.spent if history.spent else min(settings.most_steps, sys.maxsize))
    warmup = settings.warmup
    if warmup is None:
        warmup = min(math.ceil(steps * (MUON_WARMUP_SHARE if settings.uses_muon else WARMUP_SHARE)), MAX_WARMUP)
    wsd = settings.schedule == "wsd"
    share = (WarmupStableDecay(steps, warmup, decay=DECAY_SHARE) if wsd else WarmupCosine(steps, warmup))(step)
    return min(share, history.rate_share + 1 / max(warmup, 1))  # a run that was given more budget warms up again


def _tenths(spent: float) -> int:
    return N_VALIDATIONS + 1 if spent >= 1 else math.floor(spent * N_VALIDATIONS + 1e-9)


def run(
    trainer: Trainer,
    data: TrainingData,
    settings: RunSettings,
    history: History,
    world: World,
    stop_signal: Callable[[], int],
    report: Callable[[list[Line]], None],
    save: Callable[[float | None], None] | None,
) -> None:
    """Goes on from `history`, and keeps it current. `save` is given the loss that ranks the checkpoint, if any."""
    step = first = history.steps
    history.spent = share_spent(settings, step, history.seconds)
    trainer.schedule = lambda _: history.rate_share
    unread: list[tuple[Loss, Line]] = []
    # The clock starts after the first step.
    start, reported, saved = math.inf, -math.inf, history.seconds
    stepping, timed_tokens = 0.0, 0
    resumed, resumed_tokens = 0.0, history.tokens

    while history.spent < 1 and not history.interrupted:
        inputs, targets = data.batch(step)
        history.rate_share = _rate_share(settings, step, history)
        step, history.tokens = step + 1, history.tokens + targets.size
        line: Line = {"step": step, "tokens": history.tokens, "learning_rate": trainer.learning_rate}
        unread.append((trainer.step(inputs, targets), line))

        # Every process must decide alike, so all go by the first one's clock and anyone's signal.
        clocks, signals = zip(
            *world.gather_all((max(history.seconds, time.perf_counter() - start), stop_signal())), strict=True
        )
        history.seconds, history.interrupted = clocks[0], max(signals)
        before, history.spent = history.spent, share_spent(settings, step, history.seconds)
        if history.spent >= 1:
            history.interrupted = 0
        ending = history.spent >= 1 or history.interrupted > 0
        every = settings.save_every
        due = save is not None and (
            step % every == 0 if every else history.seconds - saved >= 60 * settings.save_minutes
        )
        validate = (due or _tenths(history.spent) > _tenths(before)) and not history.interrupted
        if not (ending or validate or step % LOAD_STEPS == 0 or history.seconds >= reported + REPORT_SECONDS):
            continue

        for loss, its_line in unread:
            history.losses.append(float(loss))
            its_line |= _in_both_units("", history.losses[-1], data)
        _check_finite(trainer, history)
        line |= {"seconds": history.seconds, "gradient_norm": trainer.gradient_norm}
        now = time.perf_counter()
        if step == first + 1:
            start = now - history.seconds
        else:
            line["tokens_per_second"] = (history.tokens - resumed_tokens) / (now - resumed)
            stepping, timed_tokens = stepping + now - resumed, timed_tokens + history.tokens - resumed_tokens
            history.tokens_per_second = timed_tokens / stepping

        if validate and data.validation:
            history.val_losses[step] = trainer.evaluate(*data.validation(_tokens_to_validate(history, targets.size)))
            line |= _in_both_units("val_", history.val_losses[step], data)
        if (validate or step % LOAD_STEPS == 0) and world.rank == 0 and trainer.model.config.n_experts:  # type: ignore[attr-defined]
            sample = data.validation(LOAD_TOKENS) if data.validation else data.batch(0)
            line["expert_load"] = expert_load(trainer.model, *sample, LOAD_TOKENS)
        report([its_line for _, its_line in unread])
        if save and (due or ending):
            rank = history.val_losses.get(step)
            if history.spent >= 1 and data.validation:  # on the same sample as the others, in case the run is extended
                rank = trainer.evaluate(*data.validation(_sample_tokens(history, targets.size)))
            save(rank)
            saved = history.seconds
        unread.clear()
        reported, resumed, resumed_tokens = history.seconds, time.perf_counter(), history.tokens


def _in_both_units(prefix: str, loss: float, data: TrainingData) -> Line:
    return {f"{prefix}loss": loss, f"{prefix}bits_per_byte": loss / math.log(2) / data.bytes_per_token}


def _tokens_to_validate(history: History, batch_tokens: int) -> int:
    """A token costs a third as much to validate as to train, so validations take about 3% of a run."""
    if history.spent >= 1:
        return min(max(WHOLE_VALIDATION, history.tokens // 10), MAX_VALIDATED)
    return _sample_tokens(history, batch_tokens)


def _sample_tokens(history: History, batch_tokens: int) -> int:
    history.sample_tokens = history.sample_tokens or min(max(history.tokens // 10, batch_tokens), MAX_SAMPLED)
    return history.sample_tokens


def _check_finite(trainer: Trainer, history: History) -> None:
    history.skipped_updates = trainer.skipped_updates
    if (skipped := trainer.skipped_in_a_row) >= MAX_SKIPPED or (
        skipped and history.spent >= 1 and not math.isfinite(history.losses[-1])
    ):
        raise DivergedError(
            f"Training diverged: since step {history.steps - skipped + 1} no gradient was finite. "
            f"Try a learning rate below {trainer.optimizer.lr:g}."
        )

"""Takes a language model through a run: the memory plan, the loop, progress, metrics, checkpoints and signals."""

import math
import signal
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from ..checks import whole_number
from ..formats import checkpoints, tensors
from ..formats import run as run_format
from ..formats.metrics import Line, MetricsLog
from ..models.transformer import Transformer
from ..progress import progress_bar, say
from ..training.memory_plan import plan_memory
from ..training.settings import RunSettings
from ..training.trainer import Trainer
from . import step_loop
from .run import Run
from .step_loop import History, TrainingData


def run_training(
    lm: Transformer,
    data: TrainingData,
    settings: RunSettings,
    run: Run,
    save_model: Callable[[Path], None],
    progress: bool = True,
    first_step: int = 0,
) -> History:
    """Train `lm`, which holds the weights of `run.checkpoint` if there is one, with completed settings.

    `save_model` writes into each checkpoint and, at the end, into the run's folder, whatever that holds.
    """
    world, history = run.world, History()
    stored: dict[str, Any] = {}
    progress = progress and world.rank == 0
    machine = {"backend": lm.backend.name, "precision": lm.precision, "processes": world.size}
    if run.checkpoint:
        history, stored = _read_checkpoint(run.checkpoint, data, settings)
    # The same micro-batches give the same bits.
    most = stored.get("micro_batch_size") if stored.get("machine") == machine else None
    plan = plan_memory(lm, lm.backend, lm.dtype, settings, world, most)
    if progress:
        say(lm.where + (f"; {world.size} processes" if world.size > 1 else ""))
        say(f"{lm.n_parameters:,} parameters; {data.description}")
        say(plan.summary())
    trainer = Trainer(
        lm,
        settings.make_optimizer(),
        settings.clip_norm,
        micro_batch_size=plan.micro_batch_size,
        recompute=plan.recompute,
        moments=settings.moments,
        world=world,
    )
    trainer.steps = first_step
    if run.checkpoint:
        with tensors.opened([run.checkpoint / checkpoints.STATE], run_format.RECORD) as read:
            read.unread.clear()  # each process takes only its own part
            trainer.load_state(read)
        if progress:
            say(f"Resuming after step {history.steps:,}")

    log, out = None, run.out if world.rank == 0 else None
    if out:
        run_format.begin(out, run.given, run.settings, afresh=not run.checkpoint)
        run.provisional = False
        log = MetricsLog(out, history.steps)
    facts = {"data": data.fingerprint, "machine": machine, "micro_batch_size": plan.micro_batch_size}
    save = partial(_save_checkpoint, out, trainer, history, facts, save_model, settings.keep) if run.out else None
    with _stop_signals(saving=save is not None) as received, progress_bar(progress) as show:

        def report(lines: list[Line]) -> None:
            show(history.spent, _status(history))
            if log:
                with _survived("Metrics are not being written"):
                    log.write(lines)

        step_loop.run(trainer, data, settings, history, world, received, report, save)
        if out and not history.interrupted:
            save_model(out)
        world.barrier()
    if history.interrupted and progress:
        say(f"Stopped after step {history.steps:,}." + (f" To go on: --out {out} --resume" if out else ""))
    return history


def _read_checkpoint(checkpoint: Path, data: TrainingData, settings: RunSettings) -> tuple[History, dict[str, Any]]:
    with checkpoints.reading(checkpoint / checkpoints.PROGRESS) as stored:
        step, fingerprint = int(stored["step"]), stored["data"]
        whole_number("micro_batch_size", stored["micro_batch_size"])
    with checkpoints.reading(checkpoint / checkpoints.HISTORY) as fields:
        val_losses = {int(at): float(loss) for at, loss in fields["val_losses"].items()}
        typed = {name: type(empty)(fields[name]) for name, empty in vars(History()).items()}
        history = replace(History(**typed), val_losses=val_losses, interrupted=0)
        if history.steps != step:
            raise ValueError(f"it has {history.steps} losses for {step} steps")
    if fingerprint != data.fingerprint:
        raise ValueError(
            f"The text is not what {checkpoint} was trained on: a file has changed, come or gone. "
            "Restore it to resume, or go on with other text by rustingbrain finetune."
        )
    if step > settings.most_steps:
        flag = "--steps" if settings.most_steps == settings.steps else "--tokens"
        raise ValueError(f"{flag} ends the run at step {settings.most_steps:,}, but it has reached step {step:,}.")
    if history.spent < 1 and settings.minutes and history.seconds >= 60 * settings.minutes:
        raise ValueError(
            f"--minutes is the whole run's time, and it has had {history.seconds / 60:.3g} already. Give more."
        )
    return history, stored


def _save_checkpoint(
    out: Path | None,
    trainer: Trainer,
    history: History,
    facts: dict[str, Any],
    save_model: Callable[[Path], None],
    keep: int,
    val_loss: float | None,
) -> None:
    """Every process gives its part of the state, and the one with the folder writes."""
    state = (tensor for _, tensor in trainer.state())
    if out:
        rank = val_loss if val_loss is not None and math.isfinite(val_loss) else None
        # A run that goes on may find room next time, and one that has ended needs what room there is for its model.
        with _survived(f"No checkpoint at step {history.steps:,}", fatal=history.interrupted > 0):
            progress, layout = facts | {"val_loss": rank}, trainer.state_layout()
            checkpoints.write(out, history.steps, progress, vars(history), save_model, layout, state)
            checkpoints.prune(out, keep)
    deque(state, maxlen=0)


@contextmanager
def _survived(what: str, fatal: bool = False) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"{what}: {error}. Earlier checkpoints are intact."
        if fatal:
            raise OSError(message) from None
        warnings.warn(message, stacklevel=1)


@contextmanager
def _stop_signals(saving: bool) -> Iterator[Callable[[], int]]:
    """Yields a function that gives the signal received, or 0. A second Ctrl-C interrupts at once."""
    received = 0

    def note(number: int, _: object) -> None:
        nonlocal received
        if received == number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    wanted = [signal.SIGINT, signal.SIGTERM][: 1 + saving]
    ours = wanted if threading.current_thread() is threading.main_thread() else []
    earlier = {number: signal.signal(number, note) for number in ours}
    try:
        yield lambda: received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _status(history: History) -> str:
    parts = [f"step {history.steps}", f"loss {history.loss:.3f}"]
    if history.val_loss is not None:
        parts.append(f"val {history.val_loss:.3f}")
    if history.tokens_per_second and history.spent:
        parts.append(f"{history.tokens_per_second:,.0f} tokens/s")
        parts.append(f"{timedelta(seconds=round(history.seconds * (1 / history.spent - 1)))} left")
    return "  ".join(parts)

"""What a run tells its user: the progress bar, metrics.jsonl, TensorBoard's events and the closing lines."""

import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from ..formats.metrics import Line, MetricsLog
from .history import History


class Logger:
    def __init__(self, show: Callable[[float, str], None], folder: Path | None, first_step: int) -> None:
        self._show = show
        self._metrics = MetricsLog(folder, first_step) if folder else None

    def write(self, history: History, lines: list[Line]) -> None:
        self._show(history.spent, _status(history))
        if self._metrics:
            try:
                self._metrics.write(lines)
            except OSError as error:
                warnings.warn(f"Metrics are not being written: {error}. Earlier checkpoints are intact.", stacklevel=1)


def _status(history: History) -> str:
    parts = [f"step {history.steps}", f"loss {history.loss:.3f}"]
    if history.val_loss is not None:
        parts.append(f"val {history.val_loss:.3f}")
    if history.tokens_per_second and history.spent:
        parts.append(f"{history.tokens_per_second:,.0f} tokens/s")
        parts.append(f"{timedelta(seconds=round(history.seconds * (1 / history.spent - 1)))} left")
    return "  ".join(parts)


def summary(history: History, out: Path | None, better: Path | None) -> str:
    """A run's last lines. `better` holds weights that validate clearly better than those that were kept."""
    if history.interrupted:
        return f"Stopped after step {history.steps:,}." + (f" To go on: --out {out} --resume" if out else "")
    trained = f"Trained for {history.steps:,} steps, {history.epochs:,.2f} epochs."
    if history.val_loss_before is not None:
        trained += f" Before that, the validation loss was {history.val_loss_before:.3f}."
    if not history.val_losses:
        return f"{trained} Nothing was held out. Kept the last weights."
    best_step = min(history.val_losses, key=history.val_losses.__getitem__)
    best = f"The best validation loss was {history.val_losses[best_step]:.3f}, at step {best_step:,}."
    last_loss = history.val_losses[max(history.val_losses)]
    if history.kept_step != history.steps:
        kept = f"Kept the weights of step {history.kept_step:,}, because the last ones had {last_loss:.3f}."
    else:
        kept = f"Kept the last weights, with {last_loss:.3f}." + (f" The best are in {better}." if better else "")
    return f"{trained} {best}\n{kept}"

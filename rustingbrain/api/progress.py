"""Shows a run on standard error: a live bar on a terminal, and a line now and then in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from ..training.loop import History

LOG_SECONDS = 10


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _status(history: History) -> str:
    parts = [f"step {history.steps}", f"loss {history.loss:.3f}"]
    if history.val_loss is not None:
        parts.append(f"val {history.val_loss:.3f}")
    if history.tokens_per_second:
        parts.append(f"{history.tokens_per_second:,.0f} tokens/s")
        parts.append(f"{timedelta(seconds=round(history.seconds * (1 / history.spent - 1)))} left")
    return "  ".join(parts)


@contextmanager
def reporter(shown: bool) -> Iterator[Callable[[History], None]]:
    if not shown:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    console, logged = Console(stderr=True), -float(LOG_SECONDS)

    def log(history: History) -> None:
        nonlocal logged
        if history.spent >= 1 or history.seconds >= logged + LOG_SECONDS:
            logged = history.seconds
            say(f"{history.spent:4.0%}  {_status(history)}")

    if not (console.is_interactive or console.is_jupyter):
        yield log
        return
    with Progress(
        BarColumn(None), TaskProgressColumn(), "{task.description}", console=console, auto_refresh=False
    ) as bar:
        task = bar.add_task("first step (kernels compile on first use)", total=1)
        yield lambda history: bar.update(task, completed=history.spent, description=_status(history), refresh=True)

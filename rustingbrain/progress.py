"""Shows a run on standard error: a live bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

LOG_SECONDS, BAR_SECONDS = 10, 0.1


def say(line: str) -> None:
    with suppress(OSError):  # Ctrl-C also ends the `tee` that was listening, and the run has yet to save
        print(line, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(shown: bool) -> Iterator[Callable[[float, str], None]]:
    """Yields show(share done, status), which may be called often. The last status is always shown."""
    if not shown:
        yield lambda done, status: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    console = Console(stderr=True)
    live = console.is_interactive or console.is_jupyter
    bar = Progress(BarColumn(20), TaskProgressColumn(), "{task.description}", console=console, auto_refresh=False)
    task, due = bar.add_task("first step (kernels compile on first use)", total=1), 0.0
    unshown: list[tuple[float, str]] = []

    def flush() -> None:
        for done, status in unshown:
            if live:
                with suppress(OSError):  # the terminal was closed, and the run has yet to save
                    bar.update(task, completed=done, description=status, refresh=True)
            else:
                say(f"{done:4.0%}  {status}")
        unshown.clear()

    def show(done: float, status: str) -> None:
        nonlocal due
        unshown[:] = [(done, status)]
        if (now := time.monotonic()) >= due:
            due = now + (BAR_SECONDS if live else LOG_SECONDS)
            flush()

    if live:
        bar.start()
    try:
        yield show
        flush()
    finally:
        if live:
            with suppress(OSError):
                bar.stop()

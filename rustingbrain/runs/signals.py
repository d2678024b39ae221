"""Lets a run finish its step and write a checkpoint before a signal takes effect."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

TERMINATING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_caller_exits = ContextVar("caller_exits", default=False)


class StopSignal:
    received = 0
    """The signal's number, or 0."""

    @contextmanager
    def deferred(self, has_checkpoints: bool) -> Iterator[None]:
        """Inside, a signal is only noted. A second Ctrl-C interrupts at once."""
        numbers = []
        if threading.current_thread() is threading.main_thread():
            numbers.append(signal.SIGINT)
            if has_checkpoints:  # nohup ignores SIGHUP, and it stays ignored
                numbers += [number for number in TERMINATING if signal.getsignal(number) != signal.SIG_IGN]
        earlier = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _frame: object) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received not in TERMINATING:
            self.received = number

    def deliver(self) -> None:
        """SIGTERM and SIGHUP now reach the program's own handler, or end it. Ctrl-C has only ended the run."""
        if self.received in TERMINATING and not _caller_exits.get():
            with suppress(OSError, ValueError, AttributeError):  # closed, or None
                sys.stdout.flush()
            signal.raise_signal(self.received)


@contextmanager
def caller_exits() -> Iterator[None]:
    """For a command, which prints its report after any signal, and then exits with 128 + the signal's number."""
    token = _caller_exits.set(True)
    try:
        yield
    finally:
        _caller_exits.reset(token)

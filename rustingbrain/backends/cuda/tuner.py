"""Lets the card choose among a kernel's candidates: verify each, time those that agree, and remember the fastest."""

import math
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..operands import BFLOAT16, DType
from .backend import CupyBackend
from .cache import cache_path, read_entries, store_entry
from .device import KernelError, WrongResultError, first_line

BUDGET_SECONDS = 40.0
"""After this much tuning, compilation included, a kernel takes the best candidate so far, or the first that agrees."""
MAX_UNTIMED_ROWS = 256
"""Work this small takes the first candidate that agrees."""
REPEATS = 4
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
"""Relative error in norm. The reference is rounded too, so these are wider than against float64."""

Candidate = Callable[..., Any]


class Sample(NamedTuple):
    """A small call on the host, and what the portable kernel gives for it."""

    arguments: tuple[Any, ...]
    results: tuple[np.ndarray, ...]


class UnsupportedError(Exception):
    """A candidate does not cover this card or shape, which is no fault."""


def random_array(dtype: DType, *shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)


class EveryCandidate:
    """Stands in for the tuner in a pass that only finds out what there is to compile."""

    def choose(self, kernel: str, rows: int, candidates: Mapping[str, Candidate], *_: object) -> Candidate:
        def call_all(*arguments: Any) -> Any:
            results = []
            for candidate in candidates.values():
                with suppress(UnsupportedError):
                    results.append(candidate(*arguments))
            return results[0]

        return call_all


class Tuner:
    def __init__(self, backend: CupyBackend) -> None:
        # Not the backend itself: that would be a cycle, and delay the return of its memory.
        self._device, self._versions, self._spent = backend.device, backend.versions, 0.0
        self._announced: set[str] = set()
        self.milliseconds: dict[str, dict[str, float]] = {}
        """Each candidate's time, in the contests that this tuner has held."""

    @cached_property
    def path(self) -> Path:
        return cache_path("tuning", self._device.card, self._versions)

    @cached_property
    def choices(self) -> dict[str, str]:
        """The name of the winning candidate, by kernel and shape class."""
        return read_entries(self.path)

    def choose(
        self,
        kernel: str,
        rows: int,
        candidates: Mapping[str, Candidate],
        sample: Callable[[], Sample],
        timed: Callable[[], tuple[Any, ...]],
    ) -> Candidate:
        """The best of `candidates`, which come likeliest first. `timed` gives full-size arguments to time them on."""
        most_rows = max(1 << (rows - 1).bit_length(), MAX_UNTIMED_ROWS)
        key = f"{kernel}, up to {most_rows} rows"
        if self.choices.get(key) not in candidates:
            self._device.refuse_in_capture()
            self._autotune(key, candidates, sample, timed if most_rows > MAX_UNTIMED_ROWS else None)
        return candidates[self.choices[key]]

    def _autotune(
        self,
        key: str,
        candidates: Mapping[str, Candidate],
        sample: Callable[[], Sample],
        timed: Callable[[], tuple[Any, ...]] | None,
    ) -> None:
        kernel = key.partition(",")[0]
        if timed and kernel not in self._announced:
            self._announced.add(kernel)
            print(f"Tuning for this card, once: {kernel}", file=sys.stderr, flush=True)
        started, cut_short = time.monotonic() - self._spent, False
        small, arguments = sample(), timed() if timed else None
        seconds: dict[str, float] = {}
        failures: dict[str, KernelError] = {}
        n_launches = self._device.n_launches
        for name, candidate in candidates.items():
            if seconds and (not timed or (cut_short := self._spent > BUDGET_SECONDS)):
                break
            try:
                self._verify(candidate, small)
                seconds[name] = self._time(candidate, arguments) if arguments else 0.0
            except UnsupportedError:
                pass
            except Exception as error:  # a compiler's or a library's failure must cost one candidate, not the run
                if isinstance(error, MemoryError) and not seconds:
                    raise
                kind = WrongResultError if isinstance(error, WrongResultError) else KernelError
                failures[name] = kind(first_line(error))
            self._spent = time.monotonic() - started
        self._device.n_launches = n_launches  # a trial changes none of the caller's operands
        if not seconds:
            raise next(iter(failures.values()), KernelError(f"no config for {key} suits this card"))
        for name, reason in failures.items():
            warnings.warn(f"Not using [{name}] for {key}: {reason}.", stacklevel=2)
        self.milliseconds[key] = {name: 1000 * each for name, each in seconds.items()}
        self.choices[key] = min(seconds, key=seconds.__getitem__)
        if not cut_short:  # or else the next run finishes the contest
            store_entry(self.path, key, self.choices[key])

    def _verify(self, candidate: Candidate, sample: Sample) -> None:
        found = candidate(*(self._device.copy_in(x) if isinstance(x, np.ndarray) else x for x in sample.arguments))
        narrow = any(getattr(x, "dtype", None) in (BFLOAT16, np.int8) for x in sample.arguments)
        for array, wanted in zip(found if isinstance(found, tuple) else (found,), sample.results, strict=True):
            wanted = wanted.astype(np.float64)
            error = np.linalg.norm(array.get().astype(np.float64) - wanted) / np.linalg.norm(wanted)
            if not error <= TOLERANCES["bfloat16" if narrow else "float32"]:
                raise WrongResultError(f"it differs from the portable kernel by {error:.1e}")

    def _time(self, candidate: Candidate, arguments: tuple[Any, ...]) -> float:
        """As a graph, because that is how it will run, and because Python launches slower than small kernels finish."""

        def repeat() -> None:
            for _ in range(REPEATS):
                candidate(*arguments)

        candidate(*arguments)
        graph, best = self._device.capture(repeat), math.inf
        for _ in range(REPEATS):
            best = min(best, self._device.seconds(graph.launch))
        return best / REPEATS

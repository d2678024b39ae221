"""Holds a backend to the portable kernels in float64."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..backends import Backend, choose_dtype, get_backend
from .cases import CASES, Case
from .float8_cases import FLOAT8_CASES
from .rig import Rig

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "bfloat16": 1e-2, "float8": 1e-2}
"""Relative error in norm. Indices must be equal."""

SMALLEST_NORM = 0.05
"""Inputs are of size 1, so a result smaller than this is what cancellation left: its error counts against this."""


@dataclass(frozen=True)
class Outcome:
    case: str
    precision: str
    error: float
    worst: str
    """The result with the largest error, or the exception that the case ended in."""

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCES[self.precision]


def results(case: Case, backend: Backend, precision: str) -> dict[str, np.ndarray]:
    with backend.active():
        verify = backend.verify
        backend.verify = False  # or a wrong kernel would pass, as its portable twin
        try:
            rig = Rig(backend, choose_dtype(backend, precision))
            rig.finish(case.run(rig))
        finally:
            backend.verify = verify
    return rig.results


def relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    if found.shape != wanted.shape or not np.isfinite(found).all():
        return math.inf
    if wanted.dtype.kind == "i":
        return 0.0 if np.array_equal(found, wanted) else math.inf
    return math.sqrt(np.square(found - wanted).sum() / max(np.square(wanted).sum(), SMALLEST_NORM**2))


def compare(case: Case, backend: Backend, precision: str) -> Outcome:
    wanted = results(case, get_backend("numpy"), "float64")
    try:
        found = results(case, backend, precision)
    except Exception as error:  # a wrong kernel can raise anything, in itself or in the one that reads its results
        return Outcome(case.name, precision, math.inf, f"{type(error).__name__}: {error}".splitlines()[0])
    errors = {name: relative_error(found[name], wanted[name]) for name in wanted}
    worst = max(errors, key=errors.__getitem__)
    return Outcome(case.name, precision, errors[worst], worst)


def check(backend: str | Backend = "auto", precision: str | None = None) -> Iterator[Outcome]:
    """Run every kernel case on this machine: in one precision, or by default in all that the backend trains in."""
    device = get_backend(backend)
    if precision:
        dtype = choose_dtype(device, precision)
        precisions = ["bfloat16", "float8"] if precision == "float8" else [dtype.name]
    else:
        precisions = [p for p in device.precisions if p != "float64"]
    return (compare(case, device, p) for p in precisions for case in (FLOAT8_CASES if p == "float8" else CASES))

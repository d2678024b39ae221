"""Keeps a wrong kernel from training a model: each is verified on first use, and gives way to its portable twin."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base import NumpyBackend
from . import comparison
from .backend import CupyBackend
from .cache import cache_path, read_entries, store_entry
from .comparison import Operands
from .device import Device, KernelError, WrongResultError, first_line

PASSED = "passed"
REJECTED = "rejected: "
"""Starts the key of a kernel that gives way, whose entry is the reason."""
MAX_ELEMENTS = 1 << 26
"""NumPy would take too long over a larger call. A rehearsal covers those, at a small size."""
AMPLIFICATION = {"muon": 5}
"""Five Newton-Schulz steps magnify rounding: in bfloat16 two right versions differ by 2 to 3%."""
GROSS_EXCESS = 20
"""A twin that misses the tolerance by more than this factor is wrong too. Less is an ill-conditioned input."""

WEIGHT_GRADIENTS = ("dweight", "da", "db")
"""The parameters that `overwrite` speaks of."""

Kernel = Callable[..., Any]


class Key(NamedTuple):
    """What a verdict holds for."""

    name: str
    flags: tuple[object, ...]
    """What chooses a path through the kernel: types, absent operands, booleans and names. Numbers do not."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """Only a rehearsal tells them apart."""

    def __str__(self) -> str:
        return " ".join(map(str, (self.name, *self.flags)))


class WrongCardError(RuntimeError):
    """Neither a tuned kernel nor its twin gives the right result."""


def guard_kernels[Table: type](backend_class: Table) -> Table:
    """Puts a guard before each function that the class takes from another file. Each needs a portable twin."""
    for name, function in list(vars(backend_class).items()):
        if inspect.isfunction(function) and function.__module__ != backend_class.__module__:
            setattr(backend_class, name, _guarded(name, function))
    return backend_class


def _guarded(name: str, tuned: Kernel) -> Kernel:
    twin = _portable(CupyBackend, name, tuned)
    reference = partial(_portable(NumpyBackend, name, tuned), NumpyBackend())
    parameters = inspect.signature(tuned)

    @functools.wraps(tuned)
    def guard(backend: Any, *arguments: Any, **keywords: Any) -> Any:
        if not backend.verify:
            return tuned(backend, *arguments, **keywords)
        verifier: Verifier = backend.verifier
        if name not in verifier.rejected and not verifier.has_seen(key := verifier.key(name, arguments, keywords)):
            call = parameters.bind(backend, *arguments, **keywords)
            call.apply_defaults()
            operands = dict(list(call.arguments.items())[1:])
            verifier.check(key, partial(tuned, backend), partial(twin, backend), reference, operands)
        if name not in verifier.rejected:
            n_launches = backend.device.n_launches
            try:
                return tuned(backend, *arguments, **keywords)
            except KernelError as error:
                half_done = backend.device.n_launches > n_launches
                verifier.reject(name, str(error), lasting=half_done or isinstance(error, WrongResultError))
                if half_done:
                    raise KernelError(f"{error}. Run again, and the portable {name} will take its place.") from error
        verifier.announce(name)
        return twin(backend, *arguments, **keywords)

    guard.guards = guard, tuned  # type: ignore[attr-defined]
    return guard


def _portable(backend_class: type, name: str, tuned: Kernel) -> Kernel:
    """The class's kernel of that name, made to take `overwrite` where only the tuned one does."""
    kernel = getattr(backend_class, name)
    parameters = inspect.signature(tuned)
    if "overwrite" not in parameters.parameters or "overwrite" in inspect.signature(kernel).parameters:
        return kernel

    def overwriting(*arguments: Any, **keywords: Any) -> Any:
        given = parameters.bind(*arguments, **keywords).arguments
        if given.pop("overwrite", False):
            for gradient in WEIGHT_GRADIENTS:
                if given.get(gradient) is not None:
                    given[gradient].fill(0)
        return kernel(*given.values())

    return overwriting


class Verifier:
    def __init__(self, device: Device, versions: dict[str, str]) -> None:
        self._device = device
        self._versions = versions
        self._seen: set[Key | str] = set()
        self._announced: set[str] = set()
        self._rehearsing = False
        self._all_compiled = True

    @cached_property
    def path(self) -> Path:
        return cache_path("verdicts", self._device.card, self._versions)

    @cached_property
    def _verdicts(self) -> dict[str, str]:
        return read_entries(self.path)

    @cached_property
    def rejected(self) -> dict[str, str]:
        """The reason, by the name of the kernel."""
        return {key.removeprefix(REJECTED): why for key, why in self._verdicts.items() if key.startswith(REJECTED)}

    def needs_rehearsal(self, kind: str) -> bool:
        return not self._rehearsing and kind not in self._seen and self._verdicts.get(kind) != PASSED

    def rehearse(self, kind: str, work: Callable[[], object]) -> None:
        """Check each call that `work` makes, whatever its size and whatever is known from other shapes."""
        print("Checking the kernels on this card, once for this kind of model.", file=sys.stderr, flush=True)
        self._rehearsing = True
        try:
            work()
        finally:
            self._rehearsing = False
        self._seen.add(kind)
        if self._all_compiled:  # a full disk can be the cause, and then the next run has a new kernel to check
            self._pass(kind)

    def key(self, name: str, *operands: object) -> Key:
        flags, shapes = [], []
        for _, leaf in comparison.leaves(operands):
            if comparison.is_array(leaf):
                flags.append(leaf.dtype)
                shapes.append(leaf.shape)
            elif leaf is None or isinstance(leaf, bool | str | np.dtype):
                flags.append(leaf)
        return Key(name, tuple(flags), tuple(shapes) if self._rehearsing else ())

    def has_seen(self, key: Key) -> bool:
        if key not in self._seen and not self._rehearsing and self._verdicts.get(str(key)) == PASSED:
            self._seen.add(key)
        return key in self._seen

    def check(self, key: Key, tuned: Kernel, twin: Kernel, reference: Kernel, operands: Operands) -> None:
        """Reject the kernel if this call, on copies of its operands, fails or disagrees with `reference` on NumPy."""
        size = sum(array.size for array in comparison.compared_parts(operands).values())
        if not size or (size > MAX_ELEMENTS and not self._rehearsing):
            return
        self._device.refuse_in_capture()
        n_launches = self._device.n_launches
        with np.errstate(all="ignore"):  # arrays that are yet to be written hold junk
            if self._agrees(key.name, tuned, twin, reference, operands):
                self._pass(str(key))
        self._device.n_launches = n_launches  # the caller's operands are untouched
        self._seen.add(key)

    def _agrees(self, name: str, tuned: Kernel, twin: Kernel, reference: Kernel, operands: Operands) -> bool:
        for values in comparison.trials(operands):
            try:
                wanted = comparison.outcome(reference, operands, values, None)
            except (ValueError, IndexError):  # operands that do not fit, which is for the real call to say
                return False
            if not comparison.is_conclusive(values, wanted):
                return False
            try:
                found = comparison.outcome(tuned, operands, values, self._device)
            except (MemoryError, WrongCardError):  # the latter from a kernel that this one calls
                raise
            except Exception as error:  # a compiler or a library can raise anything
                self.reject(name, first_line(error), lasting=isinstance(error, WrongResultError))
                return False
            excess, path = comparison.worst_excess(values, found, wanted)
            if excess > AMPLIFICATION.get(name, 1):
                found = comparison.outcome(twin, operands, values, self._device)
                if comparison.worst_excess(values, found, wanted)[0] > GROSS_EXCESS:
                    raise WrongCardError(
                        f"This GPU gives wrong results for {name}, with the portable kernel too. "
                        'Check the card and its CUDA libraries, or use backend="cpu".'
                    )
                self.reject(name, f"its {path} differs from the portable kernel's", lasting=True)
                return False
        return True

    def _pass(self, key: str) -> None:
        if self._verdicts.get(key) != PASSED:
            self._verdicts[key] = PASSED
            store_entry(self.path, key, PASSED)

    def reject(self, name: str, reason: str, lasting: bool) -> None:
        self.rejected[name] = reason
        if lasting:
            store_entry(self.path, REJECTED + name, reason)
        else:
            self._all_compiled = False

    def announce(self, name: str) -> None:
        if name not in self._announced:
            self._announced.add(name)
            message = f"The CUDA kernel {name} fails on this card: {self.rejected[name]}."
            warnings.warn(f"{message} Its slower, portable twin runs instead.", stacklevel=3)

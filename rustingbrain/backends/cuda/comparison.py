"""Compares one call of a kernel with the portable kernel on NumPy. It knows no kernel's signature.

Both get copies of the operands, and all that they return or write must agree.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..operands import Array, Flat, Weight
from .device import Device

Operands = dict[str, Any]
"""A call's arguments, by name."""

TOLERANCES = {8: 1e-4, 4: 1e-4, 2: 2e-2, 1: 2e-2}
"""Relative error in norm, by the bytes of the narrowest float in the call. The reference is rounded too."""
ROUNDING = 4e-6
"""What float32 may lose of an array's size when many small terms are added to it."""
CODES = (".codes", ".transposed")
"""The paths of an FP8 matrix end so."""
MAX_FLIPPED_CODES = 0.01
"""A value near the middle between two codes may go either way. This share of them may."""
MAX_VECTOR = 1 << 20
"""An update is compared on so many leading elements."""


def is_array(value: object) -> bool:
    return hasattr(value, "strides") and not isinstance(value, np.generic)


def is_float(array: Array) -> bool:
    return array.dtype.kind not in "iub"


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays and plain values inside operands or results, by a path such as "flat.values"."""
    if isinstance(value, Weight) or dataclasses.is_dataclass(value):
        value = vars(value)
    elif isinstance(value, tuple | list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, member in value.items():
            yield from leaves(member, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def arrays_in(value: Any) -> dict[str, Array]:
    return {path: leaf for path, leaf in leaves(value) if is_array(leaf)}


def compared_parts(operands: Operands) -> dict[str, Array]:
    """The arrays, whole, except in a call on float vectors alone: any stretch of those is a valid call too."""
    arrays = arrays_in(operands)
    if all(array.ndim == 1 and is_float(array) for array in arrays.values()):
        return {path: array[:MAX_VECTOR] for path, array in arrays.items()}
    return arrays


def trials(operands: Operands) -> Iterator[dict[str, np.ndarray]]:
    """Host values for the arrays: the real ones, and then with noise in place of those that are all zero.

    A first step's gradients, moments and adapters are zero, which would hide a term that is left out.
    """
    rng = np.random.default_rng(0)
    real = {path: array.get() for path, array in compared_parts(operands).items()}
    for path, array in real.items():
        # A small batch's gradient has a low rank, and Muon would blow up the rounding errors in the other directions.
        if path.endswith(".gradients"):
            real[path] = rng.standard_normal(array.shape, np.float32).astype(array.dtype)
    yield real
    noise = {
        path: rng.uniform(0.1, 0.9, array.shape).astype(array.dtype)
        for path, array in real.items()
        if is_float(array) and array.size and not array.any()
    }
    if noise:
        yield real | noise


def outcome(
    kernel: Callable[..., Any], operands: Operands, values: dict[str, np.ndarray], device: Device | None
) -> dict[str, np.ndarray]:
    """Call `kernel` with `values` in its arrays, on the device or the host. Returns those arrays and its results."""
    stand_ins = {
        id(array): device.copy_in(values[path]) if device else values[path].copy()
        for path, array in arrays_in(operands).items()
    }
    copies = copy.deepcopy(operands, stand_ins)
    arrays = arrays_in(copies)
    for name, operand in copies.items():
        if isinstance(operand, Flat):  # the other gradients are scratch, since the next step overwrites them
            del arrays[f"{name}.gradients"]
            arrays[f"{name}.accumulated"] = operand.accumulated
    result = kernel(*copies.values())
    arrays |= arrays_in({"result": np.asarray(result) if isinstance(result, np.generic) else result})
    return {path: array.get() if device else array for path, array in arrays.items()}


def is_conclusive(before: dict[str, np.ndarray], wanted: dict[str, np.ndarray]) -> bool:
    """Kernels may differ in what they make of a diverged model, which is no fault of theirs."""
    return all(
        np.isfinite(array[_differ(array, before[path])] if path in before else array).all()
        for path, array in wanted.items()
    )


def worst_excess(
    before: dict[str, np.ndarray], found: dict[str, np.ndarray], wanted: dict[str, np.ndarray]
) -> tuple[float, str]:
    """The largest error as a multiple of what is allowed, and the path of its array."""
    sizes = [array.itemsize for path, array in wanted.items() if is_float(array) or path.endswith(CODES)]
    tolerance = TOLERANCES[min(sizes, default=4)]
    excesses = []
    for path, array in wanted.items():
        if path not in found or (found[path].shape, found[path].dtype) != (array.shape, array.dtype):
            excesses.append((math.inf, path))
        elif not _differ(found[path], array).any():
            excesses.append((0.0, path))
        elif path.endswith(CODES):
            excesses.append((_differ(found[path], array).mean() / MAX_FLIPPED_CODES, path))
        elif not is_float(array):
            excesses.append((math.inf, path))
        elif path == "status" or path.endswith(".slot"):  # its places are of unlike sizes, so each counts alone
            errors = np.abs(found[path] - array) / np.maximum(np.abs(array), np.finfo(np.float32).tiny)
            excesses.append((_largest(errors) / tolerance, path))
        else:
            excesses.append((_excess(before.get(path), found[path], array, tolerance), path))
    return max(excesses)


def _excess(before: np.ndarray | None, found: np.ndarray, wanted: np.ndarray, tolerance: float) -> float:
    wide = wanted.itemsize >= 4
    if before is not None:  # what neither kernel wrote may be junk
        written = _differ(found, before) | _differ(wanted, before)
        before, found, wanted = before[written], found[written], wanted[written]
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    size = np.linalg.norm(wanted)
    allowed = tolerance * size
    if before is not None and wide:  # an update or an added gradient is small beside what it is added to
        allowed = np.fmin(allowed, tolerance * np.linalg.norm(wanted - before) + ROUNDING * size)
    return _largest(np.linalg.norm(found - wanted) / allowed)


def _largest(errors: Any) -> float:
    return float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max())


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Bit for bit, so that NaN is equal to itself."""
    bits = f"u{a.itemsize}"
    return a.view(bits) != b.view(bits)

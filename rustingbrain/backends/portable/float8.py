"""FP8 by lookup tables. This defines the numerics of precision="float8", and is no faster than float32.

A value is rounded to bfloat16, divided by the scale, and rounded to the nearest finite code; NaN stays NaN. Each kernel
that writes codes also raises the AMAX of their scale.
"""

from functools import cache
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from ..operands import BFLOAT16, FLOAT8_MULTIPLE, FLOAT32, Array, DType, Float8, Scale, Slot

if TYPE_CHECKING:
    from ..base import Backend

FADE = 7 / 8
"""What is left of RECENT_AMAX after a step."""
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-60, 2.0**60
"""The product of two scales stays a normal float32."""


@cache
def _host_tables(dtype: DType) -> tuple[np.ndarray, np.ndarray]:
    """The code of each bfloat16, and the value of each code."""
    largest = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << 16, dtype=np.uint16).view(BFLOAT16).astype(FLOAT32)
        codes = values.clip(-largest, largest).astype(dtype).view(np.int8)
    return codes, np.arange(256, dtype=np.uint8).view(dtype).astype(FLOAT32)


def _tables(backend: "Backend", dtype: DType) -> list[Array]:
    if dtype not in backend.float8_tables:
        backend.float8_tables[dtype] = [backend.borrow(table) for table in _host_tables(dtype)]
    return backend.float8_tables[dtype]


def to_float8(backend: "Backend", x: Array, scale: Scale) -> Float8:
    xp, slot = backend.xp, scale.slot
    rounded = x.astype(BFLOAT16, copy=False).astype(FLOAT32)
    slot[Slot.AMAX] = xp.maximum(slot[Slot.AMAX], xp.abs(rounded).max())
    with np.errstate(over="ignore"):
        rounded /= slot[Slot.SCALE]
    codes = _tables(backend, scale.dtype)[0].take(rounded.astype(BFLOAT16).view(np.uint16))
    rows, width = x.shape
    transposed = xp.zeros((width, rows + -rows % FLOAT8_MULTIPLE), np.int8)
    transposed[:, :rows] = codes.T
    return Float8(codes, scale, transposed)


def from_float8(backend: "Backend", x: Float8, dtype: DType) -> Array:
    values = _tables(backend, x.scale.dtype)[1] * x.scale.slot[Slot.SCALE]
    return values.astype(dtype).take(x.codes.view(np.uint8))


def float8_matmul(backend: "Backend", a: Float8, b: Float8, out: Array, add: bool) -> None:
    """out = a @ b.T, plus what it held if `add`. b is E4M3, and out is wide or bfloat16."""
    product = backend.matmul(backend.from_float8(a, FLOAT32), backend.from_float8(b, FLOAT32).T)
    out[...] = backend.widen(out) + product if add else product


def update_scales(backend: "Backend", slots: Array) -> None:
    """For float32 [n, len(Slot)]: sets each SCALE for the next step, and resets AMAX."""
    xp, amax = backend.xp, slots[:, Slot.AMAX]
    recent = xp.maximum(slots[:, Slot.RECENT_AMAX] * np.float32(FADE), xp.where(xp.isfinite(amax), amax, 0))
    least = xp.clip(recent * slots[:, Slot.HEADROOM], SMALLEST_SCALE, LARGEST_SCALE).astype(FLOAT32)
    power_of_two = ((least.view(np.int32) + np.int32(0x007FFFFF)) & np.int32(0x7F800000)).view(FLOAT32)
    slots[:, Slot.SCALE] = xp.where(recent > 0, power_of_two, slots[:, Slot.SCALE])
    slots[:, Slot.RECENT_AMAX] = recent
    slots[:, Slot.AMAX] = 0

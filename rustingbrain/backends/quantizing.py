"""Rounds weights to 8 bits."""

from typing import Any

import numpy as np

from .operands import GROUP, Array

MAX_CODE = 127
MIN_SCALE = np.finfo(np.float32).tiny
"""What a group of zeros is divided by."""
ELEMENTS_AT_ONCE = 1 << 22
"""So that no wide copy of a whole matrix is made."""


def quantize(xp: Any, weights: Array) -> tuple[Array, Array]:
    """The codes and scales of an `Int8Weight`. A group's largest magnitude gets the largest code."""
    matrix = weights.reshape(-1, weights.shape[-1])
    n_rows, width = matrix.shape
    codes = xp.empty((n_rows, -(-width // GROUP), GROUP), np.int8)
    scales = xp.empty(codes.shape[:2], np.float32)
    size = -(-ELEMENTS_AT_ONCE // width)
    for start in range(0, n_rows, size):
        rows = slice(start, start + size)
        groups = xp.zeros(codes[rows].shape, np.float32)
        groups.reshape(len(groups), -1)[:, :width] = matrix[rows]
        scales[rows] = xp.abs(groups).max(axis=2) / np.float32(MAX_CODE)
        with np.errstate(invalid="ignore"):  # a value that is not finite lives on in its scale
            codes[rows] = xp.rint(groups / xp.maximum(scales[rows], MIN_SCALE)[:, :, None])
    return codes, scales

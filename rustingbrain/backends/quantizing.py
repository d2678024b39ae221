"""Rounds weights to 8 bits."""

import numpy as np

from .operands import GROUP

LARGEST_CODE = 127
ELEMENTS_AT_ONCE = 1 << 17
"""So that no wide copy of a whole matrix is made."""


def quantize(host: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes and scales of an `Int8Weight`. A group's largest magnitude gets the largest code."""
    matrix = host.reshape(-1, host.shape[-1])
    n_rows, width = matrix.shape
    codes = np.empty((n_rows, -(-width // GROUP), GROUP), np.int8)
    scales = np.empty(codes.shape[:2], np.float32)
    size = -(-ELEMENTS_AT_ONCE // width)
    for start in range(0, n_rows, size):
        rows = slice(start, start + size)
        groups = np.zeros(codes[rows].shape, np.float32)
        groups.reshape(len(groups), -1)[:, :width] = matrix[rows]
        scales[rows] = np.abs(groups).max(axis=2) / np.float32(LARGEST_CODE)
        with np.errstate(invalid="ignore"):  # a value that is not finite lives on in its scale
            codes[rows] = np.rint(groups / np.maximum(scales[rows], np.finfo(np.float32).tiny)[:, :, None])
    return codes, scales

"""Splits a table's rows so that the held-out score is honest: the copies of a row stay on one side."""

import numpy as np

from ..data.split import Split, split
from . import pd
from .categories import Groups
from .columns import MAX_LEVELS
from .roles import Reading, Target, cells

VALIDATION_FRACTION, MIN_VALIDATION_ROWS = 0.15, 8
"""Of the rows that are not held out. Fewer than that say nothing about when to stop."""
BEYOND_CHANCE = 3
"""Equal rows are copies if there are so many times more of them than their cells' frequencies would give."""
COMMON_SHARE = 0.1
"""One row with more copies than this share of the table would decide the score alone, and is trained on."""


def originals(readings: list[Reading], n_rows: int) -> np.ndarray:
    """For each row, the first row that it is a copy of, or else itself.

    Rows with the same few categories are different cases, as are two women in first class. New rows will repeat them
    too, so holding them all out would make the score too low.
    """
    kinds, expected = np.zeros(n_rows, np.int64), np.full(n_rows, float(n_rows))
    for reading in readings:
        codes, different = pd.factorize(cells(reading), use_na_sentinel=False)
        kinds = pd.factorize(kinds * len(different) + codes)[0]
        shares = np.bincount(codes) / n_rows
        if not isinstance(reading, Groups) and len(different) > MAX_LEVELS:  # a measurement rarely repeats
            shares[shares < 1 / MAX_LEVELS] = 0
        expected *= shares[codes]
    _, first, counts = np.unique(kinds, return_index=True, return_counts=True)
    return np.where(counts[kinds] > BEYOND_CHANCE * expected, first[kinds], np.arange(n_rows))


def split_rows(target: Target, original: np.ndarray, test_fraction: float, seed: int) -> Split:
    """Splits the original rows, stratified if they have classes, and sends each copy after its original."""
    first, group, sizes = np.unique(original, return_inverse=True, return_counts=True)
    validation = VALIDATION_FRACTION * (1 - test_fraction)
    if validation * len(first) < MIN_VALIDATION_ROWS:
        validation = 0.0
    y = target.values[first]
    stratify = target.groups is not None and len(np.unique(y)) <= max(len(y) / 2, 20)
    parts = split(y, validation, test_fraction, stratify=stratify, seed=seed)
    side, rank = np.zeros(len(first), int), np.argsort(np.concatenate(parts))
    side[parts.validation], side[parts.test] = 1, 2
    side[sizes > max(COMMON_SHARE * len(original), BEYOND_CHANCE * np.median(sizes))] = 0
    if target.groups is not None:  # every class keeps a row to train on
        untrained = np.flatnonzero(~np.isin(target.values, target.values[side[group] == 0]))
        side[group[untrained]] = 0
    order = np.argsort(rank[group], kind="stable")
    return Split(*(order[side[group[order]] == i] for i in range(3)))

"""Shuffled splits that keep each class's proportion."""

from typing import Any, NamedTuple

import numpy as np

from ..checks import number, whole_number


class Split(NamedTuple):
    """Row numbers."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def split(y: Any, validation: float = 0.15, test: float = 0.15, *, stratify: bool = True, seed: int = 0) -> Split:
    """Split the rows of y at random into training, validation and test sets.

    With `stratify`, y holds classes (labels or one-hot rows). Each part then has them in their overall proportions,
    and each class keeps at least one row to train on. Turn it off for numbers to regress on.
    """
    held_fraction = number("validation", validation, zero=True, below=1) + number("test", test, zero=True, below=1)
    if held_fraction >= 1:
        raise ValueError(f"validation ({validation}) and test ({test}) leave no rows to train on.")
    y = np.asarray(y)
    rng = np.random.default_rng(whole_number("seed", seed, least=0))
    if not y.ndim or not y.size:
        raise ValueError("y has no rows.")
    classes = np.zeros(len(y), int)
    if stratify:
        classes = np.unique(y, axis=0 if y.ndim > 1 else None, return_inverse=True)[1].ravel()
    counts = np.bincount(classes)
    if len(counts) > max(len(y) / 2, 20):
        raise ValueError(
            f"y has {len(counts)} different values in {len(y)} rows; if they are no classes, pass stratify=False."
        )
    n_held = _apportion(counts * held_fraction, counts - 1)
    n_test = _apportion(n_held * (test / held_fraction if test else 0), n_held)

    order = rng.permutation(len(y))
    by_class = order[np.argsort(classes[order], kind="stable")]
    class_starts = counts.cumsum() - counts
    index_in_class = np.empty(len(y), int)
    index_in_class[by_class] = np.arange(len(y)) - np.repeat(class_starts, counts)
    held = (index_in_class < n_held[classes])[order]
    in_test = (index_in_class < n_test[classes])[order]
    return Split(order[~held], order[held & ~in_test], order[in_test])


def _apportion(quotas: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Rounds the quotas by the largest remainder method, which keeps their sum as far as the limits allow."""
    counts = np.minimum(quotas.astype(int), limits)
    by_remainder = np.argsort(counts - quotas, kind="stable")
    below_limit = by_remainder[(counts < limits)[by_remainder]]
    n_missing = round(quotas.sum()) - counts.sum()
    counts[below_limit[:n_missing]] += 1
    return counts

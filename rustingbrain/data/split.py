"""Shuffled splits that keep each class's share."""

from typing import Any, NamedTuple

import numpy as np

from ..checks import number, whole_number


class Split(NamedTuple):
    """Row numbers."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def split(y: Any, validation: float = 0.15, test: float = 0.15, *, stratify: bool = True, seed: int = 0) -> Split:
    """Share out the rows of y at random.

    With `stratify`, y holds classes (labels or one-hot rows). Each part then has them in their overall proportions,
    and each class keeps at least one row to train on. Turn it off for numbers to regress on.
    """
    held_share = number("validation", validation, zero=True, below=1) + number("test", test, zero=True, below=1)
    if held_share >= 1:
        raise ValueError(f"validation ({validation}) and test ({test}) leave no rows to train on.")
    y, rng = np.asarray(y), np.random.default_rng(whole_number("seed", seed, least=0))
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
    n_held = _apportion(counts * held_share, counts - 1)
    n_test = _apportion(n_held * (test / held_share if test else 0), n_held)

    order = rng.permutation(len(y))
    rank = np.empty(len(y), int)  # of each row in its class
    rank[order[np.argsort(classes[order], kind="stable")]] = np.arange(len(y)) - np.repeat(
        counts.cumsum() - counts, counts
    )
    held, in_test = (rank < n_held[classes])[order], (rank < n_test[classes])[order]
    return Split(order[~held], order[held & ~in_test], order[in_test])


def _apportion(quotas: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Whole numbers next to the quotas, with their rounded sum where `most` allows: the largest remainders round up."""
    whole = np.minimum(quotas.astype(int), most)
    claims = np.argsort(whole - quotas, kind="stable")
    whole[claims[(whole < most)[claims]][: round(quotas.sum()) - whole.sum()]] += 1
    return whole

"""Inputs whose sequences each hold several examples."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..backends.operands import IGNORED


@dataclass(frozen=True)
class Packed:
    """Stands where a language model takes input ids. The arrays are integers [batch, seq]."""

    ids: np.ndarray
    positions: np.ndarray
    """Each token's place in its own example."""
    reach: np.ndarray
    """How many of the tokens that follow it attend to it."""
    n_scored: int
    """No sequence has more real targets than this, and only so many of its rows get logits."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Any) -> "Packed":
        return replace(self, ids=self.ids[rows], positions=self.positions[rows], reach=self.reach[rows])

    def joined(self, targets: np.ndarray) -> np.ndarray:
        """Checked, and as the one array that a step takes. `Backend.split_packed` is the inverse."""
        ignored, places = targets == IGNORED, np.arange(targets.shape[1])
        for name, most in (("positions", places[-1]), ("reach", places[::-1])):
            values = getattr(self, name)
            if values.shape != targets.shape or (values < 0).any() or (values > most).any():
                raise ValueError(f"The {name} of packed inputs must be shaped as the ids, and stay in their sequence.")
        if self.n_scored < max(1, (~ignored).sum(axis=1).max()):
            raise ValueError(f"A packed sequence has more real targets than n_scored ({self.n_scored}).")
        scored = np.argsort(ignored, axis=1, kind="stable")[:, : self.n_scored]
        return np.concatenate([self.ids, self.positions, self.reach, scored], axis=1, dtype=np.int32)

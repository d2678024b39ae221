"""Weights that are not always in memory. training/sharding.py has what brings them."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..backends.operands import Array, Weight

if TYPE_CHECKING:
    from .tape import Pass


class Pager:
    """A transformer asks it for each stage's weights, and hands their gradient back. This one has nothing to do.

    The stages are numbered: 0 is the embedding, then come the blocks, and the last is the head.
    """

    moves_weights = False
    """Whether a weight's array is of use only until the stage ends."""

    def fetch(self, stage: int) -> None:
        """Before the stage's forward."""

    def open_gradient(self, run: "Pass", stage: int) -> None:
        """Before its backward, which needs its weights again."""

    def hand_back(self, run: "Pass", stage: int) -> None:
        """After its backward."""


class AbsentWeight(Weight):
    """A matrix that this process does not hold: it is yet to be drawn or read, or is sharded over several processes."""

    def __init__(
        self, shape: tuple[int, ...], read: Callable[[], Array], write: Callable[[np.ndarray], None] | None = None
    ) -> None:
        """`write` keeps this process's share of a whole matrix, if it is sharded."""
        self._shape, self._read, self.write, self.layouts = shape, read, write, {}

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def nbytes(self) -> int:
        return 0

    @property
    def value(self) -> Array:
        """A whole copy. Of a sharded matrix, every process must ask for it."""
        return self._read()

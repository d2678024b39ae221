"""Divides documents between training and validation by their text alone, whatever the seed and the tokenizer."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..text import PART

MANY = 100
"""From this many documents on, whole ones are held out."""
_LOTS = 1 << 16


class Part(NamedTuple):
    held: bool
    document: int
    text: str


def _lot(text: str) -> int:
    """Copies of a document draw the same lot, so that none is trained on while another is held out."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:2])


@dataclass(frozen=True)
class HoldOut:
    """Short documents are held out whole if there are many. Any other gives its last `fraction` of characters."""

    fraction: float
    n_documents: int
    n_characters: int
    long_lengths: dict[int, int]
    """Of the documents that fill a part, whose length is not known when they start."""
    n_lots: int
    """A short document is held out if its lot is below this. With 0, each gives its end."""

    @classmethod
    def survey(cls, documents: Iterable[Iterator[str]], fraction: float) -> "HoldOut":
        by_lot, long_lengths, n_short = [0] * _LOTS, {}, 0
        for index, parts in enumerate(documents):
            if len(first := next(parts)) == PART:
                long_lengths[index] = PART + sum(map(len, parts))
            else:
                by_lot[_lot(first) if fraction else 0] += len(first)
                n_short += 1
        below = np.cumsum([0, *by_lot])
        wanted = fraction * below[-1]
        n_lots = int(np.abs(below - wanted).argmin())
        # A few documents that outweigh the rest, or many copies of one, may leave no choice near the fraction.
        if n_short < MANY or abs(below[n_lots] - wanted) > min(wanted, below[-1] - wanted) / 2:
            n_lots = 0
        return cls(
            fraction, n_short + len(long_lengths), int(below[-1]) + sum(long_lengths.values()), long_lengths, n_lots
        )

    def divide(self, documents: Iterable[Iterator[str]]) -> Iterator[Part]:
        """The text of the documents that were surveyed, in order."""
        for index, parts in enumerate(documents):
            left = None
            for text in parts:
                if left is None:
                    left = self._training_length(index, text)
                if left > 0:
                    yield Part(False, index, text[:left])
                if left < len(text):
                    yield Part(True, index, text[max(left, 0) :])
                left -= len(text)

    def _training_length(self, index: int, first: str) -> int:
        length = self.long_lengths.get(index, len(first))
        if self.n_lots and length < PART:
            return 0 if _lot(first) < self.n_lots else length
        return length - int(length * self.fraction)

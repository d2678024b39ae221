"""Divides documents between training and validation by their text alone, whatever the seed and the tokenizer."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..text import PART

MIN_DOCUMENTS = 100
"""From this many documents on, whole ones are held out."""
_N_BUCKETS = 1 << 16


class Part(NamedTuple):
    held: bool
    document: int
    text: str


def _bucket(text: str) -> int:
    """Copies of a document hash to the same bucket, so that none is trained on while another is held out."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:2])


@dataclass(frozen=True)
class HoldOut:
    """Short documents are held out whole if there are many. Of any other, the last `fraction` is held out."""

    fraction: float
    n_documents: int
    n_characters: int
    long_lengths: dict[int, int]
    """By index, the lengths of the documents that are read in several parts."""
    n_held_buckets: int | None
    """A short document is held out if its bucket is below this. With None, the end of each is held out."""

    @classmethod
    def survey(cls, documents: Iterable[Iterator[str]], fraction: float, whole: bool = False) -> "HoldOut":
        """Read the documents once, to choose what `divide` holds out. With `whole`, no short one is cut."""
        bucket_characters = [0] * _N_BUCKETS
        long_lengths = {}
        n_short = 0
        for index, parts in enumerate(documents):
            if len(first := next(parts)) == PART:
                long_lengths[index] = PART + sum(map(len, parts))
            else:
                bucket_characters[_bucket(first) if fraction else 0] += len(first)
                n_short += 1
        below = np.cumsum([0, *bucket_characters])
        wanted = fraction * below[-1]
        n_held_buckets = int(np.abs(below - wanted).argmin())
        # A few documents that outweigh the rest, or many copies of one, may leave no choice near the fraction.
        error = abs(below[n_held_buckets] - wanted)
        whole = whole or (n_short >= MIN_DOCUMENTS and error <= min(wanted, below[-1] - wanted) / 2)
        n_characters = int(below[-1]) + sum(long_lengths.values())
        return cls(fraction, n_short + len(long_lengths), n_characters, long_lengths, n_held_buckets if whole else None)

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
        if self.n_held_buckets is not None and length < PART:
            return 0 if _bucket(first) < self.n_held_buckets else length
        return length - int(length * self.fraction)

"""Picks the text that a BPE tokenizer is learnt from."""

import re
from collections.abc import Iterable

import numpy as np

from .encoder import cut_at_words

MAX_CHARACTERS = 1 << 25
MAX_DISTINCT_BYTES = 1 << 22
"""The library's memory grows with the bytes of the distinct words. In text without spaces, that is all of it."""
_LONGEST_WORD = 256
_WORD = re.compile(r"\w+|[^\w\s]+|\s{2,}")


def bpe_sample(texts: Iterable[str], n_characters: int) -> list[str]:
    """All of a small text, and evenly spread pieces of a large one, which has about n_characters."""
    fraction = MAX_CHARACTERS / max(n_characters, 1)
    due = 0.0  # characters by which the sample is behind that fraction
    spread = []
    for text in texts:
        for piece in cut_at_words(text):
            due += fraction * len(piece)
            if due > 0:
                spread.append(piece)
                due -= len(piece)
    sample: list[str] = []
    seen: set[str] = set()
    n_bytes = 0
    for index in np.random.default_rng(0).permutation(len(spread)):  # so that stopping early leaves it spread
        piece = spread[index]
        words = set(_WORD.findall(piece))
        if max(map(len, words), default=0) > _LONGEST_WORD:  # learning takes time by the square of a word's length
            sample += [piece[start : start + _LONGEST_WORD] for start in range(0, len(piece), _LONGEST_WORD)]
        else:
            sample.append(piece)
        n_bytes += len("".join(words - seen).encode())
        seen |= words
        if n_bytes > MAX_DISTINCT_BYTES:
            break
    return sample

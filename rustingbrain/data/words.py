"""Encodes a corpus faster than the library alone, by asking it about each distinct word once."""

import json
import re
from array import array
from collections.abc import Sequence
from itertools import chain, filterfalse, product

from .encoding import Encoder, Piece

_WORD = re.compile(r"\s*\S*(?:(?<![a-zA-Z0-9])[^\S ]\s*\S*)*")
"""With the white space before it. A line break after punctuation stays with it, as many tokenizers have it."""
_MOST_BYTES, _ENTRY_BYTES = 1 << 28, 160


def keeps_words_apart(encoder: Encoder) -> bool:
    """Whether a text's ids are those of its words, each encoded alone."""
    spec, splitter = json.loads(encoder.inner.to_str()), encoder.inner.pre_tokenizer
    model = spec["model"]
    if spec["normalizer"] not in (None, {"type": "NFC"}) or model.get("dropout"):
        return False
    for token in spec["added_tokens"]:
        if token["lstrip"] or token["rstrip"] or token["single_word"] or re.search(r"\s", token["content"]):
            return False
    options = "merges", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk", "ignore_merges"
    by_character = model["type"] == "BPE" and not any(map(model.get, options))

    def units(text: str) -> list[str]:
        found = [unit for unit, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        return list("".join(found)) if by_character else found

    # Splitting rules go by kinds of characters, so every run of four kinds shows whether one spans two words.
    probe = "".join(map("".join, product("sA1.'\u4e2d \n\t", repeat=4)))
    return units(probe) == [unit for word in _WORD.findall(probe) if word for unit in units(word)]


class PieceEncoder:
    """Gives the ids of pieces as bytes of the C type `typecode`, and remembers those of words where that is exact."""

    def __init__(self, encoder: Encoder, typecode: str) -> None:
        self._encoder, self._typecode = encoder, typecode
        self._by_word = keeps_words_apart(encoder)
        self._known: dict[str, bytes] = {}
        self._n_bytes = 0

    def __call__(self, batch: Sequence[Piece]) -> list[bytes]:
        if not self._by_word:
            return [array(self._typecode, ids).tobytes() for ids in self._encoder.encode_pieces(batch)]
        if self._n_bytes > _MOST_BYTES:
            self._known, self._n_bytes = {}, 0
        known, words = self._known, [_WORD.findall(piece.text) for piece in batch]
        new = list(filterfalse(known.__contains__, set(chain.from_iterable(words))))
        encoded = [array(self._typecode, ids).tobytes() for ids in self._encoder.encode_each(new)]
        known.update(zip(new, encoded, strict=True))
        self._n_bytes += _ENTRY_BYTES * len(new) + 4 * sum(map(len, new)) + sum(map(len, encoded))
        return [b"".join(map(known.__getitem__, each)) for each in words]

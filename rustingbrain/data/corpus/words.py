"""Encodes a corpus faster than the library alone, by asking it about each distinct word once.

A word here is whatever lies between two places where the tokenizer always splits a text.
"""

import json
import re
import string
import struct
from collections.abc import Iterable, Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np

from ..tokenizer.encoder import Encoder, Piece

_ANY, _LETTERS = bytes(range(256)), string.ascii_letters.encode()
_CLOSERS, _OPENERS = '!"()*,-./:;=?[\\]{}', '"([{\\'
_ALPHABETS = _LETTERS + bytes(range(0xC3, 0xD9))  # with the bytes that start Latin, Greek, Cyrillic and Hebrew letters
_NOT_BLANK = bytes([*range(0x21, 0x7F), *range(0x8B, 0x9F), *range(0xB0, 0xC0)])  # no white space ends in these
_RULES = (  # a word may start at a byte, given (the byte before, that byte, the byte after)
    (_NOT_BLANK, b" ", _ANY),
    (_ANY, b" ", _ALPHABETS + _OPENERS.encode()),
    (_LETTERS + string.digits.encode(), f"\n\t{_CLOSERS}".encode(), _ANY),
    (b"\n", _ALPHABETS, _ANY),
)
_KEY_MASKS = np.array([[(1 << 8 * min(max(n - skip, 0), 8)) - 1 for n in range(17)] for skip in (0, 8)], np.uint64)
_MAX_BYTES, _ENTRY_BYTES = 200 << 20, 160
_LONG_WORD = 1024


class _Cutter:
    """Finds where words start, with one bit for each rule in three tables of bytes."""

    def __init__(self, rules: Sequence[tuple[bytes, bytes, bytes]]) -> None:
        self._tables = np.zeros((3, 256), np.uint8)
        for bit, rule in enumerate(rules):
            for table, members in zip(self._tables, rule, strict=True):
                table[list(members)] |= 1 << bit

    def bounds(self, data: bytes, forced: Sequence[int] | np.ndarray) -> np.ndarray:
        """Each word's start, and then the last one's end. `forced` are among them, and include 0 and len(data)."""
        before, at, after = (np.frombuffer(data.translate(table.tobytes()), np.uint8) for table in self._tables)
        starts = np.zeros(len(data) + 1, bool)
        starts[1:-2] = before[:-2] & at[1:-1] & after[2:]
        starts[forced] = True
        return np.flatnonzero(starts)


def exact_rules(encoder: Encoder) -> list[tuple[bytes, bytes, bytes]]:
    """The rules under which a text's ids are those of its words, each encoded alone."""
    spec, splitter = json.loads(encoder.inner.to_str()), encoder.inner.pre_tokenizer
    model = spec["model"]
    if spec["normalizer"] not in (None, {"type": "NFC"}) or model.get("dropout"):
        return []
    spans_words = re.compile(rf"^[\w{re.escape(_OPENERS)}]|\s|\w[{re.escape(_CLOSERS)}]")
    for token in spec["added_tokens"]:
        if spans_words.search(token["content"]) or token["lstrip"] or token["rstrip"] or token["single_word"]:
            return []
    options = "merges", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk", "ignore_merges"
    by_character = model["type"] == "BPE" and not any(map(model.get, options))

    def units(data: bytes) -> list[str]:
        found = [unit for unit, _ in splitter.pre_tokenize_str(data.decode())] if splitter else [data.decode()]
        return list("".join(found)) if by_character else found

    if units(b"a.") != units(b"a") + units(b"."):  # it marks the start of a text, or does not split at all
        return []
    # Tokenizers split by kinds of characters, so every run of four kinds shows whether a rule cuts where they do not.
    runs = [*map("".join, product("sA1.'\u0436 \n", repeat=4)), *(f"a{mark}b\t1{mark}2  {mark}" for mark in _CLOSERS)]
    probe = "".join(runs).encode()
    wanted = units(probe)
    rules: list[tuple[bytes, bytes, bytes]] = []
    for rule in _RULES:
        bounds = _Cutter([*rules, rule]).bounds(probe, [0, len(probe)]).tolist()
        if wanted == [unit for start, stop in pairwise(bounds) for unit in units(probe[start:stop])]:
            rules.append(rule)
    return rules


def _representatives(data: bytes, bounds: np.ndarray) -> np.ndarray:
    """For each word, the index of an equal word that is encoded in its place. Most equal words get the same one.

    All words write their index into a hash table. Each then adopts the one that it finds there, if their bytes agree.
    """
    starts = bounds[:-1]
    lengths = np.diff(bounds)
    next_8_bytes = np.ndarray(len(data) + 8, "<u8", data + bytes(16), strides=(1,))  # overlapping views
    short = np.minimum(lengths, 16)
    # The key is a word's first 16 bytes, as two integers.
    low = next_8_bytes[starts] & _KEY_MASKS[0][short]
    high = next_8_bytes[starts + 8] & _KEY_MASKS[1][short]
    bits = len(starts).bit_length() + 1
    slots = (((low + high * 0xBF58476D1CE4E5B9) * 0x9E3779B97F4A7C15) >> (64 - bits)).view(np.int64)
    own = np.arange(len(starts))
    table = np.empty(1 << bits, np.int32)
    table[slots] = own
    found = table[slots].astype(np.intp)
    equal = (low[found] == low) & (high[found] == high) & (lengths[found] == short) & (lengths <= 16)
    return np.where(equal, found, own)


class PieceEncoder:
    """Gives the ids of pieces as the bytes of arrays of `dtype`. Several threads may call it at once."""

    def __init__(self, encoder: Encoder, dtype: np.dtype) -> None:
        self._encoder, self._dtype = encoder, dtype
        self._cutter = _Cutter(rules) if (rules := exact_rules(encoder)) else None
        self._known: dict[bytes, bytes] = {}
        self._n_bytes = 0

    def __call__(self, batch: Sequence[Piece]) -> list[bytes]:
        if not self._cutter or not batch:
            return self._packed(self._encoder.encode_pieces(batch))
        texts = [piece.text.encode() for piece in batch]
        data, piece_bounds = b"".join(texts), np.cumsum([0, *map(len, texts)])
        bounds = self._cutter.bounds(data, piece_bounds)
        if len(data) > _LONG_WORD * len(bounds):  # such words do not come again
            return self._packed(self._encoder.encode_each([piece.text for piece in batch]))
        representative = _representatives(data, bounds)
        chosen = np.flatnonzero(representative == np.arange(len(representative)))
        encoded = self._ids(
            [data[a:b] for a, b in zip(bounds[chosen].tolist(), bounds[chosen + 1].tolist(), strict=True)]
        )

        # Each word copies the ids of its representative.
        counts, sources = np.empty((2, len(representative)), np.intp)
        counts[chosen] = np.fromiter(map(len, encoded), np.intp) // self._dtype.itemsize
        sources[chosen] = counts[chosen].cumsum() - counts[chosen]
        counts = counts[representative]
        places = np.concatenate([[0], counts.cumsum()])
        copies = np.repeat(sources[representative] - places[:-1], counts) + np.arange(places[-1])
        ids = np.frombuffer(b"".join(encoded), self._dtype)[copies]
        return [ids[a:b].tobytes() for a, b in pairwise(places[np.searchsorted(bounds, piece_bounds)].tolist())]

    def _packed(self, lists: Iterable[list[int]]) -> list[bytes]:
        code = self._dtype.char
        return [struct.pack(f"={len(ids)}{code}", *ids) for ids in lists]

    def _ids(self, words: list[bytes]) -> list[bytes]:
        if self._n_bytes > _MAX_BYTES:
            self._known, self._n_bytes = {}, 0  # not clear(): another thread may be using it
        known = self._known
        found: list[Any] = list(map(known.get, words))
        missing = [index for index, ids in enumerate(found) if ids is None]
        new = list({words[index] for index in missing})
        encoded = self._packed(self._encoder.encode_each(list(map(bytes.decode, new))))
        known.update(zip(new, encoded, strict=True))
        self._n_bytes += _ENTRY_BYTES * len(new) + sum(map(len, new)) + sum(map(len, encoded))
        for index in missing:
            found[index] = known[words[index]]
        return found

"""Turns long texts into ids, in parallel and in bounded memory."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
import tokenizers

_PIECE = 1 << 14
_PIECES_AT_ONCE = 128
_WORD_START = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")


def cut_at_words(text: str) -> Iterator[str]:
    """Cut where a word starts, which no token spans. The library then works in parallel, and in bounded memory."""
    start = 0
    while start < len(text):
        match = _WORD_START.search(text, start + _PIECE)
        stop = match.start() if match else len(text)
        yield text[start:stop]
        start = stop


class Encoder:
    """The encoding half of a Tokenizer."""

    inner: tokenizers.Tokenizer
    end_id: int | None

    def encode(self, text: str) -> np.ndarray:
        """int32 ids, with no special token added."""
        if not isinstance(text, str):
            raise ValueError(f"A tokenizer encodes a str, not {type(text).__name__}.")
        pieces, parts = (
            cut_at_words(text) if len(text) > _PIECE and self._allows_cuts else iter([text]),
            [np.empty(0, np.int32)],
        )
        while batch := list(islice(pieces, _PIECES_AT_ONCE)):
            try:
                encodings = self.inner.encode_batch_fast(batch, add_special_tokens=False)
            except Exception:  # the library does not say which character
                self._name_unknown_character("".join(batch))
                raise
            parts += [np.array(encoding.ids, np.int32) for encoding in encodings]
        return np.concatenate(parts)

    def encode_parts(self, parts: Iterable[str]) -> Iterator[tuple[np.ndarray, int]]:
        """The ids of one text that arrives in parts, a stretch at a time, each with its bytes of UTF-8."""
        text = "".join(parts)
        yield self.encode(text), len(text.encode())

    @cached_property
    def _allows_cuts(self) -> bool:
        """Not if the start of a text is special, as for tokenizers that put a space there."""
        spec = json.loads(self.inner.to_str())
        pipeline = json.dumps([spec["normalizer"], spec["pre_tokenizer"]])
        return not re.search(r'"(Prepend|Metaspace|Strip|Precompiled)"|"add_prefix_space": true', pipeline)

    def _name_unknown_character(self, text: str) -> None:
        for char in dict.fromkeys(text):
            try:
                self.inner.encode(char)
            except Exception:
                raise ValueError(
                    f"The tokenizer has no token for the character {char!r} (U+{ord(char):04X})."
                ) from None

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        """All texts end to end, with the end token between them if there is one."""
        between = np.array([] if self.end_id is None else [self.end_id], np.int32)
        return np.concatenate([between[:0], *[part for text in texts for part in (between, self.encode(text))][1:]])

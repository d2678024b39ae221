"""Turns long texts into ids, in parallel and in bounded memory."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import tokenizers

_PIECE, _LONGEST_PIECE, _LEAD = 1 << 14, 1 << 15, 16
_PIECES_AT_ONCE = 64
_CONTEXT = 128
"""Characters, which is more than any token has."""
_CUTS = (  # places that no token spans, the surest first; each match ends at one
    re.compile(r"\w(?= \w)|\S\n(?=\w)"),
    re.compile(r"[^\W_](?=[\s,.;:!?\"()\u3001\u3002\uff0c])"),
)


class Piece(NamedTuple):
    lead: str
    """What comes just before it; empty at the start of a text."""
    text: str


def pieces(parts: Iterable[str]) -> Iterator[Piece]:
    """One text, cut at the same places however it arrives. The library then works in parallel, in bounded memory.

    A cut falls between words, or failing that before punctuation, or failing that anywhere.
    """
    lead, text = "", ""
    for part in parts:
        text, start = text + part, 0
        while len(text) - start > _LONGEST_PIECE:
            limit = start + _LONGEST_PIECE
            stop = next((match.end() for cut in _CUTS if (match := cut.search(text, start + _PIECE, limit))), limit)
            yield Piece(lead, text[start:stop])
            lead, start = text[stop - _LEAD : stop], stop
        text = text[start:]
    if text:
        yield Piece(lead, text)


def cut_at_words(text: str) -> Iterator[str]:
    return (piece.text for piece in pieces([text]))


class Encoder:
    """The encoding half of a Tokenizer."""

    inner: tokenizers.Tokenizer
    end_id: int | None
    limit: int | None = None
    """The size of the model's vocabulary, if the tokenizer has added tokens past it."""

    def encode(self, text: str) -> np.ndarray:
        """int32 ids, with no special token added."""
        if not isinstance(text, str):
            raise ValueError(f"A tokenizer encodes a str, not {type(text).__name__}.")
        if len(text) <= _LONGEST_PIECE:
            return np.array(next(self.encode_each([text])), np.int32)
        return np.concatenate([ids for ids, _ in self.encode_parts([text])])

    def encode_parts(self, parts: Iterable[str]) -> Iterator[tuple[np.ndarray, int]]:
        """The ids of one text that arrives in parts, a stretch at a time, each with its bytes of UTF-8."""
        remaining = pieces(parts)
        while batch := list(islice(remaining, _PIECES_AT_ONCE)):
            ids = np.concatenate([np.array(ids, np.int32) for ids in self.encode_pieces(batch)])
            yield ids, sum(len(piece.text.encode()) for piece in batch)

    def encode_pieces(self, batch: Sequence[Piece]) -> Iterator[list[int]]:
        """Some tokenizers mark the start of a text. So a piece is encoded after its lead, whose ids are dropped."""
        leads = self.encode_each([piece.lead for piece in batch if piece.lead])
        for piece, ids in zip(batch, self.encode_each([lead + text for lead, text in batch]), strict=True):
            lead = next(leads) if piece.lead else []
            yield ids[len(lead) :] if ids[: len(lead)] == lead else next(self.encode_each([piece.text]))

    def encode_each(self, texts: list[str]) -> Iterator[list[int]]:
        """Short texts, each by itself, on all cores."""
        try:
            encodings = self.inner.encode_batch_fast(texts, add_special_tokens=False) if texts else []
        except Exception:  # the library does not say which character
            self._name_unknown_character("".join(texts))
            raise
        if self.limit is not None:
            for encoding in encodings:
                if (largest := max(encoding.ids, default=0)) >= self.limit:
                    raise ValueError(
                        f"The text holds {self.inner.id_to_token(largest)!r}, which is token {largest}, but the model "
                        f"has embeddings for only {self.limit} tokens."
                    )
        return (encoding.ids for encoding in encodings)

    def encode_after(self, before: str, text: str) -> np.ndarray:
        """The ids of a text as it follows those of `before`, so that together they decode to the two joined.

        Where a token would span the two, the text is encoded after something that merges with nothing. On its own, it
        would get the space with which SentencePiece marks the start of a text.
        """
        for lead in (before[-_CONTEXT:], *(("\n", "\U0010fffd") if self._marks_start else ())):
            head, ids = self.encode(lead), self.encode(lead + text)
            if np.array_equal(ids[: len(head)], head):
                return ids[len(head) :]
        return self.encode(text)

    @cached_property
    def _marks_start(self) -> bool:
        normalizer, splitter = self.inner.normalizer, self.inner.pre_tokenizer
        text = normalizer.normalize_str("a") if normalizer else "a"
        return (splitter.pre_tokenize_str(text)[0][0] if splitter else text) != "a"

    def _name_unknown_character(self, text: str) -> None:
        for char in dict.fromkeys(text):
            if "\ud800" <= char <= "\udfff":
                raise ValueError(f"The text holds {char!a}, which is half of a character.") from None
            try:
                self.inner.encode(char)
            except Exception:
                raise ValueError(
                    f"The tokenizer has no token for the character {char!r} (U+{ord(char):04X})."
                ) from None

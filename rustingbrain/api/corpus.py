"""From text files to a tokenizer and token streams."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..checks import number
from ..data.text import Paths, StrPath, hold_out, read_texts
from ..data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    training: np.ndarray
    validation: np.ndarray
    fingerprint: str
    """Equal exactly when the tokenizer and both streams are."""
    bytes_per_token: float
    """Of the validation text, or of the training text if there is none."""

    @classmethod
    def read(
        cls,
        paths: Paths,
        tokenizer: Tokenizer | StrPath,
        vocab_size: int,
        val_fraction: float,
        encoding: str,
        *,
        val: Paths | None = None,
        text_field: str | None = None,
        progress: bool = False,
        exclude: Path | None = None,
    ) -> "Corpus":
        """`vocab_size` bounds a BPE tokenizer that is learnt here, from the training part alone."""
        number("val_fraction", val_fraction, zero=True, below=1)
        texts = read_texts(paths, encoding)
        training, validation = hold_out(texts, val_fraction) if val is None else (texts, read_texts(val, encoding))
        if tokenizer == "bpe":
            tokenizer = Tokenizer.bpe(training, vocab_size)
        elif tokenizer == "byte":
            tokenizer = Tokenizer.byte()
        elif tokenizer == "char":
            tokenizer = Tokenizer.char(training + validation)
        elif not isinstance(tokenizer, Tokenizer):
            tokenizer = Tokenizer.load(tokenizer)
        streams = tokenizer.encode_texts(training), tokenizer.encode_texts(validation)
        digest = hashlib.sha256(b"|".join([tokenizer.inner.to_str().encode(), *map(np.ndarray.tobytes, streams)]))
        n_bytes = sum(len(text.encode()) for text in validation or training)
        return cls(tokenizer, *streams, digest.hexdigest(), n_bytes / len(streams[bool(validation)]))

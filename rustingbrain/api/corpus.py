"""From text files to a tokenizer and token streams."""

from dataclasses import dataclass

import numpy as np

from ..checks import number
from ..data.text import Paths, StrPath, hold_out, read_texts
from ..data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    training: np.ndarray
    validation: np.ndarray

    @classmethod
    def read(
        cls, paths: Paths, tokenizer: Tokenizer | StrPath, vocab_size: int, val_fraction: float, encoding: str
    ) -> "Corpus":
        """`vocab_size` bounds a BPE tokenizer that is learnt here, from the training part alone."""
        number("val_fraction", val_fraction, zero=True, below=1)
        texts = read_texts(paths, encoding)
        training, validation = hold_out(texts, val_fraction)
        if tokenizer == "bpe":
            tokenizer = Tokenizer.bpe(training, vocab_size)
        elif tokenizer == "byte":
            tokenizer = Tokenizer.byte()
        elif tokenizer == "char":
            tokenizer = Tokenizer.char(texts)
        elif not isinstance(tokenizer, Tokenizer):
            tokenizer = Tokenizer.load(tokenizer)
        return cls(tokenizer, tokenizer.encode_texts(training), tokenizer.encode_texts(validation))

"""Writes and maps a corpus's two streams of tokens. docs/corpora.md gives the format."""

import hashlib
import json
import mmap
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from .encoding import Piece, pieces
from .holdout import Part
from .sources import digest_of
from .tokenizer import Tokenizer
from .words import PieceEncoder

FORMAT_VERSION = 1
"""Part of every cache key. Raise it when the same files would give other tokens."""
HEADER = "corpus.json"
_STREAMS = "training", "validation"
_BATCH_CHARACTERS, _PIECE_COST = 1 << 20, 32
_MOST_VERIFIED_BYTES = 1 << 26


class TokenFiles(NamedTuple):
    training: np.ndarray
    validation: np.ndarray
    fingerprint: str
    bytes_per_token: float


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    """Of all that decides which ids a text gets, and what they mean."""
    spec = json.loads(tokenizer.inner.to_str())
    stages = "added_tokens", "normalizer", "pre_tokenizer", "model", "decoder"
    return digest_of([spec[stage] for stage in stages], tokenizer.end_id)


def _dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size - 1)


def _separator(tokenizer: Tokenizer) -> list[int]:
    """The end token, or for a tokenizer without one a line break."""
    if tokenizer.end_id is not None:
        return [tokenizer.end_id]
    with suppress(ValueError):
        return tokenizer.encode("\n").tolist()
    return []


class _Stream:
    """A .npy file that grows. NumPy pads the header so that the length can be filled in afterwards."""

    def __init__(self, file: BinaryIO, dtype: np.dtype, encode: PieceEncoder, separator: bytes) -> None:
        self._file, self._dtype, self._encode, self._separator = file, dtype, encode, separator
        self._waiting: list[Piece] = []
        self._digest = hashlib.sha256()
        self._n_waiting = self._n_tokens = self._n_bytes = 0
        self._write_header()

    def _write_header(self) -> None:
        self._file.seek(0)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._n_tokens,)}
        np.lib.format.write_array_header_1_0(self._file, header)

    def add(self, piece: Piece) -> None:
        self._waiting.append(piece)
        self._n_waiting += len(piece.text) + _PIECE_COST
        if self._n_waiting >= _BATCH_CHARACTERS:
            self._flush()

    def _flush(self) -> None:
        data = bytearray()
        for piece, ids in zip(self._waiting, self._encode(self._waiting), strict=True):
            if self._n_bytes and not piece.lead:
                data += self._separator
            data += ids
            self._n_bytes += len(piece.text.encode())
        self._file.write(data)
        self._digest.update(data)
        self._n_tokens += len(data) // self._dtype.itemsize
        self._waiting, self._n_waiting = [], 0

    def finish(self) -> dict[str, object]:
        self._flush()
        self._write_header()
        return {"tokens": self._n_tokens, "text_bytes": self._n_bytes, "sha256": self._digest.hexdigest()}


def write(folder: Path, parts: Iterable[Part], tokenizer: Tokenizer) -> None:
    dtype = _dtype(tokenizer)
    encode, separator = PieceEncoder(tokenizer, dtype.char), np.array(_separator(tokenizer), dtype).tobytes()
    with (folder / "training.npy").open("wb") as training, (folder / "validation.npy").open("wb") as validation:
        streams = [_Stream(file, dtype, encode, separator) for file in (training, validation)]
        for (held, _), run in groupby(parts, itemgetter(0, 1)):
            for piece in pieces(part.text for part in run):
                streams[held].add(piece)
        header = {"format_version": FORMAT_VERSION, "tokenizer": tokenizer_digest(tokenizer)}
        header |= {name: stream.finish() for name, stream in zip(_STREAMS, streams, strict=True)}
    (folder / HEADER).write_text(json.dumps(header, indent=2) + "\n", "utf-8")


def read(folder: Path, tokenizer: Tokenizer) -> TokenFiles:
    """Raises ValueError unless the files are whole, of this format, and made with this tokenizer."""
    try:
        header = json.loads((folder / HEADER).read_bytes())
        if header["format_version"] != FORMAT_VERSION:
            raise ValueError(f"its format is version {header['format_version']}, not {FORMAT_VERSION}")
        if header["tokenizer"] != tokenizer_digest(tokenizer):
            raise ValueError("it was made with another tokenizer")
        stated = [header[name] for name in _STREAMS]
        training, validation = (_mapped(folder / f"{name}.npy", _dtype(tokenizer), header[name]) for name in _STREAMS)
        measured = stated[len(validation) > 0]
        fingerprint = digest_of(header["tokenizer"], [stream["sha256"] for stream in stated])
        bytes_per_token = measured["text_bytes"] / max(measured["tokens"], 1)
        return TokenFiles(training, validation, fingerprint, bytes_per_token)
    except Exception as error:  # NumPy parses a damaged header as Python, which can fail in many ways
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise
        raise ValueError(f"{folder} holds no usable tokens: {error}") from None


def _mapped(file: Path, dtype: np.dtype, stated: dict) -> np.ndarray:
    tokens = np.lib.format.open_memmap(file, "r")  # refuses a length that the file does not have
    if (tokens.dtype, tokens.shape, tokens.offset + tokens.nbytes) != (dtype, (stated["tokens"],), file.stat().st_size):
        raise ValueError(f"{file.name} has another width or length than {HEADER} says")
    if tokens.nbytes <= _MOST_VERIFIED_BYTES:
        if hashlib.sha256(tokens.data).hexdigest() != stated["sha256"]:
            raise ValueError(f"{file.name} has changed")
    elif hasattr(mmap, "MADV_RANDOM") and isinstance(mapping := tokens.base, mmap.mmap):
        mapping.madvise(mmap.MADV_RANDOM)  # or the system reads far around each window
    return tokens

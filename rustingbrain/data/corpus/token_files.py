"""Writes and maps a corpus's two streams of tokens. docs/corpora.md gives the format."""

import hashlib
import json
import mmap
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ..tokenizer import Tokenizer
from ..tokenizer.encoder import Piece, pieces
from .holdout import Part
from .sources import digest_of
from .words import PieceEncoder

FORMAT_VERSION = 1
"""Part of every cache key. Raise it when the same files would give other tokens."""
HEADER = "corpus.json"
_STREAMS = "training", "validation"
_BATCH_BYTES, _PIECE_COST, _BATCHES_AT_ONCE = 1 << 21, 64, 2
_MAX_VERIFIED_BYTES = 1 << 26


class TokenFiles(NamedTuple):
    training: np.ndarray
    validation: np.ndarray
    fingerprint: str
    bytes_per_token: float


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    """Of all that decides which ids a text gets, and what they mean."""
    spec = json.loads(tokenizer.inner.to_str())
    stages = "added_tokens", "normalizer", "pre_tokenizer", "model", "decoder"
    return digest_of([spec[stage] for stage in stages], tokenizer.end_id, *tokenizer.start_ids)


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

    def __init__(self, file: BinaryIO, tokenizer: Tokenizer) -> None:
        self._file, self._dtype = file, _dtype(tokenizer)
        self._start = np.array(tokenizer.start_ids, self._dtype).tobytes()
        self._separator = np.array(_separator(tokenizer), self._dtype).tobytes()
        self._digest = hashlib.sha256()
        self._n_tokens = self._n_bytes = 0
        self._write_header()

    def _write_header(self) -> None:
        self._file.seek(0)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._n_tokens,)}
        np.lib.format.write_array_header_1_0(self._file, header)

    def add(self, piece: Piece, ids: bytes) -> None:
        data = self._start + ids if not self._n_bytes else ids if piece.lead else self._separator + self._start + ids
        self._file.write(data)
        self._digest.update(data)
        self._n_tokens += len(data) // self._dtype.itemsize
        self._n_bytes += len(piece.text.encode())

    def finish(self) -> dict[str, object]:
        self._write_header()
        return {"tokens": self._n_tokens, "text_bytes": self._n_bytes, "sha256": self._digest.hexdigest()}


def _batches(parts: Iterable[Part]) -> Iterator[tuple[list[bool], list[Piece]]]:
    sides, batch, size = [], [], 0
    for (held, _), run in groupby(parts, itemgetter(0, 1)):
        for piece in pieces(part.text for part in run):
            sides.append(held)
            batch.append(piece)
            if (size := size + len(piece.text.encode()) + _PIECE_COST) >= _BATCH_BYTES:
                yield sides, batch
                sides, batch, size = [], [], 0
    yield sides, batch


def _encoded(parts: Iterable[Part], encode: PieceEncoder) -> Iterator[tuple[bool, Piece, bytes]]:
    """Two batches are in hand at a time, so that the library's threads work on one while Python does on the other."""
    waiting: deque[tuple[list[bool], list[Piece], Future[list[bytes]]]] = deque()
    with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
        for item in chain(_batches(parts), [None]):
            if item:
                waiting.append((*item, pool.submit(encode, item[1])))
            while len(waiting) > (_BATCHES_AT_ONCE if item else 0):
                sides, batch, ids = waiting.popleft()
                yield from zip(sides, batch, ids.result(), strict=True)


def write(folder: Path, parts: Iterable[Part], tokenizer: Tokenizer) -> None:
    dtype = _dtype(tokenizer)
    with (folder / "training.npy").open("wb") as training, (folder / "validation.npy").open("wb") as validation:
        streams = [_Stream(file, tokenizer) for file in (training, validation)]
        for held, piece, ids in _encoded(parts, PieceEncoder(tokenizer, dtype)):
            streams[held].add(piece, ids)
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
    if tokens.nbytes <= _MAX_VERIFIED_BYTES:
        if hashlib.sha256(tokens.data).hexdigest() != stated["sha256"]:
            raise ValueError(f"{file.name} has changed")
    elif hasattr(mmap, "MADV_RANDOM") and isinstance(mapping := tokens.base, mmap.mmap):
        mapping.madvise(mmap.MADV_RANDOM)  # or the system reads far around each window
    return tokens

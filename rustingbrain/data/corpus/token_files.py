"""Writes and maps a corpus's two streams of tokens. docs/corpora.md gives the format."""

import hashlib
import json
import mmap
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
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
_ALWAYS_VERIFIED_BYTES = 1 << 26
"""A larger file is read through only if it has been touched since it was written."""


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
        if not self._n_bytes:  # the stream's first document
            data = self._start + ids
        elif piece.lead:  # the current document continues
            data = ids
        else:
            data = self._separator + self._start + ids
        self._file.write(data)
        self._digest.update(data)
        self._n_tokens += len(data) // self._dtype.itemsize
        self._n_bytes += len(piece.text.encode())

    def finish(self) -> dict[str, object]:
        self._write_header()
        return {"tokens": self._n_tokens, "text_bytes": self._n_bytes, "sha256": self._digest.hexdigest()}


def _batches(parts: Iterable[Part]) -> Iterator[tuple[list[bool], list[Piece]]]:
    """Pieces in batches of about _BATCH_BYTES, and for each piece whether it is held out."""
    held_flags, batch, size = [], [], 0
    for (held, _), document in groupby(parts, lambda part: (part.held, part.document)):
        for piece in pieces(part.text for part in document):
            held_flags.append(held)
            batch.append(piece)
            size += len(piece.text.encode()) + _PIECE_COST
            if size >= _BATCH_BYTES:
                yield held_flags, batch
                held_flags, batch, size = [], [], 0
    yield held_flags, batch


def _encoded(parts: Iterable[Part], encode: PieceEncoder) -> Iterator[tuple[bool, Piece, bytes]]:
    """Two batches are encoded at a time, so that the library's threads work on one while Python works on the other."""
    pending: deque[tuple[list[bool], list[Piece], Future[list[bytes]]]] = deque()

    def oldest() -> Iterator[tuple[bool, Piece, bytes]]:
        held_flags, batch, ids = pending.popleft()
        return zip(held_flags, batch, ids.result(), strict=True)

    with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
        for held_flags, batch in _batches(parts):
            pending.append((held_flags, batch, pool.submit(encode, batch)))
            if len(pending) > _BATCHES_AT_ONCE:
                yield from oldest()
        while pending:
            yield from oldest()


def write(folder: Path, parts: Iterable[Part], tokenizer: Tokenizer) -> None:
    dtype = _dtype(tokenizer)
    with (folder / "training.npy").open("wb") as training, (folder / "validation.npy").open("wb") as validation:
        streams = [_Stream(file, tokenizer) for file in (training, validation)]
        for held, piece, ids in _encoded(parts, PieceEncoder(tokenizer, dtype)):
            streams[1 if held else 0].add(piece, ids)
        header = {"format_version": FORMAT_VERSION, "tokenizer": tokenizer_digest(tokenizer)}
        header |= {name: stream.finish() for name, stream in zip(_STREAMS, streams, strict=True)}
    for name in _STREAMS:
        header[name]["written"] = _times(folder / f"{name}.npy")  # type: ignore[index]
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
        measured = header["validation" if len(validation) else "training"]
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
    large = tokens.nbytes > _ALWAYS_VERIFIED_BYTES
    untouched = large and _times(file) == stated.get("written")
    if not untouched and hashlib.sha256(tokens.data).hexdigest() != stated["sha256"]:
        raise ValueError(f"{file.name} has changed")
    if large and hasattr(mmap, "MADV_RANDOM") and isinstance(mapping := tokens.base, mmap.mmap):
        mapping.madvise(mmap.MADV_RANDOM)  # or the system reads far around each window
    return tokens


def _times(file: Path) -> list[int]:
    """No program can set the second back."""
    return [file.stat().st_mtime_ns, file.stat().st_ctime_ns]

"""A corpus that does not come as files of text: token ids in an array, .npy or .bin, or texts in memory."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..text import as_paths

TOKEN_SUFFIXES = (".npy", ".bin")
LLM_C_TYPES, LLM_C_HEADER_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024
"""By the number that a file of llm.c starts with. Others, such as nanoGPT's, have no header."""
N_PEEKED, CHUNK = 1000, 1 << 22
FILE_NAME = re.compile(r"\S*[/\\]\S*|\S+\.\w{1,8}|.{1,255}\.(txt|jsonl?|parquet|csv|md|gz|npy|bin)")
FEW, SHORT_NAME = 100, re.compile(rf"\S+|{FILE_NAME.pattern}")
"""In a list of so few strings, any without a space is a name."""


def sorted_out(data: Any) -> tuple[list[Any], Any]:
    """The paths that `data` names, or else what it holds in memory: an array of ids, or an iterator of texts."""
    if isinstance(data, str | os.PathLike):
        return [data], None
    if isinstance(data, np.ndarray) and data.dtype.kind not in "OUT":
        return [], data
    if not isinstance(data, Iterable) or isinstance(data, bytes | dict):
        raise ValueError(f"Give paths, texts or token ids to train on, not a {type(data).__name__}.")
    rest = iter(data)
    first = list(islice(rest, N_PEEKED))
    items = chain(first, rest)
    if first and not isinstance(first[0], str | os.PathLike):
        return [], np.concatenate([np.ravel(x) for x in items]) if np.ndim(first[0]) else np.asarray(list(items))
    if odd := [x for x in first if not isinstance(x, str | os.PathLike)]:
        raise ValueError(f"Each text or path must be a string, not {odd[0]!r}.")
    # Names of files that are missing must not be learnt as if they were the text.
    found = [not isinstance(x, str) or os.path.exists(x) for x in first]
    name = FILE_NAME if len(first) > FEW else SHORT_NAME
    named = isinstance(data, Collection) and all(map(name.fullmatch, map(os.fspath, first)))
    if named or 2 * sum(found) >= len(first):
        return list(items), None
    return [], items


@contextmanager
def spooled(texts: Iterator[Any]) -> Iterator[Path]:
    """The texts as a temporary JSONL file, since a corpus is read more than once."""
    with tempfile.TemporaryDirectory() as folder:
        with (file := Path(folder, "texts.jsonl")).open("w", encoding="ascii") as stream:
            for i, text in enumerate(texts):
                if not isinstance(text, str):
                    raise ValueError(f"Each text must be a string, but number {i} is a {type(text).__name__}.")
                stream.write(json.dumps({"text": text}) + "\n")
        yield file


def are_token_files(paths: Sequence[Any]) -> bool:
    found = {Path(path).suffix.lower() in TOKEN_SUFFIXES for path in paths}
    if len(found) > 1:
        raise ValueError("Give files of token ids (.npy, .bin) or text, not both.")
    return found == {True}


def token_stream(source: np.ndarray | Sequence[Any], vocab_size: int) -> np.ndarray:
    """Checked ids, end to end. One file is mapped as it is, and several are joined in a temporary one."""
    if isinstance(source, np.ndarray):
        return _checked("The array", source, vocab_size)
    parts = [_checked(str(file), _mapped(file, vocab_size), vocab_size) for file in as_paths(source)]
    if len(parts) == 1:
        return parts[0]
    with tempfile.TemporaryFile() as file:
        joined = np.memmap(file, np.min_scalar_type(vocab_size - 1), "w+", shape=sum(map(len, parts)))
    return np.concatenate(parts, out=joined, casting="unsafe")


def fingerprint(*streams: np.ndarray) -> str:
    digest = hashlib.sha256()
    for stream in streams:
        for start in range(0, len(stream), CHUNK):
            digest.update(stream[start : start + CHUNK].astype("<u4").data)
        digest.update(b"|")
    return digest.hexdigest()


def _mapped(file: Path, vocab_size: int) -> np.ndarray:
    try:
        if file.suffix.lower() == ".npy":
            return np.load(file, mmap_mode="r")
        data = np.memmap(file, np.uint8, "r")
        if dtype := LLM_C_TYPES.get(int.from_bytes(data[:4].tobytes(), "little")):
            return data[LLM_C_HEADER_BYTES:].view(dtype)
        # Narrow ids that are read as wider ones are huge, far past any that is merely wrong.
        limit = max(vocab_size, min(vocab_size << 12, 1 << 24))
        wider = (data.view(dtype) for dtype in ("<u8", "<u4") if len(data) % np.dtype(dtype).itemsize == 0)
        return next((ids for ids in wider if ids[:CHUNK].max() < limit), data.view("<u2"))
    except (ValueError, EOFError) as error:
        raise ValueError(f"{file} is not a file of token ids ({error}).") from None


def _checked(name: str, ids: np.ndarray, vocab_size: int) -> np.ndarray:
    if ids.dtype.kind not in "iu" or not ids.size or not ids.ndim:
        raise ValueError(f"{name} must hold token ids as integers, not {ids.dtype} of shape {ids.shape}.")
    least, most = ids.min(), ids.max()
    if least < 0 or most >= vocab_size:
        raise ValueError(
            f"{name} has the id {least if least < 0 else most}, but the model's are 0 to {vocab_size - 1}."
        )
    return ids.reshape(-1)

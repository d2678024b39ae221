"""Turns a file's bytes, compressed or not, into text."""

import bz2
import gzip
import io
import json
import lzma
import os
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

if sys.version_info >= (3, 14):
    from compression import zstd
else:  # the GPU report runs the checkout on a GPU host's own Python
    from backports import zstd

type StrPath = str | os.PathLike[str]
type Paths = StrPath | Iterable[StrPath]

PART = 1 << 20
"""Characters read at a time."""
COMPRESSED: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".dz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".zstd": zstd.open,
}
DAMAGED = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
"""What the decompressors raise."""
BOM = "\ufeff"
_ADVICE = "If it is text in another encoding, name that with --encoding (encoding= in Python), such as"


def as_paths(paths: Paths) -> list[Path]:
    given = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not given:
        raise ValueError("No text file was given.")
    for path in given:
        if not os.path.exists(path):
            raise FileNotFoundError(f"{str(path)[:200]} does not exist; give the path of a text file.")
    return given


def open_bytes(file: Path) -> Any:
    return COMPRESSED.get(file.suffix.lower(), open)(file, "rb")


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding!r} is not a text encoding; try utf-8, utf-16 or cp1252.") from None


@contextmanager
def open_text(file: Path, encoding: str) -> Iterator[TextIO]:
    if as_paths(file)[0].is_dir():
        raise IsADirectoryError(f"{file} is a folder; give a file in it.")
    check_encoding(encoding)
    with io.TextIOWrapper(open_bytes(file), encoding) as stream:
        try:
            yield stream
        except UnicodeError as error:
            place = ""
            if isinstance(error, UnicodeDecodeError) and stream.seekable():
                place = f" (at byte {stream.buffer.tell() - len(error.object) + error.start})"
            raise ValueError(
                f"{file} is not {encoding.upper()} text{place}; it may be binary. {_ADVICE} cp1252 or utf-16."
            ) from None
        except DAMAGED as error:
            if getattr(error, "errno", None):  # the system's error, not the decompressor's
                raise
            raise ValueError(f"{file} is cut short, damaged or not a {file.suffix} file: {error}") from None


def checked_text(text: str, file: Path) -> str:
    if "\0" in text:
        raise ValueError(f"{file} is binary, not text: it holds NUL bytes. {_ADVICE} utf-16-le.")
    return text


def text_parts(file: Path, encoding: str = "utf-8") -> Iterator[str]:
    """A file's text, PART characters at a time. Line ends become "\\n" and a byte order mark is dropped."""
    with open_text(file, encoding) as stream:
        part = stream.read(1).removeprefix(BOM)
        while part := part + stream.read(PART - len(part)):
            yield checked_text(part, file)
            part = ""


def read_texts(paths: Paths, encoding: str = "utf-8") -> list[str]:
    """One text a file, whole. Some of the files may be empty."""
    files = as_paths(paths)
    texts = [text for file in files if (text := "".join(text_parts(file, encoding))).strip()]
    if not texts:
        raise all_empty(files)
    return texts


def all_empty(files: list[Path]) -> ValueError:
    return ValueError(f"{files[0]} is empty." if len(files) == 1 else f"All {len(files)} files are empty.")


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from None


def standard_library_sources() -> list[Path]:
    """Python's own modules, without the packages that are mostly tables or tests."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = "asyncio", "collections", "email", "http", "importlib", "json", "logging", "multiprocessing", "urllib"
    files = sorted(file for folder in (".", *packages) for file in (root / folder).glob("*.py"))
    return [file for file in files if not file.name.startswith("_sysconfigdata") and file.read_bytes().isascii()]

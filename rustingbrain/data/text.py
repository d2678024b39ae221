"""Reads the texts that a model trains on or is measured on."""

import json
import os
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

StrPath: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = StrPath | Iterable[StrPath]


def read_texts(paths: Paths, encoding: str = "utf-8") -> list[str]:
    """One text a file. Line ends become "\\n" and a byte order mark is dropped. Some of the files may be empty."""
    files = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not files:
        raise ValueError("No text file was given.")
    texts = [text for file in files if (text := _read(file, encoding)).strip()]
    if not texts:
        raise ValueError(f"{files[0]} is empty." if len(files) == 1 else f"All {len(files)} files are empty.")
    return texts


def _read(file: Path, encoding: str) -> str:
    if not os.path.exists(file):
        raise FileNotFoundError(f"{str(file)[:200]} does not exist; give the path of a text file.")
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a folder; give the text files in it, such as {file / '*.txt'}.")
    advice = "If it is text in another encoding, name that with --encoding (encoding= in Python), such as"
    try:
        text = file.read_text(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding!r} is not a text encoding; try utf-8, utf-16 or cp1252.") from None
    except UnicodeError as error:
        place = f" (at byte {error.start})" if isinstance(error, UnicodeDecodeError) else ""
        raise ValueError(
            f"{file} is not {encoding.upper()} text{place}; it may be binary. {advice} cp1252 or utf-16."
        ) from None
    if "\0" in text:
        raise ValueError(f"{file} is binary, not text: it holds NUL bytes. {advice} utf-16-le.")
    return text.removeprefix("\ufeff")


def json_lines(file: Path, encoding: str = "utf-8") -> Iterator[tuple[int, Any]]:
    """The value on each line that is not blank, with the line's number."""
    for number, line in enumerate(_read(file, encoding).split("\n"), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except ValueError as error:
                raise ValueError(f"{file}, line {number}: not JSON ({error}).") from None


def hold_out(texts: list[str], fraction: float) -> tuple[list[str], list[str]]:
    """The start of each text for training, and its last `fraction` of characters for validation."""
    cuts = [len(text) - int(len(text) * fraction) for text in texts]
    pairs = list(zip(texts, cuts, strict=True))
    return [text[:cut] for text, cut in pairs], [text[cut:] for text, cut in pairs if cut < len(text)]


def standard_library_sources() -> list[Path]:
    """Python's own modules, without the packages that are mostly tables or tests."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = "asyncio", "collections", "email", "http", "importlib", "json", "logging", "multiprocessing", "urllib"
    files = sorted(file for folder in (".", *packages) for file in (root / folder).glob("*.py"))
    return [file for file in files if not file.name.startswith("_sysconfigdata") and file.read_bytes().isascii()]

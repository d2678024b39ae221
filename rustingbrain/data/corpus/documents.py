"""Reads the documents of a corpus in bounded memory. A text file is one document, and so is each record or row."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ...extras import install_line
from ..text import PART, Paths, all_empty, json_lines, text_parts
from .sources import find_files, format_of

TEXT_FIELD = "text"
_ROWS_AT_ONCE = 64
_CHOOSE = "Name the one that holds the text with --text-field (text_field= in Python)."


def documents(paths: Paths, encoding: str = "utf-8", text_field: str | None = None) -> Iterator[Iterator[str]]:
    """Each document in files and folders, as consecutive parts of its text. Read one before asking for the next."""
    files = find_files(paths, encoding)
    check_text_field(files, text_field)
    return documents_in(files, encoding, text_field)


def check_text_field(files: list[Path], text_field: str | None) -> None:
    if text_field is not None and all(format_of(file) == "text" for file in files):
        raise ValueError(
            f"--text-field is for files named .jsonl or .parquet, but {files[0]} would be read as plain text. "
            "Rename it or leave the option out."
        )


def documents_in(
    files: list[Path], encoding: str, text_field: str | None, on_bytes: Callable[[int], None] = lambda size: None
) -> Iterator[Iterator[str]]:
    """Documents that are not blank. Every part but the last has PART characters. `on_bytes` gets each file's size."""
    field = TEXT_FIELD if text_field is None else text_field
    found = False
    for file in files:
        for parts in _READERS[format_of(file)](file, encoding, field):
            first = next(parts, "")
            if len(first) == PART or (first and not first.isspace()):
                found = True
                yield chain([first], parts)
        on_bytes(file.stat().st_size)
    if not found:
        raise all_empty(files)


def _plain(file: Path, encoding: str, field: str) -> Iterator[Iterator[str]]:
    parts = text_parts(file, encoding)
    first = next(parts, "")
    if re.match(rf'\{{(?=").*"{re.escape(field)}": ?"', first):
        warnings.warn(
            f"{file} looks like JSON lines, but is read as plain text. Name it .jsonl if it is.", stacklevel=1
        )
    yield chain([first], parts)


def _jsonl(file: Path, encoding: str, field: str) -> Iterator[Iterator[str]]:
    for number, record in json_lines(file, encoding):
        if not isinstance(record, dict):
            raise ValueError(f'{file}, line {number}: each line must be one JSON object, such as {{"{field}": "..."}}.')
        if field not in record:
            raise ValueError(f'{file}, line {number}: no field "{field}" among {_listed(record)}. {_CHOOSE}')
        yield _parts(record[field], field, file, "line", number)


def _parquet(file: Path, encoding: str, field: str) -> Iterator[Iterator[str]]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise ValueError(f"Parquet needs pyarrow. Run: {install_line('tables')}") from None
    with file.open("rb") as stream:
        try:
            # With a buffer it reads page by page. Otherwise it holds a whole row group, which may be the whole file.
            table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            if field not in (names := table.schema_arrow.names):
                raise ValueError(f'{file}: no column "{field}" among {_listed(names)}. {_CHOOSE}')
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=[field], use_threads=False)
            for number, value in enumerate(chain.from_iterable(batch[0].to_pylist() for batch in batches), 1):
                yield _parts(value, field, file, "row", number)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise ValueError(f"{file} is cut short, damaged or not Parquet: {error}") from None


_READERS = {"text": _plain, "jsonl": _jsonl, "parquet": _parquet}


def _listed(names: Iterable[str]) -> str:
    return repr(list(names))[:200]


def _parts(value: Any, field: str, file: Path, unit: str, number: int) -> Iterator[str]:
    """A record's text, as a file with that text would give it. Null is an empty document."""
    if value is None:
        return iter(())
    if not isinstance(value, str):
        raise ValueError(f'{file}, {unit} {number}: "{field}" holds {repr(value)[:60]}, which is not text. {_CHOOSE}')
    try:
        if not value.isascii():
            value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f'{file}, {unit} {number}: "{field}" holds {value[error.start]!a}, which is half of a character. '
            "Mend or remove that record."
        ) from None
    text = (value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value).removeprefix("\ufeff")
    return iter([text]) if len(text) <= PART else (text[start : start + PART] for start in range(0, len(text), PART))

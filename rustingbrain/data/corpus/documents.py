"""Reads the documents of a corpus in bounded memory. A text file is one document, and so is each record or row."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..examples.reader import ExampleReader
from ..examples.spellings import FORMS
from ..records import Record, format_of, records
from ..text import PART, Paths, all_empty, text_parts
from ..tokenizer import Tokenizer
from .sources import find_files, holds_examples

TEXT_FIELD = "text"
_SAMPLE = 100
"""The records in which the text is sought, when no field has its name."""
_CHOOSE = "Name the one that holds the text with --text-field (text_field= in Python)."


def documents(paths: Paths, encoding: str = "utf-8", text_field: str | None = None) -> Iterator[Iterator[str]]:
    """Each document in files and folders, as consecutive parts of its text. Read one before asking for the next."""
    files = find_files(paths, encoding)
    check_text_field(files, text_field)
    return documents_in(files, encoding, text_field)


def check_text_field(files: list[Path], text_field: str | None) -> None:
    if text_field is not None and all(format_of(file) == "text" for file in files):
        raise ValueError(
            f"--text-field is for files named .jsonl, .csv or .parquet, but {files[0]} would be read as plain text. "
            "Rename it or leave the option out."
        )


def needs_rendering(file: Path, encoding: str, text_field: str | None) -> bool:
    """Whether it holds examples, and no text field that has them written out."""
    return text_field is None and holds_examples(file, encoding) and TEXT_FIELD not in next(records(file, encoding))[1]


def documents_in(
    files: list[Path],
    encoding: str,
    text_field: str | None,
    tokenizer: Tokenizer | None = None,
    on_bytes: Callable[[int], None] = lambda size: None,
) -> Iterator[Iterator[str]]:
    """Documents that are not blank. Every part but the last has PART characters. `on_bytes` gets each file's size.

    With a tokenizer, examples are documents too, as its chat template writes them.
    """
    found = False
    for file in files:
        if tokenizer and needs_rendering(file, encoding, text_field):
            each = _examples(file, encoding, ExampleReader(tokenizer))
        else:
            each = (_plain if format_of(file) == "text" else _fields)(file, encoding, text_field)
        for parts in each:
            first = next(parts, "")
            if len(first) == PART or (first and not first.isspace()):
                found = True
                yield chain([first], parts)
        on_bytes(file.stat().st_size)
    if not found:
        raise all_empty(files)


def _plain(file: Path, encoding: str, field: str | None) -> Iterator[Iterator[str]]:
    parts = text_parts(file, encoding)
    first = next(parts, "")
    if re.match(rf'\{{(?=").*"{re.escape(field or TEXT_FIELD)}": ?"', first):
        warnings.warn(
            f"{file} looks like JSON lines, but is read as plain text. Name it .jsonl if it is.", stacklevel=1
        )
    yield chain([first], parts)


def _examples(file: Path, encoding: str, reader: ExampleReader) -> Iterator[Iterator[str]]:
    for place, record in records(file, encoding):
        yield from (_parts(text, "the example", place) for text in reader.texts(place, record))


def _fields(file: Path, encoding: str, asked: str | None) -> Iterator[Iterator[str]]:
    remaining = records(file, encoding, only=asked or TEXT_FIELD)
    if (first := next(remaining, None)) is None:
        return
    head, field = [first], asked or TEXT_FIELD
    if isinstance(first[1], dict) and field not in first[1]:
        head += islice(remaining, _SAMPLE)
        field = next((key for key in first[1] if key.lower() == field.lower()), asked or _only_prose(head) or field)
    name = f'"{field}"'
    for place, record in chain(head, remaining):
        if not isinstance(record, dict):
            raise ValueError(f'{place}: each record must be one JSON object, such as {{{name}: "..."}}.')
        if field not in record:
            examples = "" if asked or record is not first[1] else f" An example is {FORMS}."
            raise ValueError(f"{place}: no field {name} among {list(record)!r:.200}. {_CHOOSE}{examples}")
        yield _parts(record[field], name, place)


def _only_prose(head: list[Record]) -> str | None:
    """The field beside ids, labels and numbers: the longest, and the only one with several words or with structure."""
    lengths: Counter[str] = Counter()
    wordy = set()
    for key, value in (item for _, record in head if isinstance(record, dict) for item in record.items()):
        lengths[key] += len(value) if isinstance(value, str) else 0
        if isinstance(value, list) or (isinstance(value, str) and re.search(r"\S\s+\S", value)):
            wordy.add(key)
    # A CSV file without a header has its first row in the place of the names.
    named = all(re.fullmatch(r"([^\W\d][\w.-]*( \w+)?)?", key) for key in lengths)
    return max(wordy) if named and len(wordy) == 1 and 2 * lengths[max(wordy)] > lengths.total() else None


def _parts(value: Any, name: str, place: str) -> Iterator[str]:
    """A record's text, as a file with that text would give it. Null is an empty document."""
    if value is None:
        return iter(())
    if not isinstance(value, str):
        raise ValueError(f"{place}: {name} holds {repr(value)[:60]}, which is not text. {_CHOOSE}")
    try:
        if not value.isascii():
            value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{place}: {name} holds {value[error.start]!a}, which is half of a character. Mend or remove that record."
        ) from None
    text = (value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value).removeprefix("\ufeff")
    return iter([text]) if len(text) <= PART else (text[start : start + PART] for start in range(0, len(text), PART))

"""Reads the records in JSON lines, JSON arrays, CSV and Parquet files, for every command that takes text."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, TextIO

from ..extras import install_line
from .text import BOM, COMPRESSED, DAMAGED, checked_text, open_bytes, open_text

Record = tuple[str, Any]
"""Its file and line, for error messages, and its value."""

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
LONGEST_LINE = 1 << 26
_ROWS_AT_ONCE = 64
_MAX_TITLE_LINES = 10
_USUAL_COLUMNS = {"text", "messages", "conversations", "prompt", "instruction", "question"}
_SPACE = re.compile(r"\s*")


def suffix(file: Path) -> str:
    """What a file's name says that it holds, once unpacked."""
    return (Path(file.stem) if file.suffix.lower() in COMPRESSED else file).suffix.lower()


def format_of(file: Path) -> str:
    return FORMATS.get(suffix(file), "text")


def records(file: Path, encoding: str = "utf-8", only: str | None = None) -> Iterator[Record]:
    """A file of any other name is read as JSON. `only` names the one field that is needed, if there is one."""
    if format_of(file) == "parquet":
        yield from _parquet(file, only)
        return
    with open_text(file, encoding) as stream:
        yield from _csv(file, stream) if format_of(file) == "csv" else _json(file, stream)


def _lines(file: Path, stream: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(LONGEST_LINE), ""), 1):
        if len(line) == LONGEST_LINE and not line.lstrip(BOM).startswith("["):
            raise ValueError(
                f"{file}, line {number}: longer than {LONGEST_LINE:,} characters. Put one record on each "
                "line, and a text that long in a .txt file."
            )
        yield checked_text(line, file).removeprefix(BOM)  # files that were joined have a mark each


def _json(file: Path, stream: TextIO) -> Iterator[Record]:
    name = str(file)
    for number, line in enumerate(_lines(file, stream), 1):
        if not (stripped := line.strip()):
            continue
        if stripped == "{" or stripped.startswith("["):
            yield from _json_values(name, "\n" * (number - 1) + line + stream.read())
            return
        try:
            value = json.loads(stripped)
        except (ValueError, RecursionError) as error:
            raise _not_json(name, number, error) from None
        yield f"{name}, line {number}", value


def _json_values(name: str, text: str) -> Iterator[Record]:
    """Arrays of records, or records that are indented over several lines."""
    decoder, stop, line = json.JSONDecoder(), 0, 1
    while (start := _SPACE.match(text, stop).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", stop, start)
        try:
            value, stop = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _not_json(name, getattr(error, "lineno", line), error) from None
        if isinstance(value, list):
            yield from ((f"{name}, line {line}: item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{name}, line {line}", value
        line += text.count("\n", start, stop)


def _not_json(name: str, line: int, error: Exception) -> ValueError:
    why = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return ValueError(f"{name}, line {line}: not JSON ({why}). Give one JSON object a line, or an array of them.")


def _csv(file: Path, stream: TextIO) -> Iterator[Record]:
    """The first row names the columns, and shows what separates them."""
    numbered = enumerate(_lines(file, stream), 1)
    top = list(islice(numbered, _MAX_TITLE_LINES))
    # Excel's "sep=;" line says no more than the header does.
    lines = dropwhile(lambda x: re.fullmatch(r"[\s,;]*|sep=.\s*", x[1]), chain(_below_titles(top), numbered))
    first, header = next(lines, (1, ""))
    separator = max("\t,;|" if suffix(file) == ".tsv" else ",;\t|", key=header.count)
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    rows = csv.reader(
        chain([header], (line for _, line in lines)),
        delimiter=separator,
        skipinitialspace=f"{separator} " in header,
        strict=True,
    )
    place = f"{file}, line {first}"
    try:
        names = [name.strip() for name in next(rows, [])]
        while names and not names[-1]:
            names.pop()
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise csv.Error(f'two columns are called "{twice[0]:.60}"')
        while True:
            place = f"{file}, line {first + rows.line_num}"
            if (row := next(rows, None)) is None:
                return
            cells = [cell.strip() for cell in row]
            if not any(cells) or cells[: len(names)] == names:  # files that were joined have a header each
                continue
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise csv.Error(f"{len(cells)} cells, but the header is {names!r:.200}")
            yield place, dict(zip(names, row, strict=False))
    except csv.Error as error:
        raise ValueError(
            f"{place}: {error}. The first row must name the columns. A cell that holds {separator!r}, a quote or a "
            "line break must be in quotes, with its own quotes doubled."
        ) from None


def _below_titles(top: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Lines of one cell are titles, if a header follows that names a column which we know."""
    for i, (_, line) in enumerate(top):
        cells = [name for cell in re.split(r"[,;\t|]", line) if (name := cell.strip(' "\r\n').lower())]
        if len(cells) > 1:
            return top[i:] if _USUAL_COLUMNS.intersection(cells) else top
        if _USUAL_COLUMNS.intersection(cells):  # the header of a single column
            break
    return top


def _parquet(file: Path, only: str | None) -> Iterator[Record]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise ValueError(f"Parquet needs pyarrow. Run: {install_line('tables')}") from None
    with file.open("rb") as stream:
        try:
            source: Any = stream
            # A name such as a.parquet.gz is also given to a file whose pages are compressed.
            if file.suffix.lower() in COMPRESSED and stream.read(4) != b"PAR1":
                with open_bytes(file) as packed:
                    source = io.BytesIO(packed.read())
            # With a buffer it reads page by page. Otherwise it holds a whole row group, which may be the whole file.
            table = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            columns = [only] if only in table.schema_arrow.names else None
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
            for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield f"{file}, row {number}", {name: _without_nulls(value) for name, value in row.items()}
        except (pyarrow.ArrowException, UnicodeError, *DAMAGED) as error:
            raise ValueError(f"{file} is cut short, damaged or not Parquet: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct the keys of all the others in its column, such as the arguments of other tools."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

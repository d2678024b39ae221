"""Opens a DataFrame, or a CSV, TSV, Parquet or xlsx file."""

import csv
import io
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..data.text import COMPRESSED, read_texts
from .cleanup import HEAD_ROWS, filled, find_header, tidy
from .table import ReadOptions, Table, listed, name_key, quoted

SEPARATORS = "\t;,|"
"""Where two fit equally well the earlier wins, because commas also stand in numbers and names."""
HEAD_CHARACTERS = 1 << 22
BLOCK_BYTES = 1 << 23
WORKBOOKS, PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")
UNREADABLE = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".zip")


def open_table(source: Any, wanted: Sequence[str], options: ReadOptions) -> Table:
    """The `wanted` column names tell the header from a title, and the right sheet from the others."""
    if not isinstance(source, pd.DataFrame | str | os.PathLike):
        raise ValueError(f"A table is a pandas DataFrame or the path of a file, not a {type(source).__name__}.")
    suffix = "" if isinstance(source, pd.DataFrame) else Path(source).suffix.lower()
    if options.sheet is not None and suffix not in WORKBOOKS:
        raise ValueError("Only an xlsx file has sheets; leave out --sheet (sheet= in Python).")
    if isinstance(source, pd.DataFrame):
        return Table(source, "The table", source.index, options)
    path = Path(source)
    if not os.path.exists(path) or path.is_dir():
        problem = "is a folder" if os.path.exists(path) else "does not exist"
        raise FileNotFoundError(f"{str(path)[:200]} {problem}; give the path of a CSV, TSV, Parquet or xlsx file.")
    inner = Path(path.stem).suffix.lower() if suffix in COMPRESSED else ""
    if suffix in UNREADABLE or inner in (*UNREADABLE, *WORKBOOKS, *PARQUET):
        raise ValueError(f"{path}: {inner}{suffix} files cannot be read; save the table as CSV, TSV, Parquet or xlsx.")
    if suffix in PARQUET:
        with _blaming(path, "Parquet"):
            frame = pd.read_parquet(path)
        frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
        return Table(frame, str(path), range(1, len(frame) + 1), options)
    return (_read_workbook if suffix in WORKBOOKS else _read_separated)(path, wanted, options)


@contextmanager
def _blaming(path: Path, kind: str) -> Iterator[None]:
    """Around a library that reads the file. A damaged one makes it raise all sorts."""
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise ValueError(f"{path} is damaged or is no {kind} file ({reason}); save or export it again.") from None


def _read_workbook(path: Path, wanted: Sequence[str], options: ReadOptions) -> Table:
    import openpyxl

    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which hold no data
        with _blaming(path, "xlsx"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            heads = {}
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some writers state them wrongly
                if options.sheet is not None or sheet.sheet_state == "visible":
                    heads[sheet.title] = list(islice(sheet.values, HEAD_ROWS))
        with closing(book):
            title = _choose_sheet(path, heads, wanted, options.sheet)
            with _blaming(path, "xlsx"):
                rows = list(book[title].values)
                with book[title]._get_source() as xml:  # a read-only sheet does not list its merged cells
                    merged = re.findall(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', xml.read())
    grid, header = np.array(list(zip_longest(*rows)), object).T, find_header(heads[title], wanted)[0]
    for left, top, _, bottom in (openpyxl.utils.range_boundaries(span.decode()) for span in merged):
        if header + 1 < top < len(grid) and left <= grid.shape[1]:  # only the first of the merged rows has the value
            grid[top:bottom, left - 1] = grid[top - 1, left - 1]
    cells = pd.DataFrame(grid, dtype=object)
    frame = cells.iloc[header + 1 :].set_axis(["" if name is None else name for name in cells.iloc[header]], axis=1)
    source = f"{path}, sheet {quoted(title)}" if len(heads) > 1 else str(path)
    table = tidy(Table(frame, source, range(header + 2, len(cells) + 1), options), heads[title][:header])
    return replace(table, frame=table.frame.convert_dtypes().reset_index(drop=True))


def _choose_sheet(path: Path, heads: dict[str, list[Any]], wanted: Sequence[str], asked: str | None) -> str:
    titles = [title for title in heads if asked is None or name_key(title) == name_key(asked)]
    if not titles and asked is not None:
        raise ValueError(f"{path} has no sheet {quoted(asked)}. Its sheets are {listed(list(heads), 12)}.")
    titles = [title for title in ([asked] if asked in titles else titles) if any(map(filled, heads[title]))]
    if not titles:
        raise ValueError(f"{path} is empty." if asked is None else f"{path}: the sheet {quoted(asked)} is empty.")
    scores = {title: find_header(heads[title], wanted)[1] for title in titles}
    best = [title for title in titles if scores[title] == max(scores.values())]
    if len(best) > 1 and scores[best[0]] > 0:
        raise ValueError(f"{path} has such a table in the sheets {listed(best)}; choose one with --sheet (sheet=).")
    return max(best, key=lambda title: len(heads[title]))


def _head(text: str, separator: str) -> tuple[list[list[str]], list[int]]:
    """The first rows, and the offset at which each ends."""
    file, rows, ends = io.StringIO(text[:HEAD_CHARACTERS]), [], []
    try:
        for row in islice(csv.reader(file, delimiter=separator, skipinitialspace=True), HEAD_ROWS):
            rows.append(row)
            ends.append(file.tell())
    except csv.Error:  # a cell beyond this module's limit; the rows before it are enough
        pass
    return rows or [[]], ends or [0]


def _usual_width(rows: Sequence[Sequence[str]]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    widths = Counter(len(row) for row in rows if len(row) > 1 and filled(row))
    return widths.most_common(1)[0] if widths else (1, 0)


def _read_separated(path: Path, wanted: Sequence[str], options: ReadOptions) -> Table:
    (text,) = read_texts(path, options.encoding)
    heads = {separator: _head(text, separator) for separator in SEPARATORS}

    def merit(separator: str) -> tuple[int, int, bool]:
        rows = heads[separator][0]
        header, n_found = find_header(rows, wanted)
        n_regular = _usual_width(rows[header:])[1] * (len(rows[header]) > 1)
        return n_found, n_regular, not n_regular and not any(len(row) > 1 for row in rows[header:])

    separator = max(SEPARATORS, key=merit)
    rows, ends = heads[separator]
    header = find_header(rows, wanted)[0]
    if not filled(names := rows[header]):
        raise ValueError(f"{path} has no header: a row that names the columns.")
    first_line, body = text.count("\n", 0, ends[header]) + 1, text[ends[header] :].encode()
    del text
    # The header, or each row, may end in separators that the other lacks.
    n_named = max((i + 1 for i, name in enumerate(names) if name.strip()), default=1)
    width, n_regular = _usual_width(rows[header + 1 :])
    width = width if n_regular and width >= n_named else len(names)
    cells, lines = _read_body(path, body, separator, width, first_line)
    frame = cells.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))
    frame.columns = (names + [""] * width)[:width]
    table = Table(frame, str(path), lines, options, separator)
    for position in range(len(names), width):
        if (used := (table.column(position).str.strip() != "").to_numpy(bool)).any():
            raise ValueError(_ragged(path, lines[used.argmax()], width, len(names)))
    table = tidy(table, [row for row in rows[:header] if not re.match("sep=|```", "".join(row))])
    return replace(table, frame=table.frame.reset_index(drop=True))


def _ragged(path: Path, line: int, n_cells: int, n_names: int) -> str:
    return (
        f"{path}, line {line}: this row has {n_cells} cell(s), but the table has {n_names} columns. Correct or remove "
        "the line; a cell that holds the separator needs double quotes around it."
    )


def _read_body(path: Path, body: bytes, separator: str, width: int, first_line: int) -> tuple[pa.Table, np.ndarray]:
    """Every cell as text, and the line on which each row starts."""
    skipped: list[int] = []
    ragged: list[tuple[int, int]] = []

    def irregular(row: Any) -> str:
        if row.text.strip(f"{separator} \t`\x1a") and not ragged:
            ragged.append((row.number - 1, row.actual_columns))
        skipped.append(row.number - 1)
        return "skip"

    names, body = [str(i) for i in range(width)], body if body.endswith(b"\n") else body + b"\n"
    with _blaming(path, "CSV"):
        cells = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=irregular
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        ).combine_chunks()
    spans = np.ones(len(cells) + len(skipped), np.int64)
    kept = np.delete(np.arange(len(spans)), skipped)
    if body.count(b"\n") != len(spans):
        spans[kept] += sum(pc.count_substring(column, "\n").to_numpy() for column in cells.columns)
    lines = first_line + spans.cumsum() - spans
    if ragged:
        raise ValueError(_ragged(path, lines[ragged[0][0]], ragged[0][1], width))
    if spans.sum() > body.count(b"\n"):  # the last line's end lies inside a cell
        raise ValueError(f'{path}, line {lines[-1]}: a cell opens with " and is never closed; close or remove it.')
    return cells, lines[kept]

"""Tells a file's data from what people put around it: titles, units, empty rows and totals."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .numbers import are_numbers, is_empty, read_numbers
from .table import Table, as_text, matches, name_key, quoted

HEAD_ROWS = 100
"""The header is looked for in so many rows."""
MIN_SUMMED = 5
"""Under fewer rows, a mean or an unlabelled sum may be chance."""
SUM_TOLERANCE, MEAN_TOLERANCE = 1e-4, 0.05
"""For rounded cells: relative to the sum, and to the column's standard deviation."""

_TOTAL = r"(?i)(^|\s)(sub-?)?(totals?|sum|summe|gesamt|totale|totaal|итого|合计|合計)(:|\s|$)"
_MEAN = r"(?i)^(average|avg|mean):?$"


def filled(row: Sequence[Any]) -> list[str]:
    return [text for cell in row if cell is not None and (text := str(cell).strip())]


def find_header(rows: Sequence[Sequence[Any]], wanted: Sequence[str]) -> tuple[int, int]:
    """The first wide row with the most of the wanted column names, and how many of them it has."""
    keys, cells = set(map(name_key, wanted)), [filled(row) for row in rows]
    widest = max(map(len, cells))
    scores = [len(keys & set(map(name_key, row))) if 2 * len(row) > widest else -1 for row in cells]
    return scores.index(max(scores)), max(scores)


def tidy(table: Table, above: Sequence[Sequence[Any]]) -> Table:
    """Without empty rows, empty columns that have no name, a row of units, and totals. The notes say what went."""
    if titles := [row for row in map(filled, above) if row]:
        table.notes.append(f"Skipped {len(titles)} row(s) above the header, starting with {quoted(titles[0][0])}.")
    used = [i for i, name in enumerate(table.names) if name or not _blank(table, i).all()]
    if len(used) < len(table.names):
        table = replace(table, frame=table.frame.iloc[:, used])
    table = _without_empty_rows(table)
    if len(table) > 1 and _starts_with_units(table):
        table.notes.append(f"Skipped {table.place(0)}, which holds units.")
        table = table.take(slice(1, None))
    while len(table) > 2 and (totals := _totals(table)).any():
        others = f" So do {totals.sum() - 1:,} more, also skipped." if totals.sum() > 1 else ""
        table.notes.append(f"Skipped {table.place(-1)}, which sums up rows above it.{others}")
        table = table.take(~totals)
    return table


def _blank(table: Table, position: int) -> np.ndarray:
    return pc.equal(pc.utf8_trim_whitespace(as_text(table.column(position))), "").to_numpy(zero_copy_only=False)


def _without_empty_rows(table: Table) -> Table:
    blank = np.ones(len(table), bool)
    for position in range(len(table.names)):
        if blank.any():
            blank &= _blank(table, position)
    if (between := blank[: np.flatnonzero(~blank).max(initial=0)]).any():
        table.notes.append(f"Skipped {between.sum():,} empty row(s), the first at {table.place(int(blank.argmax()))}.")
    return table.take(~blank) if blank.any() else table


def _row(table: Table, row: int) -> list[str]:
    return ["".join(filled([cell])) for cell in table.frame.iloc[row]]


def _starts_with_units(table: Table) -> bool:
    """A row without numbers, whose only words stand above numbers."""
    cells = _row(table, 0)
    words = np.flatnonzero(~is_empty(pa.array(cells))).tolist()
    if len(cells) < 2 or are_numbers(cells).any() or not (len(words) or "-" in cells):
        return False
    below = table.take(slice(1, HEAD_ROWS))
    return all(
        not re.search(r"(^|\s)\d", cells[i]) and are_numbers(below.distinct(i).texts.to_pylist()).any() for i in words
    )


def _totals(table: Table) -> np.ndarray:
    """Marks the last row if it sums up the others, and any subtotals with it. A label alone makes no row a total."""
    cells, last = _row(table, -1), np.arange(len(table)) == len(table) - 1
    numeric = are_numbers(cells)
    numbers, labels = np.flatnonzero(numeric).tolist(), np.flatnonzero(~numeric & ~is_empty(pa.array(cells))).tolist()
    if matches(pa.array(cells), _TOTAL).any():
        columns = map(table.distinct, range(len(cells)))
        labelled = np.any([matches(column.texts, _TOTAL)[column.codes] for column in columns], axis=0)
        for rows in (labelled, last):
            if np.any([_are_sums(_values(table, i), rows) for i in numbers], axis=0).all():
                return rows
    if len(labels) > 1 or len(numbers) < 2 - len(labels):
        return np.zeros_like(last)
    label, above = cells[labels[0]] if labels else "", table.take(~last)
    if label and pc.any(pc.equal(above.distinct(labels[0]).texts, label)).as_py():
        return np.zeros_like(last)
    mean = bool(re.match(_MEAN, label))
    if mean and len(above) > 2 and _totals(above).any():
        return last
    return last & all(_ends_with_summary(_values(table, i), mean) for i in numbers)


def _values(table: Table, position: int) -> np.ndarray:
    try:
        return read_numbers(table, position).values
    except ValueError:  # reported later, if the column is used
        return np.full(len(table), np.nan)


def _are_sums(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Whether each marked row holds the sum of the unmarked ones above: of all, or since the previous marked row."""
    running = np.nancumsum(np.where(rows, 0, values))[rows]
    sums = np.stack([running, np.diff(running, prepend=0)])
    return (np.isclose(values[rows], sums, SUM_TOLERANCE, 0) & (sums != 0)).any(axis=0)


def _ends_with_summary(values: np.ndarray, mean: bool) -> bool:
    above = values[:-1][~np.isnan(values[:-1])]
    if np.count_nonzero(above) < MIN_SUMMED:
        return False
    if mean:
        return bool(abs(values[-1] - above.mean()) <= MEAN_TOLERANCE * above.std())
    return bool(np.isclose(values[-1], above.sum(), SUM_TOLERANCE, 0))

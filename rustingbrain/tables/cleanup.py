"""Tells a file's data from what people put around it: titles, units, empty rows and totals."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .numbers import are_numbers, is_empty, read_numbers
from .table import Table, as_text, name_key, quoted

HEAD_ROWS = 100
"""The header is looked for in so many rows."""
MIN_SUMMED = 5
"""Under fewer rows, a sum or a mean may be chance."""

_TOTAL = re.compile(r"((grand|sub) ?-?)?(totals?|sum|summe|gesamt|totale|totaal|итого|合计|合計):?", re.IGNORECASE)
_MEAN = re.compile(r"(average|avg|mean):?", re.IGNORECASE)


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
    while len(table) > 2 and _ends_with_totals(table):
        table.notes.append(f"Skipped {table.place(-1)}, which sums up the rows above it.")
        table = table.take(slice(-1))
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


def _ends_with_totals(table: Table) -> bool:
    """A row of numbers that is labelled as a total, or whose numbers are the sums or (so labelled) the means."""
    cells, above = _row(table, -1), table.take(slice(-1))
    numeric = are_numbers(cells)
    labels = np.flatnonzero(~numeric & ~is_empty(pa.array(cells)))
    if len(labels) > 1:
        return False
    label = cells[labels[0]] if len(labels) else ""
    if label and pc.any(pc.equal(above.distinct(labels[0]).texts, label)).as_py():
        return False
    if _TOTAL.fullmatch(label) or (_MEAN.fullmatch(label) and len(above) > 2 and _ends_with_totals(above)):
        return True
    if len(above) < MIN_SUMMED or not numeric.any() or (numeric.sum() < 2 and not label):
        return False
    return all(_sums_up(table, i, bool(_MEAN.fullmatch(label))) for i in np.flatnonzero(numeric).tolist())


def _sums_up(table: Table, position: int, mean: bool) -> bool:
    try:
        values = read_numbers(table, position).values
    except ValueError:  # reported later, if the column is used
        return False
    above = values[:-1][~np.isnan(values[:-1])]
    if np.count_nonzero(above) < MIN_SUMMED:
        return False
    return bool(np.isclose(values[-1], above.mean() if mean else above.sum(), rtol=1e-2 if mean else 1e-4))

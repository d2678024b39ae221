"""Decides what each column is: the target of which task, an input of which kind, or of no use."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .categories import EMPTY, Groups, group
from .columns import Category, Column, Date, Number
from .dates import Dates, holds_dates, read_dates
from .numbers import Numbers, holds_codes, holds_numbers, is_empty, read_numbers
from .table import Table, name_key, name_words, quoted

TASKS = ("classification", "regression")
MAX_NUMBERED_CLASSES = 10
MAX_CLASSES = 1000
FEW_CATEGORIES = 20
CATEGORY_INPUTS, MIN_CATEGORIES = 400, 32
"""The category columns share so many inputs, and each may keep this many categories whatever the others do."""
RAMPS, ROWS_A_RAMP, MAX_COLUMN_RAMPS = (32, 256), 10, 32
"""The number and date columns share one ramp for so many training rows, within these limits."""
MIN_COUNTED = 20

_ID_WORDS = {"id", "uuid", "guid"}
_NUMBERING_WORDS = {"no", "nr", "number", "#"}
_ORDERED_WORDS = {"year", "month", "week", "day", "hour", "minute", "second", "time", "t", "x", "age", "step", "period"}
_OTHERWISE = "; or name the column in --categorical or --drop"

type Reading = Numbers | Dates | Groups


@dataclass(frozen=True)
class Target:
    values: np.ndarray
    """Class indices or numbers, as floats, with NaN where a row has none."""
    unit: str = ""
    groups: Groups | None = None


def read_target(table: Table, position: int, task: str | None) -> Target:
    name = f"{table.source}: the target {quoted(table.names[position])}"
    if task != "classification" and holds_dates(table, position):
        raise ValueError(f"{name} holds dates; predict a number instead, such as the days until then.")
    empty = np.zeros(len(table), bool)
    if task == "regression" or (
        not task and table.column(position).dtype != "category" and holds_numbers(table, position)
    ):
        values, unit = read_numbers(table, position, "; or pass --task classification")
        empty = np.isnan(values)
        if empty.all():
            raise ValueError(f"{name} is empty in every row.")
        different = np.unique(values[~empty])
        if len(different) == 1:
            raise ValueError(f"{name} has a single class or value ({different[0]:g}); there is nothing to tell apart.")
        few = len(different) <= min(MAX_NUMBERED_CLASSES, max((~empty).sum() / 2, 2))
        if task == "regression" or not few or (different % 1).any():
            return Target(values, unit)
    groups = group(table.take(~empty) if empty.any() else table, position)
    values = np.full(len(table), np.nan)
    values[~empty] = np.where(np.array([key == EMPTY for key in groups.keys])[groups.codes], np.nan, groups.codes)
    classes = [label for key, label in zip(groups.keys, groups.labels, strict=True) if key != EMPTY]
    if len(classes) < 2:
        problem = f"has a single class ({quoted(classes[0])})" if classes else "is empty in every row"
        raise ValueError(f"{name} {problem}; there is nothing to tell apart.")
    if len(classes) > min(MAX_CLASSES, max(np.isfinite(values).sum() / 2, FEW_CATEGORIES)):
        raise ValueError(
            f"{name} has {len(classes):,} different values in {len(table):,} rows, too many for classes. Choose "
            "another target, group its values or, if they are numbers, pass --task regression."
        )
    return Target(values, groups=groups)


@dataclass
class Inputs:
    """Columns in the order of their names, so that their order in the file changes nothing."""

    columns: list[Column] = field(default_factory=list)
    parsed: list[np.ndarray] = field(default_factory=list)
    """Each column's values, for all rows."""
    read: dict[str, dict[str, Any]] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    """Why."""


def read_inputs(
    table: Table, target: int, drop: Sequence[str], categorical: Sequence[str], numeric: Sequence[str]
) -> dict[int, Reading | str]:
    """By position, what each of the other columns holds, or why it is dropped."""
    asked: dict[int, str] = {}
    for option, names in dict(drop=drop, categorical=categorical, numeric=numeric).items():
        for name in [names] if isinstance(names, str) else names:
            for position in table.positions(name) or [table.find(name, f"which --{option} names")]:
                if position == target or asked.setdefault(position, option) != option:
                    other = "is the target" if position == target else f"is named in --{asked[position]}"
                    raise ValueError(f"The column {quoted(name)} {other}; take it out of --{option}.")
    return {i: _read(table, i, asked.get(i)) for i in range(len(table.names)) if i != target}


def fit_inputs(table: Table, read: dict[int, Reading | str], training: np.ndarray) -> Inputs:
    inputs, readings = Inputs(), {}
    for position, reading in read.items():
        name = table.names[position]
        if not isinstance(reading, str) and len(np.unique(cells(reading)[training])) < 2:
            reading = "the same in every training row"
        if isinstance(reading, str):
            inputs.dropped[name or f"column {position + 1}"] = reading
        else:
            readings[table.find(name, "an input")] = reading
    if not readings:
        reasons = "".join(f"; {quoted(name)} is {why}" for name, why in list(inputs.dropped.items())[:5])
        raise ValueError(f"{table.source} has no column to predict from{reasons}. Add one, or keep one with --numeric.")

    sizes = [len(reading.keys) for reading in readings.values() if isinstance(reading, Groups)]
    most, ramps = _most_categories(sizes), int(np.clip(len(training) // ROWS_A_RAMP, *RAMPS))
    n_ramps = min(ramps // max(len(readings) - len(sizes), 1), MAX_COLUMN_RAMPS)
    fitted = []
    for position, reading in readings.items():
        column, values, details = _fit(
            table, position, reading, training, most if isinstance(reading, Groups) else n_ramps
        )
        inputs.read[column.name] = {"kind": column.kind} | details
        fitted.append((column, values))
    for column, values in sorted(fitted, key=lambda pair: (name_key(pair[0].name), pair[0].name)):
        inputs.columns.append(column)
        inputs.parsed.append(values)
    return inputs


def _read(table: Table, position: int, asked: str | None) -> Reading | str:
    """The column's numbers, days or categories, or why it is dropped."""
    name = table.names[position]
    if asked == "drop":
        return "dropped as asked"
    if not name or (not asked and re.fullmatch(r"Unnamed: \d+", name)):
        return "without a name"
    if asked:
        return group(table, position) if asked == "categorical" else read_numbers(table, position)
    words = name_words(name) or [""]
    if words[-1] not in _ID_WORDS and table.column(position).dtype != "category":
        if holds_dates(table, position):
            return read_dates(table, position, _OTHERWISE)
        if holds_numbers(table, position) and not holds_codes(table, position):
            numbers = read_numbers(table, position, _OTHERWISE)
            if np.isnan(numbers.values).all():
                return "empty"
            return "an identifier" if _numbers_rows(table, numbers.values, words) else numbers
    texts, _, counts = table.distinct(position)
    filled = ~is_empty(texts)
    n_different, n_filled = int(filled.sum()), int(counts[filled].sum())
    if n_different > max(n_filled / 2, FEW_CATEGORIES) or n_different == len(table) > 2:
        return "an identifier" if words[-1] in _ID_WORDS else "an identifier or free text"
    return group(table, position)


def _numbers_rows(table: Table, values: np.ndarray, words: list[str]) -> bool:
    """Row numbers give away the target of a sorted table, and say nothing about new rows."""
    if len(values) < MIN_COUNTED or (values % 1 != 0).any():
        return False
    if words[-1] in _NUMBERING_WORDS or words in (["index"], ["row"]):
        return len(np.unique(values)) == len(values)
    if len(table.names) == 2 or _ORDERED_WORDS & {word.removesuffix("s") for word in words}:
        return False
    steps = np.diff(values)
    return bool((steps > 0).all() and (steps == 1).mean() > 0.9)  # rows without a target leave gaps


def cells(reading: Reading) -> np.ndarray:
    """A number for each row, the same for equal cells."""
    return reading.codes if isinstance(reading, Groups) else reading.values


def _most_categories(sizes: list[int]) -> int:
    """The highest limit for one column with which all stay within CATEGORY_INPUTS."""
    limits = range(CATEGORY_INPUTS, MIN_CATEGORIES, -1)
    return next((most for most in limits if np.minimum(sizes, most).sum() <= CATEGORY_INPUTS), MIN_CATEGORIES)


def _fit(
    table: Table, position: int, reading: Reading, rows: np.ndarray, most: int
) -> tuple[Column, np.ndarray, dict[str, Any]]:
    """The column, its values, and what to tell the user about it. It gets at `most` so many categories or ramps."""
    name = table.names[position]
    if isinstance(reading, Groups):
        category = Category.fitted(name, reading, rows, most)
        labels, counts = dict(zip(reading.keys, reading.labels, strict=True)), np.bincount(reading.codes)
        details = {
            "empty": int(counts[reading.keys.index(EMPTY)]) if EMPTY in labels else 0,
            "categories": [labels[key] for key in category.keys if key != EMPTY],
            "pooled": len(np.unique(reading.codes[rows])) - len(category.keys),
            "merged": dict(reading.merged[:FEW_CATEGORIES]),
        }
        return category, category.parse(table, position), details
    if isinstance(reading, Dates):
        column: Number = Date.fitted_to_dates(name, reading, rows, most)
        ends: list[Any] = [str(np.datetime64(int(days // 1), "D")) for days in (column.low, column.high)]
    else:
        column = Number.fitted(name, Numbers(reading.values[rows], reading.unit), most)
        ends = [column.low, column.high]
    empty = np.isnan(reading.values)
    if (wild := column.missing(reading.values) & ~empty).any():
        table.notes.append(wild_note(table, position, wild, "taken as empty"))
    return column, reading.values, {"empty": int(empty.sum()), "range": ends, "unit": column.unit}


def wild_note(table: Table, position: int, wild: np.ndarray, outcome: str) -> str:
    row = int(wild.argmax())
    problem = f"has {table.cell(position, row)}, far from all its other values; {wild.sum():,} such cell(s) {outcome}."
    return f"{table.place(row).capitalize()}: column {quoted(table.names[position])} {problem}"

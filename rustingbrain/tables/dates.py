"""Dates as people spell them, read as days since 1970 on the clock that they were written in."""

import datetime
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .numbers import holds_numbers, is_empty, read_numbers
from .table import DATE_ORDERS, SAMPLE_ROWS, Table, cast_all, matches, name_words

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
SERIAL_1970 = 25569
SERIALS = (18264, 73051)
"""Spreadsheets' day numbers for 1950 and 2100."""
POSIX_FIRST_YEAR = 1969
YEARS_AHEAD = 10
"""A two-digit year that would lie further in the future needs the column's other years to settle its century."""

_MONTH = f"(?:{'|'.join(MONTHS)})"
_REWRITES = (
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+", ""),
    (r"(\d)(st|nd|rd|th)\b", r"\1"),
    (rf"^(\d\d?)[-/. ]+({_MONTH})[a-z]*[-/., ]+(\d+)", r"\1/\2/\3"),
    (rf"^({_MONTH})[a-z]*[-/. ]+(\d\d?)[-/., ]+(\d+)", r"\2/\1/\3"),
    (rf"^({_MONTH})[a-z]*[-/. ]+(\d{{4}})$", r"1/\1/\2"),
    (r"^((?:19|20)\d\d)[-/](0[1-9]|1[0-2])$", r"\1-\2-01"),
    (r"^(\d{4})年(\d\d?)月(\d\d?)日", r"\1-\2-\3"),
)
_PARTS = (
    rf"^(?P<a>\d{{4}}|\d\d?)(?P<mark>[-/.])(?P<b>\d\d?|{_MONTH})[-/.](?P<c>\d{{4}}|\d\d?)"
    r"(?:[t, ]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?$"
)
_VERSION_OR_CODE = r"^\d\d?[-/.]\d\d?[-/.]\d$|^\d\.\d\d?\.\d\d$"
_NAMES_A_DATE = r"^day$|^date\b|(?<!\bto )(?<!\bper )(?<!\bby )(?<!\bon )(?<!\bat )\bdate ?(time)?$"
"""Order date, but neither sales per day nor sales to date."""


class Dates(NamedTuple):
    values: np.ndarray
    """Days, with NaN for an empty cell."""
    order: str | None = None
    """Of day, month and year, if the cells or the user settled it."""


def _normalised(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
    for pattern, replacement in _REWRITES:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return pc.if_else(matches(texts, _VERSION_OR_CODE), "code", texts)


def _days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """NaN where the calendar has no such day."""
    months = ((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    first, following = (
        start.astype("datetime64[D]").astype(float) for start in (months, months + np.timedelta64(1, "M"))
    )
    return np.where((month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first), first + day - 1, np.nan)


def _from_numbers(table: Table, position: int) -> np.ndarray | None:
    """The days, if every cell is like 20240131, or like a spreadsheet's 45322."""
    if not holds_numbers(table, position):
        return None
    values = read_numbers(table, position).values
    known = values[~np.isnan(values)]
    if ((known >= SERIALS[0]) & (known < SERIALS[1])).all() and len(known):
        return values - SERIAL_1970
    if ((known > 1900_00_00) & (known < 2100_00_00)).all() and len(known):
        digits = np.nan_to_num(values)
        days = _days(digits // 10000, digits // 100 % 100, digits % 100)
        return days if np.isfinite(days).sum() == len(known) else None
    return None


def holds_dates(table: Table, position: int) -> bool:
    kind, words = table.column(position).dtype.kind, name_words(table.names[position])
    if {"date", "day", "datetime"} & set(words) and _from_numbers(table, position) is not None:
        serials = np.nanmax(read_numbers(table, position).values) < SERIALS[1]  # any amount can look like those
        return not serials or bool(re.search(_NAMES_A_DATE, " ".join(words)))
    if kind in "Mbiuf":
        return kind == "M"
    texts = table.distinct(position).texts
    sample = texts.filter(~is_empty(texts))[:SAMPLE_ROWS]
    return 2 * matches(_normalised(sample), _PARTS).sum() >= max(len(sample), 1)


def read_dates(
    table: Table, position: int, otherwise: str = "", order: str | None = None, first_year: int | None = None
) -> Dates:
    """`otherwise` ends the advice about a cell that is no date.

    A fitted model gives the `order` to take if the cells leave it open, and the `first_year` that two digits can mean.
    """
    column = table.column(position)
    if column.dtype.kind == "M" and isinstance(column.dtype, np.dtype):
        return Dates(_since_1970(column.to_numpy()), table.options.date_order)
    distinct = table.distinct(position)
    empty = is_empty(distinct.texts)
    if (stamps := cast_all(pc.if_else(empty, "", distinct.texts), pa.timestamp("us"))) is not None:
        return Dates(_since_1970(stamps)[distinct.codes], table.options.date_order)
    if (days := _from_numbers(table, position)) is not None:
        return Dates(days, table.options.date_order)

    readings = _readings(distinct.texts, table.options.date_order, first_year)
    misses = {name: int(distinct.counts[np.isnan(days) & ~empty].sum()) for name, (days, _) in readings.items()}
    orders = [name for name in readings if misses[name] == min(misses.values())]
    orders = [order] if order in orders else orders
    days, no_century = readings[orders[0]]
    if misses[orders[0]]:
        row = distinct.first_row(np.isnan(days) & ~empty)
        problem = f"holds dates, but this cell is {table.cell(position, row)}. Write it like 2024-01-31, or empty it"
        table.refuse(position, row, f"{problem}{otherwise}.")
    for other in orders[1:]:
        if (differs := (readings[other][0] != days) & ~empty).any():
            row = distinct.first_row(differs)
            advice = f"Say which with --date-order {' or '.join(orders)} (date_order= in Python)."
            table.refuse(position, row, f"has {table.cell(position, row)}, which could be two dates. {advice}")
    if no_century.any():
        row = distinct.first_row(no_century)
        problem = f"has {table.cell(position, row)}, and its other dates do not settle the century"
        table.refuse(position, row, f"{problem}. Write the years with four digits{otherwise}.")
    return Dates(days[distinct.codes], orders[0] if len(orders) == 1 else None)


def year_of(days: float) -> int:
    return 1970 + int(np.datetime64(int(days // 1), "D").astype("datetime64[Y]").astype(int))


def _since_1970(stamps: np.ndarray) -> np.ndarray:
    return (stamps.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _first_year(years: np.ndarray) -> int | None:
    """The start of the hundred years in which a column's two-digit years lie, or None if it leaves that open."""
    latest, turn = datetime.date.today().year % 100 + YEARS_AHEAD, POSIX_FIRST_YEAR % 100
    short, first = np.unique(years[years < 100]), POSIX_FIRST_YEAR
    if ((short > latest) & (short < turn)).any():
        # On a circle of a hundred years, the column ends where its one wide gap begins: 40 to 99 and 00 end in 2000.
        ring = np.unique(years % 100)
        gaps = np.diff(ring, append=ring[0] + 100)
        end = int(ring[gaps.argmax()])
        if latest < end < turn or (2 * gaps >= gaps.max()).sum() > 1:
            return None
        first = end + (2000 if end <= latest else 1900) - 99
    written_out = years[years >= 100]
    return None if ((written_out < first) | (written_out >= first + 100)).any() else first


def _readings(texts: pa.Array, date_order: str | None, first_year: int | None) -> dict[str, tuple[np.ndarray, ...]]:
    """For each order of day, month and year that is in question: the days, and which of them lack a century."""
    found = pc.extract_regex(_normalised(texts), _PARTS)
    part = {key.name: cells.fill_null("") for key, cells in zip(found.type, found.flatten(), strict=True)}

    def number(name: str) -> np.ndarray:
        return pc.if_else(matches(part[name], r"^\d"), part[name], "0").cast(pa.float64()).to_numpy()

    named_month = pc.index_in(part["b"], pa.array(MONTHS)).fill_null(-1).to_numpy() + 1
    a, b, c, hour = number("a"), number("b") + named_month, number("c"), number("hour")
    hour = np.where(matches(part["half"], "."), hour % 12 + 12 * matches(part["half"], "pm"), hour)
    time = (hour * 3600 + number("minute") * 60 + number("second")) / 86400

    def reading(order: str) -> tuple[np.ndarray, ...]:
        # A leading four-digit year, or a month's name, leaves no doubt.
        cells = [a > 99, named_month > 0, np.True_]
        year, month, day = (
            np.select(cells, [(a, b, c)[each.index(letter)] for each in ("ymd", "dmy", order)]) for letter in "ymd"
        )
        short = (year < 100) & (day > 0)
        first = first_year or _first_year(year[day > 0])
        start = first or POSIX_FIRST_YEAR
        return _days(np.where(short, start + (year - start) % 100, year), month, day) + time, short & (first is None)

    # 24-01-31 may start with its year; 24/01/31 not.
    orders = [date_order] if date_order else DATE_ORDERS if matches(part["mark"], "-").any() else ("dmy", "mdy")
    return {order: reading(order) for order in orders}

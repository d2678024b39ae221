"""Dates as people spell them, read as days since 1970 on the clock that they were written in."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .numbers import holds_numbers, is_empty, read_numbers
from .table import DATE_ORDERS, SAMPLE_ROWS, Table, cast_all, matches, name_words

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
SERIAL_1970 = 25569
SERIALS = (18264, 73051)
"""Spreadsheets' day numbers for 1950 and 2100."""
CENTURY_TURN = 69
"""Two-digit years from here on are 19xx, as in POSIX."""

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


def _normalised(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
    for pattern, replacement in _REWRITES:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return pc.if_else(matches(texts, _VERSION_OR_CODE), "code", texts)


def _days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """NaN where the calendar has no such day."""
    months = ((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    first, following = (start.astype("datetime64[D]").astype(float) for start in (months, months + 1))
    return np.where((month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first), first + day - 1, np.nan)


def _from_numbers(table: Table, position: int) -> np.ndarray | None:
    """Under a name that says they are dates: 20240131, or a spreadsheet's 45322."""
    if not {"date", "day", "datetime"} & set(name_words(table.names[position])) or not holds_numbers(table, position):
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
    kind = table.column(position).dtype.kind
    if kind == "M" or _from_numbers(table, position) is not None:
        return True
    if kind in "biuf":
        return False
    texts = table.distinct(position).texts
    sample = texts.filter(~is_empty(texts))[:SAMPLE_ROWS]
    return 2 * matches(_normalised(sample), _PARTS).sum() >= max(len(sample), 1)


def read_dates(table: Table, position: int, otherwise: str = "") -> np.ndarray:
    """NaN for an empty cell. `otherwise` ends the advice about a cell that is no date."""
    column = table.column(position)
    if column.dtype.kind == "M" and isinstance(column.dtype, np.dtype):
        return _since_1970(column.to_numpy())
    if (days := _from_numbers(table, position)) is not None:
        return days
    distinct = table.distinct(position)
    empty = is_empty(distinct.texts)
    if (stamps := cast_all(pc.if_else(empty, "", distinct.texts), pa.timestamp("us"))) is not None:
        return _since_1970(stamps)[distinct.codes]

    readings = _readings(distinct.texts, table.options.date_order)
    misses = {order: int(distinct.counts[np.isnan(days) & ~empty].sum()) for order, days in readings.items()}
    orders = [order for order in readings if misses[order] == min(misses.values())]
    days = readings[orders[0]]
    if misses[orders[0]]:
        row = distinct.first_row(np.isnan(days) & ~empty)
        problem = f"holds dates, but this cell is {table.cell(position, row)}. Write it like 2024-01-31, or empty it"
        table.refuse(position, row, f"{problem}{otherwise}.")
    for order in orders[1:]:
        if (differs := (readings[order] != days) & ~empty).any():
            row = distinct.first_row(differs)
            advice = f"Say which with --date-order {' or '.join(orders)} (date_order= in Python)."
            table.refuse(position, row, f"has {table.cell(position, row)}, which could be two dates. {advice}")
    return days[distinct.codes]


def _since_1970(stamps: np.ndarray) -> np.ndarray:
    return (stamps.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _readings(texts: pa.Array, date_order: str | None) -> dict[str, np.ndarray]:
    """The days under each order of day, month and year that is in question."""
    found = pc.extract_regex(_normalised(texts), _PARTS)
    part = {key.name: cells.fill_null("") for key, cells in zip(found.type, found.flatten(), strict=True)}

    def number(name: str) -> np.ndarray:
        return pc.if_else(matches(part[name], r"^\d"), part[name], "0").cast(pa.float64()).to_numpy()

    named_month = pc.index_in(part["b"], pa.array(MONTHS)).fill_null(-1).to_numpy() + 1
    a, b, c, hour = number("a"), number("b") + named_month, number("c"), number("hour")
    hour = np.where(matches(part["half"], "."), hour % 12 + 12 * matches(part["half"], "pm"), hour)
    time = (hour * 3600 + number("minute") * 60 + number("second")) / 86400

    def days(order: str) -> np.ndarray:
        year, month, day = ((a, b, c)[order.index(letter)] for letter in "ymd")
        return _days(year + (year < 100) * np.where(year < CENTURY_TURN, 2000, 1900), month, day) + time

    # A leading four-digit year, or a month's name, leaves no doubt. 24-01-31 may start with its year; 24/01/31 not.
    settled = np.where(a > 99, days("ymd"), days("dmy"))
    orders = [date_order] if date_order else DATE_ORDERS if matches(part["mark"], "-").any() else ("dmy", "mdy")
    return {order: np.where((a > 99) | (named_month > 0), settled, days(order)) for order in orders}

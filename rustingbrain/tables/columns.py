"""How each kind of column becomes a network's inputs. All that they learn, they learn from the training rows."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ..checks import number, one_of, whole_number
from .categories import EMPTY, Groups, key
from .dates import POSIX_FIRST_YEAR, Dates, read_dates, year_of
from .numbers import Numbers, check_unit, read_numbers
from .table import DATE_ORDERS, NO_VALUE, Table, listed

FAR_RANGES = 3
"""A value this many times the training range outside it gets a warning."""
MAX_DEVIATIONS = 1e6
MAX_LEVELS, ROWS_A_LEVEL = 16, 10
YEAR_DAYS = 365.2425
UNKNOWN = -1


@dataclass(frozen=True)
class Number:
    """Standardised. An empty cell becomes the mean, and sets a flag if the training rows had such cells."""

    kind: ClassVar[str] = "number"
    name: str
    mean: float
    scale: float
    low: float
    high: float
    flags_empty: bool
    unit: str
    levels: list[float]
    """A few whole numbers may be codes rather than amounts, so each gets a flag as well."""

    def __post_init__(self) -> None:
        number("scale", self.scale)
        number("The size of mean, low and high", abs(self.mean) + abs(self.low) + abs(self.high), zero=True)

    @classmethod
    def fitted(cls, name: str, training: Numbers, levels: bool = True) -> "Number":
        known = training.values[~np.isnan(training.values)]
        low, high = float(known.min()), float(known.max())
        scale = (float(known.std()) if low < high else 0) or 1.0
        different = np.unique(known) if levels and not (known % 1).any() else known[:0]
        flagged = different.tolist() if 2 < len(different) <= min(MAX_LEVELS, len(known) / ROWS_A_LEVEL) else []
        gaps = len(known) < len(training.values)
        return cls(name, float(known.mean()), scale, low, high, gaps, training.unit, flagged)

    @property
    def width(self) -> int:
        return 1 + len(self.levels) + self.flags_empty

    def parse(self, table: Table, position: int) -> np.ndarray:
        numbers = read_numbers(table, position)
        check_unit(table, position, numbers, self.unit)
        return numbers.values

    def doubts(self, table: Table, position: int, values: np.ndarray) -> list[str]:
        doubts, margin = [], FAR_RANGES * (self.high - self.low)
        if not self.flags_empty and (empty := np.isnan(values)).any():
            problem = f"is empty here ({empty.sum():,} row(s) in all), as it never was in training; its mean is used."
            doubts.append(table.about(position, int(empty.argmax()), problem))
        if (far := (values < self.low - margin) | (values > self.high + margin)).any():
            row = int(far.argmax())
            problem = f"has {table.cell(position, row)}, far outside what the model was fitted on"
            doubts.append(table.about(position, row, f"{problem} ({far.sum():,} such row(s)); check its unit."))
        return doubts

    def encode(self, values: np.ndarray, out: np.ndarray) -> None:
        empty = np.isnan(values)
        out[:, 0] = np.where(empty, 0, np.clip((values - self.mean) / self.scale, -MAX_DEVIATIONS, MAX_DEVIATIONS))
        out[:, 1 : 1 + len(self.levels)] = values[:, None] == self.levels
        if self.flags_empty:
            out[:, 1 + len(self.levels)] = empty


@dataclass(frozen=True)
class Date(Number):
    """Days as a Number, and the place on a circle for each of the day, week and year that the training rows cover."""

    kind: ClassVar[str] = "date"
    periods: list[float]
    order: str | None = None
    """Of day, month and year in the training table. It settles cells like 01/02/2024."""
    first_year: int | None = POSIX_FIRST_YEAR
    """The earliest that a two-digit year can mean. None if the training table spans more than a century."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for period in self.periods:
            number("Each of periods", period)
        one_of("order", self.order or DATE_ORDERS[0], DATE_ORDERS)
        whole_number("first_year", self.first_year or 1, most=9999)

    @classmethod
    def fitted_to_dates(cls, name: str, dates: Dates, rows: np.ndarray) -> "Date":
        days = Number.fitted(name, Numbers(dates.values[rows]), levels=False)
        timed = bool((dates.values[rows] % 1 > 0).any())
        periods = [period for period in (1, 7, YEAR_DAYS)[not timed :] if days.high - days.low >= 0.9 * period]
        first, last = (year_of(end(dates.values)) for end in (np.nanmin, np.nanmax))
        first_year = max((first + last) // 2 - 49, 1) if last - first < 100 else None
        return cls(**asdict(days), periods=periods, order=dates.order, first_year=first_year)

    @property
    def width(self) -> int:
        return super().width + 2 * len(self.periods)

    def parse(self, table: Table, position: int) -> np.ndarray:
        return read_dates(table, position, order=self.order, first_year=self.first_year).values

    def encode(self, values: np.ndarray, out: np.ndarray) -> None:
        super().encode(values, out)
        angles = (values[:, None] / self.periods % 1 * (2 * np.pi)).astype(np.float32)
        out[:, super().width :] = np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)]))


@dataclass(frozen=True)
class Category:
    """One-hot. An empty cell is a category too, and an unknown one gets each category's share of the training rows."""

    kind: ClassVar[str] = "category"
    name: str
    keys: list[str]
    shares: list[float]
    """One a key, and one more if rare categories were pooled. Unknown ones then join those."""
    exact_case: bool

    def __post_init__(self) -> None:
        for share in self.shares:
            number("Each of shares", share)
        if len(self.shares) - len(set(self.keys)) not in (0, 1):
            raise ValueError("a column's keys and shares do not match.")

    @classmethod
    def fitted(cls, name: str, groups: Groups, rows: np.ndarray, most: int) -> "Category":
        counts = np.bincount(groups.codes[rows])
        kept = np.sort(np.argsort(-counts, kind="stable")[: min(most, np.count_nonzero(counts))])
        totals = [*counts[kept], len(rows) - counts[kept].sum()]
        return cls(name, [groups.keys[i] for i in kept], [int(n) / len(rows) for n in totals if n], groups.exact_case)

    @property
    def width(self) -> int:
        return len(self.shares)

    @property
    def pools(self) -> bool:
        return len(self.shares) > len(self.keys)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.keys)}

    def parse(self, table: Table, position: int) -> np.ndarray:
        """Each row's place in keys, or UNKNOWN."""
        distinct, places = table.distinct(position), self._places
        found = [
            places.get(key(text, self.exact_case), places.get(EMPTY, UNKNOWN) if text.lower() in NO_VALUE else UNKNOWN)
            for text in distinct.texts.to_pylist()
        ]
        return np.array(found, np.int32)[distinct.codes]

    def doubts(self, table: Table, position: int, values: np.ndarray) -> list[str]:
        if not (unknown := values == UNKNOWN).any():
            return []
        distinct = table.distinct(position)
        examples = listed(distinct.texts.take(np.unique(distinct.codes[unknown])[:6]).to_pylist())
        problem = f"has {examples}, {'rare or ' * self.pools}not seen in training ({unknown.sum():,} row(s))"
        return [
            table.about(position, int(unknown.argmax()), f"{problem}; those predictions rest on the other columns.")
        ]

    def encode(self, values: np.ndarray, out: np.ndarray) -> None:
        out[np.arange(len(values)), values] = 1  # UNKNOWN is the last place, which is the pool's if there is one
        if not self.pools:
            out[values == UNKNOWN] = self.shares


type Column = Number | Category
_KINDS: dict[str, type[Column]] = {kind.kind: kind for kind in (Number, Date, Category)}


def to_json(column: Column) -> dict[str, Any]:
    return {"kind": column.kind} | asdict(column)


def from_json(fields: dict[str, Any]) -> Column:
    return _KINDS[fields["kind"]](**{name: value for name, value in fields.items() if name != "kind"})


def encode(columns: list[Column], parsed: list[np.ndarray], rows: np.ndarray | slice) -> np.ndarray:
    """float32 [rows, the columns' widths together]."""
    x, start = np.zeros((len(parsed[0][rows]), sum(column.width for column in columns)), np.float32), 0
    for column, values in zip(columns, parsed, strict=True):
        column.encode(values[rows], x[:, start : start + column.width])
        start += column.width
    return x

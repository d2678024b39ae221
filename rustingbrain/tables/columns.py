"""How each kind of column becomes a network's inputs. All that they learn, they learn from the training rows."""

from dataclasses import KW_ONLY, asdict, dataclass, field, replace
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
WILD_GAP, WILD_SHARE, MIN_ROWS_FOR_WILD = 5, 0.01, 20
"""A value is wild, as 999999 is among values near 50, if it is rare and so many ranges away from the others."""
EXTRAPOLATION = 0.5
"""Inputs level off this many ranges outside the training range."""
MAX_LEVELS, ROWS_A_LEVEL = 16, 10
YEAR_DAYS = 365.2425
UNKNOWN = -1


def _fences(known: np.ndarray) -> list[float]:
    """Beyond these two a value is wild. The heavier a column's tails are, the further out they lie."""
    ordered, tail = np.sort(known), max(int(WILD_SHARE * len(known)), 1)
    if len(known) < MIN_ROWS_FOR_WILD or not (core := ordered[-1 - tail] - ordered[tail]):
        return []
    fences = []
    for direction, outward in ((-1, ordered[tail::-1]), (1, ordered[-1 - tail :])):
        ranges = core + abs(outward - outward[0])
        reach = outward + direction * WILD_GAP * ranges * np.minimum(ranges / core, MAX_DEVIATIONS)
        before_gap = np.append(direction * (outward[1:] - reach[:-1]) > 0, True)
        fences.append(float(reach[before_gap.argmax()]))
    return fences


def _outside(values: np.ndarray, fences: list[float]) -> np.ndarray:
    return (values < fences[0]) | (values > fences[1]) if fences else np.zeros(len(values), bool)


def _ramps(values: np.ndarray, knots: Any) -> np.ndarray:
    return np.clip((values[:, None] - knots[:-1]) / np.diff(knots), 0, 1)


@dataclass(frozen=True)
class Number:
    """Standardised with damped tails, and as ramps between quantiles (a piecewise linear encoding).

    The ramps resolve a column that spans orders of magnitude, and let the network draw a threshold as a tree does.
    An empty or wild cell is zero in every input, and sets a flag if the training rows had such cells.
    """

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
    _: KW_ONLY
    damped: bool = False
    """Not for a target, nor in models from before there were ramps."""
    fences: list[float] = field(default_factory=list)
    knots: list[float] = field(default_factory=list)
    """Each ramp rises by 1 from one knot to the next."""
    ramp_means: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        number("scale", self.scale)
        for value in (self.mean, self.low, self.high, *self.levels, *self.fences, *self.knots, *self.ramp_means):
            number("The size of each number in a column", abs(value), zero=True)
        ordered = all((np.diff(values) > 0).all() for values in (self.fences, self.knots))
        if not ordered or len(self.fences) not in (0, 2) or len(self.knots[1:]) != len(self.ramp_means):
            raise TypeError("a column's fences or knots are out of order.")

    @classmethod
    def for_target(cls, name: str, training: Numbers) -> "Number":
        """Only standardised."""
        known = training.values[~np.isnan(training.values)]
        fences = _fences(known)
        known = known[~_outside(known, fences)]
        low, high = float(known.min()), float(known.max())
        scale = (float(known.std()) if low < high else 0) or 1.0
        return Number(name, float(known.mean()), scale, low, high, False, training.unit, [], fences=fences)

    @classmethod
    def fitted(cls, name: str, training: Numbers, n_ramps: int, levels: bool = True) -> "Number":
        plain = cls.for_target(name, training)
        known = training.values[~plain.missing(training.values)]
        different = np.unique(known)
        few = 2 < len(different) <= min(MAX_LEVELS, len(known) / ROWS_A_LEVEL)
        flagged = different.tolist() if levels and few and not (different % 1).any() else []
        knots = np.unique(np.quantile(known, np.linspace(0, 1, n_ramps + 1), method="nearest"))
        knots = knots[:0] if flagged or len(knots) < 3 else knots
        return replace(
            plain,
            flags_empty=len(known) < len(training.values),
            levels=flagged,
            damped=True,
            knots=knots.tolist(),
            ramp_means=_ramps(known, knots).mean(axis=0).tolist(),
        )

    @property
    def width(self) -> int:
        return 1 + len(self.levels) + len(self.ramp_means) + self.flags_empty

    def missing(self, values: np.ndarray) -> np.ndarray:
        """Which are empty or wild."""
        return np.isnan(values) | _outside(values, self.fences)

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
        missing, margin = self.missing(values), EXTRAPOLATION * (self.high - self.low)
        if self.damped:
            deviations = (np.clip(values, self.low - margin, self.high + margin) - self.mean) / self.scale
            out[:, 0] = 2 * np.arcsinh(deviations / 2)
        else:
            out[:, 0] = np.clip((values - self.mean) / self.scale, -MAX_DEVIATIONS, MAX_DEVIATIONS)
        start, end = 1 + len(self.levels), 1 + len(self.levels) + len(self.ramp_means)
        out[:, 1:start] = values[:, None] == self.levels
        out[:, start:end] = _ramps(values, self.knots) - self.ramp_means
        out[missing, :end] = 0
        if self.flags_empty:
            out[:, end] = missing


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
    def fitted_to_dates(cls, name: str, dates: Dates, rows: np.ndarray, n_ramps: int) -> "Date":
        days = Number.fitted(name, Numbers(dates.values[rows]), n_ramps, levels=False)
        timed = bool((dates.values[rows] % 1 > 0).any())
        periods = [period for period in (1, 7, YEAR_DAYS)[not timed :] if days.high - days.low >= 0.9 * period]
        first, last = (year_of(end(dates.values[~days.missing(dates.values)])) for end in (np.min, np.max))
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

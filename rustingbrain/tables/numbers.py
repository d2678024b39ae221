"""Numbers as people spell them: 1,234.5, 1.234,5, (12), 12-, $12, 12 kg."""

from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .table import NO_VALUE, SAMPLE_ROWS, Table, as_text, cast_all, matches, quoted

NO_NUMBER = pa.array([*NO_VALUE, "none", ".", "-", "--", "\u2013", "\u2014"])
LARGEST = 1e100
"""Squares and their sums must stay finite."""
FEW_CODES = 20
MIN_CODES, MIN_REPEATS = 3, 5
"""Fewer different codes, or fewer rows with a word, are taken for mistakes among numbers."""

_CURRENCY = r"[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY"
_PARTS = (
    rf"^(?P<open>[-+(]?) ?(?P<currency>{_CURRENCY})? ?(?P<sign>[-+]?)(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.,])?)"
    r"(?P<exponent>[eE][-+]?\d+)?(?P<close>[-)]?) ?(?P<unit>[%\p{Sc}°\pL][\pL/]{0,7}[23]?)?(?P<end>[-)]?)$"
)
_MARKS = {"point": (".", ","), "comma": (",", ".")}
"""The decimal mark, and the one between thousands."""
_DIGITS = {
    name: rf"^(\d*|[1-9]\d{{0,2}}(([{group}]\d\d)*([{group}]\d{{3}})+|([ ']\d{{3}})+))([{mark}]\d*)?$"
    for name, (mark, group) in _MARKS.items()
}
_POINT_OR_THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_CODE = r"^([\p{Lu}\d][\p{Lu}\d ./_#-]*|\pL+[-_]?\d+)$"


class Numbers(NamedTuple):
    values: np.ndarray
    """float64, with NaN for an empty cell."""
    unit: str = ""


class _Spelt:
    """Texts taken apart into sign, digits and unit."""

    def __init__(self, texts: pa.Array) -> None:
        texts = pc.utf8_normalize(texts, "NFKC")
        self.empty = is_empty(texts)
        texts = pc.replace_substring(pc.replace_substring_regex(texts, "[\u2212\u2013]", "-"), "\u2019", "'")
        found = pc.extract_regex(texts, _PARTS)
        part = {key.name: cells.fill_null("") for key, cells in zip(found.type, found.flatten(), strict=True)}
        signs = _joined(part["open"], part["sign"], part["close"], part["end"])
        self.digits, self.exponent = part["digits"], part["exponent"]
        self.units, self.negative = _joined(part["currency"], part["unit"]), matches(signs, r"-|\(")
        formed = matches(self.digits, ".") & matches(signs, r"^([-+]?|\(\))$")
        self.valid = {name: formed & matches(self.digits, pattern) for name, pattern in _DIGITS.items()}
        self.numeric = self.valid["point"] | self.valid["comma"]

    def votes(self, counts: np.ndarray) -> dict[str, int]:
        """For each decimal mark, how many cells make sense with it alone."""
        both = self.valid["point"] & self.valid["comma"]
        return {name: n for name, valid in self.valid.items() if (n := int(counts[valid & ~both].sum()))}

    def values(self, decimal: str) -> np.ndarray:
        mark, group = _MARKS[decimal]
        digits = pc.replace_substring(pc.replace_substring_regex(self.digits, f"[{group} ']", ""), mark, ".")
        sizes = pc.if_else(self.valid[decimal], _joined(digits, self.exponent), None).cast(pa.float64())
        return np.where(self.negative, -1, 1) * sizes.to_numpy(zero_copy_only=False)


def _joined(*parts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, pa.scalar("", parts[0].type))


def is_empty(texts: pa.Array) -> np.ndarray:
    return pc.is_in(pc.utf8_lower(texts), NO_NUMBER).to_numpy(zero_copy_only=False)


def are_numbers(cells: list[str]) -> np.ndarray:
    return _Spelt(pa.array(cells, pa.string())).numeric


def _plain(table: Table, position: int) -> np.ndarray | None:
    """The quick way, for a column that is stored as numbers or spelt as programs spell them."""
    column = table.column(position)
    if column.dtype.kind in "iuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    texts = as_text(column)
    if (values := cast_all(texts, pa.float64())) is None:
        return None
    pointed, decimal = texts.filter(pc.match_substring(texts, ".")), table.options.decimal
    if not len(pointed) or decimal == "point":
        return values
    doubtful = decimal or matches(pointed[:SAMPLE_ROWS], _POINT_OR_THOUSANDS).all()
    return None if doubtful and (decimal or _decimal_from_context(table, texts)) != "point" else values


def holds_numbers(table: Table, position: int) -> bool:
    """Whether half of the cells, or of the different values, are numbers. The others are then mistakes."""
    if _plain(table, position) is not None:
        return True
    texts, _, counts = table.distinct(position)
    spelt = _Spelt(texts)
    numeric, filled = spelt.numeric, ~spelt.empty
    units = pc.unique(spelt.units.filter(numeric)).to_pylist()
    if len(units) > 1 and "" not in units and filled.sum() <= FEW_CODES:  # 1st, 2nd, 3rd
        return False
    return 2 * counts[numeric].sum() >= counts[filled].sum() or 2 * numeric.sum() >= max(filled.sum(), 10)


def holds_codes(table: Table, position: int) -> bool:
    """Whether its whole numbers are labels, as are those beside PC 17599, A/5 21171 and C85, or in 0, 1, 2, 3+."""
    if _plain(table, position) is not None:
        return False
    texts, _, counts = table.distinct(position)
    spelt, whole = _Spelt(texts), matches(texts, r"^\d+$")
    words = ~spelt.numeric & ~spelt.empty
    if (whole | ~spelt.numeric).all() and len(texts) <= FEW_CODES and counts[words].max(initial=0) >= MIN_REPEATS:
        return True
    many_suffixes = len(pc.unique(spelt.units)) > MIN_CODES + 1  # 12A, 7B, 9C and 4D have no units
    codes = (words | many_suffixes) & matches(texts, _CODE) & matches(texts, r"\d.*\pL|\pL.*\d|^\d{3,}-\d+$")
    return bool(codes.sum() >= MIN_CODES and 2 * whole.sum() > spelt.numeric.sum())


def read_numbers(table: Table, position: int, otherwise: str = "") -> Numbers:
    """`otherwise` ends the advice about a cell that is no number."""
    values = _plain(table, position)
    numbers, odd = (Numbers(values), False) if values is not None else _parse(table, position, otherwise)
    if (wrong := odd | (abs(numbers.values) > LARGEST)).any():
        row = int(wrong.argmax())
        problem = f"holds numbers, but this cell is {table.cell(position, row)}. Correct or empty it{otherwise}."
        table.refuse(position, row, problem)
    return numbers


def _parse(table: Table, position: int, otherwise: str) -> tuple[Numbers, np.ndarray]:
    """Also says which rows hold something else."""
    distinct = table.distinct(position)
    spelt = _Spelt(distinct.texts)
    stored = np.full(len(distinct.texts), np.nan)
    if table.column(position).dtype == object:  # a cell that is stored as a number has no spelling
        cells = np.array([float(x) if isinstance(x, float | Decimal) else np.nan for x in table.column(position)])
        stored[distinct.codes[~np.isnan(cells)]] = cells[~np.isnan(cells)]
    typed = np.isnan(stored)
    votes = spelt.votes(distinct.counts * typed)
    decimal = table.options.decimal or max(votes, key=votes.__getitem__, default=None)
    if decimal is None and (marked := typed & spelt.numeric & matches(spelt.digits, "[.,]")).any():
        decimal, row = _decimal_from_context(table, distinct.texts), distinct.first_row(marked)
        if decimal is None:
            problem = f"has {table.cell(position, row)}, whose mark could be a decimal one or stand between thousands."
            advice = "Name the decimal mark with --decimal point or --decimal comma (decimal= in Python)."
            table.refuse(position, row, f"{problem} {advice}")
    values = np.where(typed, spelt.values(decimal or "point"), stored)

    units = spelt.units.dictionary_encode()
    unit_codes, known = units.indices.to_numpy(), ~np.isnan(values)
    usual = int(np.bincount(unit_codes, distinct.counts * known).argmax())
    if (other := known & (unit_codes != usual)).any():
        row, example = distinct.first_row(other), distinct.first_row(known & ~other)
        both = f"like {table.cell(position, example)}, but this cell is {table.cell(position, row)}"
        table.refuse(position, row, f"holds numbers {both}. Write them all in one unit{otherwise}.")
    return Numbers(values[distinct.codes], units.dictionary[usual].as_py()), (~known & ~spelt.empty)[distinct.codes]


def _decimal_marks(table: Table) -> set[str]:
    sample = table.frame.iloc[:SAMPLE_ROWS]
    columns = [as_text(column) for _, column in sample.items() if isinstance(column.dtype, pd.StringDtype)]
    if not columns:
        return set()
    spelt = _Spelt(pc.utf8_trim_whitespace(pa.concat_arrays(columns)))
    numeric = (spelt.numeric | spelt.empty).reshape(len(columns), -1).all(axis=1)
    return set(spelt.votes(numeric.repeat(len(sample))))


def decimal_mark(table: Table) -> str | None:
    """The one that its columns agree on, if any."""
    if table.decimal_marks is None:
        table.decimal_marks = _decimal_marks(table)
    return min(table.decimal_marks) if len(table.decimal_marks) == 1 else None


def _decimal_from_context(table: Table, texts: pa.Array) -> str | None:
    """For texts like 1.234: the other columns' mark, or the model's, or else the point of a comma-separated file."""
    if mark := decimal_mark(table) or table.fitted_decimal:
        return mark
    return "point" if table.separator == "," and not matches(texts, ",").any() else None


def check_unit(table: Table, position: int, found: Numbers, expected: str) -> None:
    """A unit may be left off, or a currency sign added. Percent is never implied: 12% may have become 0.12."""
    added_currency = not expected and matches(pa.array([found.unit]), f"^({_CURRENCY})$")[0]
    left_off = not found.unit and expected != "%"
    if found.unit != expected and not added_currency and not left_off and (known := ~np.isnan(found.values)).any():
        row, fitted = int(known.argmax()), f"numbers in {quoted(expected)}" if expected else "numbers without a unit"
        cell = table.cell(position, row)
        table.refuse(position, row, f"has {cell}, but the model was fitted on {fitted}. Write them as they were then.")

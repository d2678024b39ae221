"""A table's cells, its columns by name, and where each row came from."""

import difflib
import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..checks import one_of

DATE_ORDERS = ("dmy", "mdy", "ymd")
SAMPLE_ROWS = 200
NO_VALUE = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
"""What stands for an empty cell, in lower case."""


@dataclass(frozen=True)
class ReadOptions:
    sheet: str | None = None
    encoding: str = "utf-8"
    decimal: str | None = None
    date_order: str | None = None

    def __post_init__(self) -> None:
        if self.decimal is not None:
            one_of("decimal", self.decimal, ("point", "comma"))
        if self.date_order is not None:
            one_of("date_order", self.date_order, DATE_ORDERS)


class Distinct(NamedTuple):
    """A column's different texts, so that each is parsed once."""

    texts: pa.Array
    codes: np.ndarray
    """Each row's place in texts."""
    counts: np.ndarray

    def first_row(self, chosen: np.ndarray) -> int:
        return int(chosen[self.codes].argmax())


def quoted(value: object) -> str:
    """For a message: short, and on one line."""
    text = str(value)
    return json.dumps(text if len(text) <= 60 else text[:57] + "...", ensure_ascii=False)


def listed(values: Sequence[Any], most: int = 5) -> str:
    text = ", ".join(map(quoted, values[:most]))
    return f"{text}, ..." if len(values) > most else text


def name_key(name: object) -> str:
    """The same for "Body Mass" and "body_mass"."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def name_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def as_text(column: pd.Series) -> pa.Array:
    """Any column as Arrow strings, with "" for an empty cell."""
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, pd.StringDtype) or column.dtype.kind in "iuf":
        cells = pa.array(column, from_pandas=True)
    else:
        cells = pa.array(column.astype(pd.StringDtype("pyarrow")))
    cells = cells.cast(pa.large_string()).fill_null("")
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


def cast_all(texts: pa.Array, kind: pa.DataType) -> np.ndarray | None:
    """Arrow's own fast parse, with "" as missing. None unless it takes every text."""
    try:
        for some in (texts[:SAMPLE_ROWS], texts):  # a sample first, because failing is slow
            empty = pc.equal(some, "")
            values = (pc.if_else(empty, None, some) if pc.any(empty).as_py() else some).cast(kind)
    except pa.ArrowInvalid:
        return None
    return values.to_numpy(zero_copy_only=False)


@dataclass
class Table:
    frame: pd.DataFrame
    source: str
    lines: Sequence[Any] | np.ndarray
    """What the user calls each row: its line in a file, its row in a sheet, or its label in a DataFrame."""
    options: ReadOptions = field(default_factory=ReadOptions)
    separator: str | None = None
    """Of a text file."""
    notes: list[str] = field(default_factory=list)
    """What was left out while reading."""
    decimal_marks: set[str] | None = None
    """Those that its columns leave no doubt about, once somebody has looked."""
    fitted_decimal: str | None = None
    """The mark that the model was fitted with, for cells that leave it open."""

    def __post_init__(self) -> None:
        self.names = [str(name).strip() for name in self.frame.columns]
        self._distinct: dict[int, Distinct] = {}

    def __len__(self) -> int:
        return len(self.frame)

    @cached_property
    def _keys(self) -> list[str]:
        return [name_key(name) for name in self.names]

    def need_rows(self) -> None:
        if not len(self):
            raise ValueError(f"{self.source} is empty: it has no rows below its header.")

    def take(self, rows: np.ndarray | slice) -> "Table":
        return replace(self, frame=self.frame.iloc[rows], lines=pd.Index(self.lines)[rows])

    def column(self, position: int) -> pd.Series:
        return self.frame.iloc[:, position]

    def positions(self, name: object) -> list[int]:
        """Of the columns with exactly this name or, if there are none, with another spelling of it."""
        name, key = str(name).strip(), name_key(name)
        alike = [i for i, other in enumerate(self._keys) if other == key]
        return [i for i in alike if self.names[i] == name] or alike

    def find(self, name: object, purpose: str) -> int:
        found = self.positions(name)
        if len(found) > 1:
            raise ValueError(f"{self.source} has {len(found)} columns named {quoted(name)}; rename all but one.")
        if not found:
            near = difflib.get_close_matches(name_key(name), self._keys, 1)
            hint = f"Did you mean {quoted(self.names[self._keys.index(near[0])])}?" if near else ""
            hint = hint or f"Its columns are {listed(self.names, 12)}."
            raise ValueError(f"{self.source} has no column {quoted(name)}, {purpose}. {hint}")
        return found[0]

    def distinct(self, position: int) -> Distinct:
        if position not in self._distinct:
            encoded = as_text(self.column(position)).dictionary_encode()
            codes = encoded.indices.to_numpy()
            texts = pc.utf8_trim_whitespace(encoded.dictionary)
            self._distinct[position] = Distinct(texts, codes, np.bincount(codes, minlength=len(texts)))
        return self._distinct[position]

    def place(self, row: int) -> str:
        return f"{'line' if self.separator else 'row'} {self.lines[row]}"

    def cell(self, position: int, row: int) -> str:
        return quoted(self.frame.iat[row, position])

    def about(self, position: int, row: int, problem: str) -> str:
        return f"{self.source}, {self.place(row)}: column {quoted(self.names[position])} {problem}"

    def refuse(self, position: int, row: int, problem: str) -> NoReturn:
        raise ValueError(self.about(position, row, problem))

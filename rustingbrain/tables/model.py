"""A Network together with the way from a table to its inputs, and from its outputs to the user's labels and units."""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ..api.network import Network
from ..data.text import StrPath
from ..formats import network as network_format
from ..training import metrics
from . import columns, pd
from .columns import Category, Column, Number
from .numbers import is_empty, read_numbers
from .reading import open_table
from .table import ReadOptions, Table, listed, quoted
from .writing import csv_chunks

CHUNK_ROWS = 1 << 14
DIGITS = 6
"""Of a probability, and of a number relative to the target's spread: float32 holds no more."""


@dataclass(repr=False, eq=False)
class TableModel:
    """What `fit_table` returns, and `load` for its folder.

    Its methods take a DataFrame or a path, and `fit_table`'s sheet, encoding, decimal and date_order.
    """

    network: Network
    inputs: list[Column]
    target: Column
    report: dict[str, Any]
    """How the table was read, and how the model and a trivial baseline did on the held-out rows."""
    out: Path | None = None
    """Where `fit_table` saved it."""
    decimals: dict[str, str] = field(default_factory=dict)
    """The decimal mark of the training table, under its separator, or under "any" if the user named the mark."""

    def __repr__(self) -> str:
        return f"TableModel({quoted(self.target.name)} from {len(self.inputs)} columns, {self.network!r})"

    @property
    def classes(self) -> list[Any] | None:
        """The labels, in the order of the probabilities and the confusion matrix. None for regression."""
        return self.report["classes"]

    def predict(self, table: "pd.DataFrame | StrPath", **reading: Any) -> pd.DataFrame:
        """The table's rows with `prediction` and, for classes, `probability_<label>`.

        Of a text file, the columns that the model reads as numbers come back as numbers, and the others as text.
        """
        opened, positions, parsed = self._read(table, reading)
        frame = self._with_predictions(opened, parsed)
        if opened.separator:
            for column, position, values in zip(self.inputs, positions, parsed, strict=True):
                if type(column) is Number:
                    frame.isetitem(position, values)
            if not isinstance((self.classes or [0])[0], str):
                with suppress(ValueError):  # predictions do not need the target, whatever it holds
                    position = opened.find(self.target.name, "the target")
                    frame.isetitem(position, read_numbers(opened, position).values)
        return frame

    def predict_csv(self, table: "pd.DataFrame | StrPath", **reading: Any) -> Iterator[str]:
        """The same as pieces of CSV, with cells spelt as they came, and none that a spreadsheet would run."""
        opened, _, parsed = self._read(table, reading)
        return csv_chunks(self._with_predictions(opened, parsed))

    def evaluate(self, table: "pd.DataFrame | StrPath", **reading: Any) -> dict[str, Any]:
        """On the rows with a target: accuracy, precision, recall, f1 and confusion_matrix, or mae, rmse and r2."""
        parsed, actual = self._labelled(table, reading)
        return self.scores(actual, self.answers(self.outputs(parsed)))

    def arrays(self, table: "pd.DataFrame | StrPath", **reading: Any) -> tuple[np.ndarray, np.ndarray]:
        """The rows with a target, as the network's x and y."""
        parsed, actual = self._labelled(table, reading)
        rows = slice(0, len(actual))
        return columns.encode(self.inputs, parsed, rows), columns.encode([self.target], [actual], rows)

    def cells(self, table: "pd.DataFrame | StrPath") -> np.ndarray:
        """For a model of number columns: the rows with a target, with the mean in place of an empty or wild cell."""
        pairs = zip(self.inputs, self._labelled(table, {})[0], strict=True)
        return np.stack([np.where(c.missing(x), c.mean, x) for c, x in pairs if isinstance(c, Number)], axis=1)

    def encode(self, cells: np.ndarray) -> np.ndarray:
        """Rows like those of `cells`, as the network's x."""
        return columns.encode(self.inputs, list(cells.T), slice(None))

    def _labelled(self, table: Any, reading: dict[str, Any]) -> tuple[list[np.ndarray], np.ndarray]:
        opened, _, parsed = self._read(table, reading)
        position = opened.find(self.target.name, "the target")
        actual = self.target.parse(opened, position)
        if self.classes is None:
            known = ~np.isnan(actual)
        else:
            known, distinct = actual != columns.UNKNOWN, opened.distinct(position)
            if (new := ~known & ~is_empty(distinct.texts)[distinct.codes]).any():
                row = int(new.argmax())
                problem = f"has {opened.cell(position, row)}, but the model's classes are {listed(self.classes)}."
                opened.refuse(position, row, f"{problem} Correct or remove the row.")
        if not known.any():
            raise ValueError(f"{opened.source} has no row with a value for {quoted(self.target.name)}.")
        return [values[known] for values in parsed], actual[known]

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write a model folder. It replaces a model saved earlier, and anything else only if asked."""
        section = {
            "inputs": [columns.to_json(column) for column in self.inputs],
            "target": columns.to_json(self.target),
            "report": self.report,
            "decimals": self.decimals,
        }
        network_format.save(Path(path), self.network, overwrite, table=section)

    @classmethod
    def from_section(cls, network: Network, section: dict[str, Any]) -> "TableModel":
        """From what `save` put in config.json. A TypeError says that this is damaged."""
        inputs, target = list(map(columns.from_json, section["inputs"])), columns.from_json(section["target"])
        model = cls(network, inputs, target, section["report"], decimals=section.get("decimals", {}))
        classes, config = model.classes, network.config
        if isinstance(target, Category):
            labels = classes if isinstance(classes, list) else []
            if len({label for label in labels if isinstance(label, str | int | float)}) != target.width:
                raise TypeError(f"report.classes must list the target's {target.width} labels.")
        elif classes is not None:
            raise TypeError("report.classes must be null, since the target is a number.")
        widths = sum(column.width for column in inputs), len(classes) if classes else target.width
        last = "softmax" if classes else "linear"
        if widths != (config.sizes[0], config.sizes[-1]) or config.activations[-1] != last:
            raise TypeError("the table's columns do not fit the network; fit the model again.")
        if not set(model.decimals.values()) <= {"point", "comma"}:
            raise TypeError("each of decimals must be point or comma.")
        return model

    def outputs(self, parsed: list[np.ndarray]) -> np.ndarray:
        """The network's, for each input column's parsed values. Only a chunk's inputs exist at a time."""
        chunks = (slice(start, start + CHUNK_ROWS) for start in range(0, max(len(parsed[0]), 1), CHUNK_ROWS))
        with np.errstate(over="ignore", invalid="ignore"):
            outputs = np.concatenate([self.network.predict(columns.encode(self.inputs, parsed, r)) for r in chunks])
        if not np.isfinite(outputs).all():  # inputs are bounded, so the fault is not the table's
            raise ValueError("The model is damaged: it predicts NaN or infinity. Fit it again.")
        return outputs

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        """Class indices, or numbers in the target's unit."""
        if isinstance(self.target, Category):
            return outputs.argmax(axis=1)
        values = outputs[:, 0].astype(np.float64) * self.target.scale + self.target.mean
        return values.round(DIGITS - math.ceil(math.log10(self.target.scale)))

    def scores(self, actual: np.ndarray, answers: np.ndarray) -> dict[str, Any]:
        """What `evaluate` returns, for class indices or numbers."""
        if self.classes is None:
            return metrics.regression(actual, answers)
        return metrics.classification(actual, answers, len(self.classes))

    def _read(self, source: Any, reading: dict[str, Any]) -> tuple[Table, list[int], list[np.ndarray]]:
        table = open_table(source, [column.name for column in self.inputs], ReadOptions(**reading))
        table.fitted_decimal = self.decimals.get("any") or self.decimals.get(table.separator or "")
        positions = [table.find(column.name, "which the model needs") for column in self.inputs]
        for column, position in zip(self.inputs, positions, strict=True):
            if positions.count(position) > 1 and table.names[position] != column.name:
                raise ValueError(f"{table.source} has no column {quoted(column.name)}, which the model needs.")
        table.need_rows()
        parsed, doubts = [], [f"{table.source}: {note}" for note in table.notes]
        for column, position in zip(self.inputs, positions, strict=True):
            parsed.append(column.parse(table, position))
            doubts += column.doubts(table, position, parsed[-1])
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=3)
        return table, positions, parsed

    def _with_predictions(self, table: Table, parsed: list[np.ndarray]) -> pd.DataFrame:
        outputs = self.outputs(parsed)
        added = {"prediction": self.answers(outputs)}
        if self.classes is not None:
            added["prediction"] = pd.Series(self.classes).array.take(added["prediction"])
            for label, probabilities in zip(self.classes, outputs.T, strict=True):
                added[f"probability_{label}"] = probabilities.astype(np.float64).round(DIGITS)
        suffixes = (f"_{n}" if n > 1 else "" for n in count(1))
        suffix = next(suffix for suffix in suffixes if not {name + suffix for name in added} & set(table.names))
        if suffix:
            message = f"{table.source} already has columns named like the predictions, so these end in {suffix}."
            warnings.warn(message, stacklevel=3)
        new = pd.DataFrame({name + suffix: values for name, values in added.items()}, table.frame.index, copy=False)
        return pd.concat([table.frame, new], axis=1)

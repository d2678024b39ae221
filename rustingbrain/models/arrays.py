"""Checks the arrays that users give a Network, and brings them into the one shape that kernels take."""

import math
from typing import Any

import numpy as np

from ..backends.operands import DType


def finite_numbers(name: str, values: Any, dtype: DType) -> np.ndarray:
    if type(values) is not np.ndarray or values.dtype != dtype:
        try:
            if np.asarray(values).dtype.kind not in "biufO":
                raise TypeError(f"it holds {np.asarray(values).dtype}")
            with np.errstate(over="ignore"):
                values = np.asarray(values, dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be an array of numbers ({error}). For a table, use rb.fit_table.") from None
    # A sum is finite only if all its terms are. On many numbers BLAS would wake its threads, which fight with ours.
    if not math.isfinite(np.vdot(values, values) if values.size < 4096 else np.einsum("i->", values.ravel("K"))):
        for place in np.argwhere(~np.isfinite(values))[:1].tolist():
            what = "NaN" if np.isnan(values[tuple(place)]) else f"infinite, or too large for {dtype}"
            raise ValueError(f"{name}{place} is {what}; every value must be finite.")
    return values


def column_names(table: Any) -> list[str] | None:
    """Of a pandas or Polars DataFrame, or an Arrow table."""
    names = getattr(table, "column_names" if hasattr(table, "num_columns") else "columns", None)
    return None if names is None else [str(name) for name in names]


def in_fitted_order(name: str, values: Any, fitted: list[str] | None) -> Any:
    """`values` with its columns matched by name to those that the network was fitted on, if both have names."""
    if fitted is None or type(values) is np.ndarray:
        return values
    given = column_names(values)
    if given is None and name == "x" and len(fitted) > 1 and hasattr(values, "iloc"):  # one row, as a pandas Series
        given = [str(label) for label in values.index]
    if given is None or given == fitted or len(given) == len(fitted) == 1:
        return values
    places = {column: i for i, column in enumerate(given)}
    if len(places) == len(given) and sorted(given) == sorted(fitted):
        return np.asarray(values)[..., [places[column] for column in fitted]]
    if given == [str(i) for i in range(len(given))]:  # pandas numbers the columns of a plain array
        return values
    missing, unknown = [column for column in fitted if column not in places], sorted(set(given) - set(fitted))
    problem = f"lacks {missing[:5]}" if missing else f"also has {unknown[:5]}" if unknown else "repeats a name"
    raise ValueError(
        f"{name} must have the columns that the network was fitted on, but it {problem}. "
        f"To take its columns by position, pass numpy.asarray({name})."
    )


def check_inputs(x: Any, n_inputs: int, dtype: DType, least_rows: int = 1) -> np.ndarray:
    """[rows, n_inputs]. A flat array is a column if there is one input, and else a row."""
    x = finite_numbers("x", x, dtype)
    if x.ndim == 1 and (n_inputs == 1 or len(x) == n_inputs):
        x = x.reshape(-1, n_inputs)
    if x.ndim != 2 or x.shape[1] != n_inputs:
        raise ValueError(f"x has shape {x.shape}, but the network takes [rows, {n_inputs}].")
    if len(x) < least_rows:
        raise ValueError("x has no rows.")
    return np.ascontiguousarray(x)


def check_targets(y: Any, shape: tuple[int, int], indices_allowed: bool, loss: str, dtype: DType) -> np.ndarray:
    """[rows, outputs], with class indices turned into one-hot rows. [rows] and [rows, 1] mean the same."""
    y, (n_rows, n_outputs) = finite_numbers("y", y, dtype), shape
    given, y = y.shape, y[:, None] if y.ndim == 1 else y
    if y.ndim == 2 and len(y) != n_rows:
        raise ValueError(f"x has {n_rows} rows, but y has {len(y)}.")
    if y.shape == (n_rows, 1) and n_outputs > 1 and indices_allowed:
        one_hot = y == np.arange(n_outputs)
        _refuse(~one_hot.any(axis=1), y, f"class indices are whole numbers from 0 to {n_outputs - 1}")
        return one_hot.astype(dtype)
    if y.shape != shape:
        hint = " For class indices, build it with output='softmax'." if y.shape == (n_rows, 1) else ""
        raise ValueError(f"y has shape {given}, but the network gives [rows, {n_outputs}].{hint}")
    if loss != "mse":
        _refuse(((y < 0) | (y > 1)).any(axis=1), y, f"{loss} takes targets from 0 to 1")
    if loss == "cross_entropy":
        _refuse(abs(y.sum(axis=1) - 1) > 1e-3, y, "cross_entropy takes rows that sum to 1, or class indices")
        y = y / y.sum(axis=1, keepdims=True)
    return np.ascontiguousarray(y)


def _refuse(wrong: np.ndarray, y: np.ndarray, rule: str) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        raise ValueError(f"y[{row}] is {y[row].squeeze().tolist()}, but {rule}.")

"""The commands that fit a network to a table, and use it."""

import re
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import rustingbrain as rb

from .options import Backend, Json, Precision
from .output import print_json, print_text, printable

Table = Annotated[Path, Argument(help="A CSV, TSV, Parquet or xlsx file.")]
Sheet = Annotated[str | None, Option(help="Of an xlsx file. [default: the one with the columns]")]
Encoding = Annotated[str, Option(help="Of a CSV or TSV file.")]
Decimal = Annotated[str | None, Option(help="point or comma: the decimal mark, if cells like 1.234 leave it open.")]
DateOrder = Annotated[str | None, Option(help="dmy, mdy or ymd, if cells like 01/02/2024 leave it open.")]

LISTED = 6
METRICS = {"classification": ("accuracy", "precision", "recall", "f1"), "regression": ("r2", "mae", "rmse")}


def fit(
    table: Table,
    target: Annotated[str, Option(help="The column to predict.")],
    out: Annotated[Path, Option(help="The folder to save the model in.")],
    drop: Annotated[list[str] | None, Option(help="A column to leave out; may be repeated.")] = None,
    categorical: Annotated[list[str] | None, Option(help="A column to read as categories; may be repeated.")] = None,
    numeric: Annotated[list[str] | None, Option(help="A column to read as numbers; may be repeated.")] = None,
    task: Annotated[str | None, Option(help="classification or regression. [default: by the target]")] = None,
    sheet: Sheet = None,
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    date_order: DateOrder = None,
    seed: int = 0,
    test_fraction: Annotated[float, Option(help="The fraction of the rows to hold out and measure on.")] = 0.2,
    hidden: Annotated[str | None, Option(help="The hidden layers' sizes. [default: 64,64]")] = None,
    epochs: Annotated[int | None, Option(help="The most passes over the rows. [default: 500]")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Save even if --out is not empty.")] = False,
    backend: Backend = "auto",
    precision: Precision = "auto",
    as_json: Json = False,
) -> None:
    """Train a network to predict one column of a table from the others."""
    options = {name: value for name, value in locals().items() if name != "as_json" and value is not None}
    if hidden is not None:
        if not re.fullmatch(r"[0-9, ]*", hidden):
            raise ValueError(f"--hidden takes sizes such as 64,64, not {hidden!r}.")
        options["hidden"] = [int(size) for size in hidden.replace(",", " ").split()]
    model = rb.fit_table(**options)
    report = model.report
    if as_json:
        print_json({"out": str(model.out)} | report)
    else:
        _print_reading(report)
        _print_scores(report)
        print(printable(f"Saved to {model.out}."), file=sys.stderr)


def predict(
    model: Annotated[Path, Argument(help="A folder that fit saved.")],
    table: Table,
    sheet: Sheet = None,
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    date_order: DateOrder = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
) -> None:
    """Print a table as CSV, with a model's prediction beside each row."""
    loaded = rb.load(model, backend, precision)
    if not isinstance(loaded, rb.TableModel):
        raise ValueError(f"{model} holds a {type(loaded).__name__}, not a model of a table; see rustingbrain fit.")
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        chunks = loaded.predict_csv(table, sheet=sheet, encoding=encoding, decimal=decimal, date_order=date_order)
    for doubt in doubts:
        print(f"Warning: {printable(str(doubt.message))}", file=sys.stderr)
    for chunk in chunks:
        sys.stdout.buffer.write(printable(chunk).encode())  # UTF-8 in any locale, so that no cell is lost
    sys.stdout.buffer.flush()


def _line(value: object) -> str:
    return " ".join(str(value).split())


def _some(values: list[Any]) -> str:
    text = ", ".join(map(_line, values[:LISTED]))
    return f"{text}, ..." if len(values) > LISTED else text


def _described(column: dict[str, Any]) -> str:
    if column["kind"] == "category":
        parts = [f"{len(column['categories'])} categories: {_some(column['categories'])}"]
        if column["pooled"]:
            parts.append(f"{column['pooled']:,} rarer ones pooled")
        if column["merged"]:
            parts.append("read " + _some([f'"{text}" as "{label}"' for text, label in column["merged"].items()]))
    else:
        low, high = (end if isinstance(end, str) else f"{end:.10g}" for end in column["range"])
        parts = [f"{column['kind']}s from {low} to {high} {column['unit']}".rstrip()]
    if column["empty"]:
        parts.append(f"{column['empty']:,} empty")
    return "; ".join(parts)


def _print_reading(report: dict[str, Any]) -> None:
    classes, lost = report["classes"], report["dropped_rows"]
    lines = [
        (report["target"], f"target, {len(classes)} classes: {_some(classes)}" if classes else "target, a number"),
        *((name, _described(column)) for name, column in report["columns"].items()),
        *((name, f"not used: {reason}") for name, reason in report["dropped_columns"].items()),
    ]
    width = max(len(_line(name)) for name, _ in lines)
    for name, text in lines:
        print_text(f"{_line(name):{width}}  {text}")
    for note in report["notes"]:
        print_text(note)
    if lost["without_target"]:
        print_text(f"Dropped {lost['without_target']:,} row(s) without a target: {_some(lost['first'])}")


def _print_scores(report: dict[str, Any]) -> None:
    rows, sizes = report["rows"], "-".join(map(str, report["sizes"]))
    print_text(
        f"\n{report['task'].capitalize()} with a {sizes} network. Rows: {rows['train']:,} to train on, "
        f"{rows['validation']:,} to decide when to stop, {rows['test']:,} held out."
    )
    if report["metrics"] is None:
        print_text("No row was held out, so nothing was measured.")
        return
    trivial = report["baseline"]["prediction"]
    trivial = _line(trivial) if report["classes"] else f"{trivial:.6g}"
    print_text(f"{'held out':10}{'model':>12}{'baseline':>12} (always {trivial})")
    for name in METRICS[report["task"]]:
        form = ">12.5g" if name in ("mae", "rmse") else ">12.3f"
        print_text(f"{name:10}{report['metrics'][name]:{form}}{report['baseline'][name]:{form}}")

"""From a table to a saved model in one call: what `rustingbrain fit` does."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..api.network import Network
from ..backends import Backend
from ..checks import number, one_of, whole_number
from ..data.text import StrPath
from ..formats import folder
from ..models.network import is_tiny
from ..training.epoch_loop import EpochHistory
from ..training.optimizers import AdamW
from . import columns, pd
from .columns import Category, Column, Number
from .holdout import originals, split_rows
from .model import TableModel
from .numbers import Numbers, decimal_mark
from .reading import open_table
from .roles import TASKS, Target, fit_inputs, read_inputs, read_target, wild_note
from .table import ReadOptions, quoted

WIDTHS = (64, 48, 32)
DROPOUT = 0.1
OPTIMIZER = AdamW(lr=3e-3, betas=(0.9, 0.999), weight_decay=0.1)
MAX_EPOCHS, PATIENCE_STEPS, MIN_PATIENCE = 500, 400, 8
COOLDOWN_FRACTION, COOLDOWN_LR_FACTOR = 0.5, 1 / 12
"""The final epochs at a low learning rate, relative to the epochs that were kept and to the learning rate."""
LISTED_ROWS = 20


def fit_table(
    table: "pd.DataFrame | StrPath",
    target: str,
    out: StrPath | None = None,
    *,
    drop: Sequence[str] = (),
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    task: str | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    date_order: str | None = None,
    seed: int = 0,
    test_fraction: float = 0.2,
    hidden: Sequence[int] | None = None,
    epochs: int | None = None,
    backend: str | Backend = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> TableModel:
    """Learn to predict the column `target` from the others, measure that on held-out rows, and save it to `out`.

    The table is a DataFrame or the path of a CSV, TSV, Parquet or xlsx file. `drop`, `categorical` and `numeric` name
    columns whose kind is not to be inferred, and `task` is classification or regression. `decimal` (point or comma)
    and `date_order` (dmy, mdy or ymd) settle cells like 1.234 and 01/02/2024 where the table does not. `hidden` lists
    the hidden layers' sizes. Training stops once the validation loss stops falling, and after `epochs` at the latest.
    """
    # Whatever can be refused is refused before the table is read.
    test_fraction, seed = number("test_fraction", test_fraction, zero=True, below=1), whole_number("seed", seed, 0)
    epochs = MAX_EPOCHS if epochs is None else whole_number("epochs", epochs)
    if task is not None:
        one_of("task", task, TASKS)
    if hidden is not None:
        hidden = [whole_number("Each of hidden", size) for size in np.atleast_1d(np.array(hidden, object))]
    if out is not None:
        folder.check_destination(Path(out), overwrite, replace_model=False)

    data = open_table(table, [target], ReadOptions(sheet, encoding, decimal, date_order))
    data.need_rows()
    position = data.find(target, "the target")
    read = read_target(data, position, task)
    unlabelled = np.isnan(read.values)
    dropped_rows = {
        "without_target": int(unlabelled.sum()),
        "first": [data.place(row) for row in np.flatnonzero(unlabelled)[:LISTED_ROWS]],
    }
    if unlabelled.any():
        data, read = data.take(~unlabelled), replace(read, values=read.values[~unlabelled])
    readings = read_inputs(data, position, drop, categorical, numeric)
    original = originals([reading for reading in readings.values() if not isinstance(reading, str)], len(data))
    if n_copies := np.count_nonzero(original != np.arange(len(data))):
        data.notes.append(f"{n_copies:,} row(s) repeat another row's inputs, and stay on its side of the split.")
    rows = split_rows(read, original, test_fraction, seed)
    inputs = fit_inputs(data, readings, rows.train)
    output, classes, y = _fit_target(data.names[position], read, rows.train)
    if isinstance(output, Number) and (wild := output.missing(y)).any():
        data.notes.append(wild_note(data, position, wild, "not trained on, but scored if held out"))
        rows = rows._replace(train=rows.train[~wild[rows.train]], validation=rows.validation[~wild[rows.validation]])

    n_inputs = sum(column.width for column in inputs.columns)
    sizes = [n_inputs, *(_default_hidden(n_inputs, output.width) if hidden is None else hidden), output.width]
    last = "linear" if classes is None else "softmax"
    network = Network(sizes, "swish", last, dropout=DROPOUT, backend=backend, precision=precision, seed=seed)

    def arrays(some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return columns.encode(inputs.columns, inputs.parsed, some), columns.encode([output], [y], some)

    validation = arrays(rows.validation) if len(rows.validation) else None
    history = _train(network, arrays(rows.train), validation, epochs, progress)

    merged = read.groups.merged[:LISTED_ROWS] if read.groups else []
    report: dict[str, Any] = {
        "task": "regression" if classes is None else "classification",
        "target": output.name,
        "classes": classes,
        "columns": inputs.read,
        "dropped_columns": inputs.dropped,
        "dropped_rows": dropped_rows,
        "notes": data.notes + [f"Read the class {quoted(text)} as {quoted(label)}." for text, label in merged],
        "rows": {name: len(some) for name, some in rows._asdict().items()},
        "sizes": sizes,
        "epochs": history.epochs,
        "best_epoch": history.best_epoch,
        "metrics": None,
        "baseline": None,
    }
    model = TableModel(network, inputs.columns, output, report)
    if decimal:
        model.decimals["any"] = decimal
    elif mark := decimal_mark(data):  # a file with another separator may come from another country
        model.decimals[data.separator or ""] = mark
    if len(rows.test):
        outputs = model.outputs([values[rows.test] for values in inputs.parsed])
        trivial = y[rows.train].mean() if classes is None else np.bincount(y[rows.train]).argmax()
        report["metrics"] = model.scores(y[rows.test], model.answers(outputs))
        report["baseline"] = model.scores(y[rows.test], np.full(len(rows.test), trivial))
        report["baseline"]["prediction"] = float(trivial) if classes is None else classes[trivial]
    if out is not None:
        model.out = folder.still_free(Path(out), overwrite)
        model.save(model.out, overwrite=overwrite)
    return model


def _fit_target(name: str, target: Target, training: np.ndarray) -> tuple[Column, list[Any] | None, np.ndarray]:
    """The target as a column, its class labels, and each row's number or class."""
    if target.groups is None:
        return Number.for_target(name, Numbers(target.values[training], target.unit)), None, target.values
    used, y = np.unique(target.values.astype(int), return_inverse=True)
    keys, labels = ([names[i] for i in used] for names in (target.groups.keys, target.groups.labels))
    return Category.fitted(name, replace(target.groups, keys=keys, codes=y), training, len(keys)), labels, y


def _default_hidden(n_inputs: int, n_outputs: int) -> list[int]:
    """Two layers, narrowed if that spares the wait for kernels to compile."""
    for width in WIDTHS:
        if is_tiny([n_inputs, width, width, n_outputs]):
            return [width, width]
    return [WIDTHS[0], WIDTHS[0]]


def _train(
    network: Network,
    training: tuple[np.ndarray, np.ndarray],
    validation: tuple[np.ndarray, np.ndarray] | None,
    epochs: int,
    progress: bool,
) -> EpochHistory:
    """Stop early, then finish with small steps that also take in the validation rows."""
    n_rows = len(training[0])
    batch_size = min(max(n_rows // 100, 32), 512)
    steps_per_epoch = math.ceil(n_rows / batch_size)
    patience = max(MIN_PATIENCE, PATIENCE_STEPS // steps_per_epoch) if validation else None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Diverged", RuntimeWarning)  # an error here
        history = network.fit(
            *training, epochs, batch_size, OPTIMIZER, validation=validation, patience=patience, progress=progress
        )
        last = history
        cooldown_epochs = int(COOLDOWN_FRACTION * (history.best_epoch or 0))
        if validation and cooldown_epochs and not history.diverged:
            x, y = map(np.concatenate, zip(training, validation, strict=True))
            gentle = replace(OPTIMIZER, lr=OPTIMIZER.lr * COOLDOWN_LR_FACTOR, weight_decay=0)
            last = network.fit(x, y, cooldown_epochs, batch_size, gentle, progress=False)
            network.history = history  # the loss curves end before the cooldown
    if last.diverged:
        raise ValueError(
            "Training diverged, and nothing was saved. Look for extreme values in the "
            "table, or try fewer --hidden layers, --precision float32 or another --seed."
        )
    return history

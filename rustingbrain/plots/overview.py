"""Every picture that suits a model, in one figure: what `rustingbrain plot` draws."""

import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..api.network import Network
from ..checks import one_of
from ..data.text import StrPath
from .canvas import panels
from .network import decision_boundary, fitted_curve, hidden_view
from .training import confusion_matrix, loss_surface, losses

NEEDS = {
    "losses": "a model that has been fitted",
    "confusion": "a classifier and --data",
    "curve": "--data, and a network with one input and one output",
    "boundary": "--data, and a classifier with two inputs",
    "hidden": "--data and a hidden layer",
    "surface": "--data",
}


def overview(model: Any, data: StrPath | tuple[Any, Any] | None = None, kinds: Sequence[str] = ()) -> Any:
    """For a Network, data is (x, y) or an .npz file with those two arrays. For a TableModel it is a table.

    `kinds` picks from losses, confusion, curve, boundary, hidden and surface; by default all that suit are drawn.
    """
    net = getattr(model, "network", model)
    if not isinstance(net, Network):
        raise ValueError(f"There are pictures of a Network or a TableModel, not of a {type(model).__name__}.")
    pictures: dict[str, Callable[..., Any]] = {}
    is_table = net is not model
    labels = model.classes if is_table else None
    held_out = (model.report["metrics"] or {}) if is_table else {}
    if net.history:
        pictures["losses"] = partial(losses, net.history)
    if data is not None:
        x, y = net.check_batch(*(model.arrays(data) if is_table else _arrays(data)))
        held_out = net.evaluate(x, y)
        points, encode = x, None
        if is_table and all(column.kind == "number" for column in model.inputs):  # each is several inputs
            points, encode = model.cells(data), model.encode
        *hidden, n_outputs = net.config.sizes[1:]
        if points.shape[1] == n_outputs == 1:
            pictures["curve"] = partial(fitted_curve, net, points, y, encode=encode)
        if points.shape[1] == 2 and net.config.gives_classes:
            pictures["boundary"] = partial(decision_boundary, net, points, y, labels, encode=encode)
        if hidden:
            pictures["hidden"] = partial(hidden_view, net, x, y, labels=labels)
        if net.n_parameters == 2 or "surface" in kinds:  # of a larger network it is only a slice
            pictures["surface"] = partial(loss_surface, net, x, y)
    if "confusion_matrix" in held_out:
        pictures["confusion"] = partial(confusion_matrix, held_out["confusion_matrix"], labels)

    kinds = kinds or list(pictures) or ["losses"]
    for kind in kinds:
        if one_of("kind", kind, NEEDS) not in pictures:
            raise ValueError(f"The picture {kind!r} needs {NEEDS[kind]}.")
    axes = panels(len(kinds))
    for kind, ax in zip(kinds, axes, strict=True):
        pictures[kind](ax=ax)
    return axes[0].figure


def _arrays(data: StrPath | tuple[Any, Any]) -> tuple[Any, Any]:
    if isinstance(data, tuple):
        return data
    try:
        with np.load(data) as file:
            return file["x"], file["y"]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise ValueError(f"{data} is not what numpy.savez(path, x=x, y=y) writes.") from None

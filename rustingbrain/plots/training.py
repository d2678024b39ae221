"""Pictures of how training went. Each function returns the figure, and draws on `ax` if given one."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..api.network import Network
from ..training.evaluation import total_loss
from .canvas import axes_for

GRID = 41
MAX_NUMBERED = 15
"""Classes up to which a confusion matrix shows its counts."""

Coordinate = tuple[str, int]
"""A parameter's name and a place in it, counted flat."""


def losses(history: Any, ax: Any = None) -> Any:
    """Training and validation loss, from what a Network's or a language model's `fit` returned."""
    by_step = isinstance(history.val_losses, Mapping)
    validation = dict(history.val_losses if by_step else enumerate(history.val_losses, 1))
    ax = axes_for(ax, "Loss", xlabel="step" if by_step else "epoch")
    ax.plot(
        range(1, len(history.losses) + 1),
        history.losses,
        marker="." if len(history.losses) < 30 else "",
        label="training",
    )
    if validation:
        ax.plot(list(validation), list(validation.values()), label="validation")
        best = min(validation, key=lambda when: (np.isnan(validation[when]), validation[when]))
        ax.plot(best, validation[best], "o", color="C1", label=f"best, at {best}")
        ax.legend(frameon=False)
    finite = [loss for loss in history.losses if 0 < loss < np.inf]
    if finite and max(finite) > 30 * min(finite):
        ax.set_yscale("log")
    ax.xaxis.get_major_locator().set_params(integer=True)
    return ax.figure


def loss_surface(
    net: Network,
    x: Any,
    y: Any,
    path: Sequence[Mapping[str, np.ndarray]] = (),
    parameters: tuple[Coordinate, Coordinate] = (("layers.0.weight", 0), ("layers.0.bias", 0)),
    ax: Any = None,
) -> Any:
    """The loss over two parameters, with the others as they are now. `path` is state dicts from the descent."""
    weights, probe = net.state_dict(), copy.copy(net)
    for name, place in parameters:
        if name not in weights or not 0 <= place < weights[name].size:
            raise ValueError(f"The network has no parameter {name}[{place}]; it has {', '.join(weights)}.")
    points = np.array([[state[name].flat[place] for name, place in parameters] for state in path or [weights]])
    points = points[np.isfinite(points).all(axis=1)]
    margin = 0.5 * np.ptp(points, axis=0).max() or 1.0
    first, second = np.linspace(points.min(axis=0) - margin, points.max(axis=0) + margin, GRID).T
    x, y = net.check_batch(x, y)

    def loss_at(*values: float) -> float:
        for (name, place), value in zip(parameters, values, strict=True):
            weights[name].flat[place] = value
        probe.load_state_dict(weights)
        return total_loss(probe, x, y)[0] / len(x)

    heights = np.array([[loss_at(a, b) for a in first] for b in second])
    labels = [f"{name}[{place}]" for name, place in parameters]
    ax = axes_for(ax, "Loss surface", xlabel=labels[0], ylabel=labels[1])
    levels = np.unique(np.quantile(heights, np.linspace(0, 1, 15) ** 2))
    if len(levels) > 1:
        bands = ax.contourf(first, second, heights, levels, colors=_blues(len(levels) - 1))
        ax.figure.colorbar(bands, ax=ax, label="loss", format="%.3g")
    ax.plot(*points.T, ".-", color="C3", linewidth=1, markersize=4)
    if len(points) > 1:
        ax.annotate("start", points[0], (4, 4), textcoords="offset points")
    return ax.figure


def _blues(count: int) -> list[tuple[float, ...]]:
    return [tuple(colour) for colour in np.linspace([1, 1, 1], [0.3, 0.5, 0.75], count)]


def confusion_matrix(counts: Any, labels: Sequence[object] | None = None, ax: Any = None) -> Any:
    """From `evaluate(x, y)["confusion_matrix"]`."""
    counts = np.asarray(counts)
    names = [str(label)[:24] for label in (range(len(counts)) if labels is None else labels)]
    if counts.shape != (len(names), len(names)):
        raise ValueError(f"The counts have shape {counts.shape}, but there are {len(names)} labels.")
    ax = axes_for(ax, "Confusion matrix", xlabel="predicted", ylabel="actual")
    image = ax.imshow(counts, cmap="Blues", vmin=0)
    if len(names) > MAX_NUMBERED:
        ax.figure.colorbar(image, ax=ax, label="rows")
        return ax.figure
    slant = dict(rotation=40, ha="right", rotation_mode="anchor") if len("".join(names)) > 30 else {}
    ax.set_xticks(range(len(names)), names, parse_math=False, **slant)
    ax.set_yticks(range(len(names)), names, parse_math=False)
    for (row, column), count in np.ndenumerate(counts):
        ink = "white" if count > counts.max() / 2 else "black"
        ax.text(column, row, count, color=ink, ha="center", va="center", fontsize=10 if len(names) < 7 else 7)
    return ax.figure

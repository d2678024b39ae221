"""Pictures of what a Network computes. Each function returns the figure, and draws on `ax` if given one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..api.network import Network
from .canvas import axes_for

GRID = 300
MAX_POINTS = 3000
MAX_IN_LEGEND = 10

Encode = Callable[[np.ndarray], np.ndarray] | None
"""From checked points, such as a table's cells, to the network's inputs."""


def _sample(net: Network, x: Any, y: Any, encode: Encode = None) -> tuple[np.ndarray, np.ndarray]:
    x, y = (x, y) if encode else net.check_batch(x, y)
    rows = np.random.default_rng(0).permutation(len(x))[:MAX_POINTS]
    return x[rows], y[rows]


def _around(values: np.ndarray, margin: float) -> np.ndarray:
    room = margin * (np.ptp(values) or 1)
    return np.linspace(values.min() - room, values.max() + room, GRID)


def _legend(ax: Any, **options: Any) -> None:
    """Beside the axes, where it hides nothing."""
    legend = ax.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), **options)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _scatter(ax: Any, net: Network, points: np.ndarray, y: np.ndarray, labels: Sequence[object] | None) -> None:
    style = dict(s=np.clip(4000 / len(y), 6, 90), edgecolors="white", linewidths=0.4)
    classes = net.classes_of(y)
    if classes is None:
        ax.figure.colorbar(ax.scatter(*points.T, c=y[:, 0], **style), ax=ax, label="target")
        return
    present = np.unique(classes)
    marks = [ax.scatter(*points[classes == index].T, color=f"C{index}", **style) for index in present]
    if len(present) <= MAX_IN_LEGEND:
        _legend(ax, handles=marks, labels=[str(index if labels is None else labels[index])[:24] for index in present])


def fitted_curve(net: Network, x: Any, y: Any, ax: Any = None, encode: Encode = None) -> Any:
    """A network of one input and one output over its data, with what each last hidden neuron adds to the output's z."""
    if not encode and (net.config.sizes[0], net.config.sizes[-1]) != (1, 1):
        raise ValueError(f"A curve needs one input and one output, but the network is {list(net.config.sizes)}.")
    x, y = _sample(net, x, y, encode)
    grid = _around(x, 0.02)
    ax = axes_for(ax, "Fitted curve", xlabel="x", ylabel="y")
    layers = net.trace(encode(grid[:, None]) if encode else grid, np.zeros(GRID)).layers
    ax.scatter(x, y, s=14, color="0.6", label="data")
    ax.plot(grid, layers[-1].activation, color="black", label="network")
    if len(layers) > 1:
        parts = layers[-2].activation * net.state_dict()[f"layers.{len(layers) - 1}.weight"]
        for i, part in enumerate(parts.T):
            if parts.shape[1] <= MAX_IN_LEGEND:
                ax.plot(grid, part, "--", linewidth=1, label=f"neuron {i + 1}")
            else:
                ax.plot(grid, part, "--", linewidth=1, color="C0", alpha=0.3, label="neurons" if i == 0 else "")
    _legend(ax)
    return ax.figure


def decision_boundary(
    net: Network, x: Any, y: Any, labels: Sequence[object] | None = None, ax: Any = None, encode: Encode = None
) -> Any:
    """The class that a network of two inputs gives each point of the plane, under its data."""
    if not encode and (net.config.sizes[0] != 2 or not net.config.gives_classes):
        raise ValueError(
            "A decision boundary needs a classifier with two inputs; for more, see the hidden layer's view."
        )
    x, y = _sample(net, x, y, encode)
    first, second = np.meshgrid(_around(x[:, 0], 0.15), _around(x[:, 1], 0.15))
    plane = np.stack([first.ravel(), second.ravel()], axis=1)
    chosen = net.predict_classes(encode(plane) if encode else plane).reshape(first.shape)
    ax = axes_for(ax, "Decision boundary", xlabel="input 1", ylabel="input 2")
    for index in np.unique(chosen):
        ax.contourf(first, second, chosen == index, [0.5, 1.5], colors=f"C{index}", alpha=0.2)
    _scatter(ax, net, x, y, labels)
    return ax.figure


def hidden_view(
    net: Network, x: Any, y: Any, layer: int = -1, labels: Sequence[object] | None = None, ax: Any = None
) -> Any:
    """The data as a hidden layer sees it, the last by default. Over two units, by principal components."""
    n_hidden = len(net.layers) - 1
    if not -n_hidden <= layer < n_hidden:
        raise ValueError(f"There is no hidden layer {layer}: the network has {n_hidden}, counted from 0.")
    x, y = _sample(net, x, y)
    points = net.trace(x, y).layers[layer % n_hidden].activation
    names = ("unit 1", "unit 2")
    if points.shape[1] > 2:
        points = points - points.mean(axis=0)
        components = np.linalg.svd(points, full_matrices=False)[2][:2]
        points = points @ components.T
        names = ("component 1", "component 2")
    ax = axes_for(ax, f"As hidden layer {layer % n_hidden + 1} sees the data", xlabel=names[0], ylabel=names[1])
    _scatter(ax, net, np.pad(points, ((0, 0), (0, 2 - points.shape[1]))), y, labels)
    return ax.figure

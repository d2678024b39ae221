"""Says what went wrong in a Network's training, from its losses and from a trace of the trained net."""

import numpy as np

from ..models.network import DenseStack, Trace
from .epoch_loop import EpochHistory, Rows

SAMPLE_ROWS = 512
BLOWN_UP = 4
"""A last loss this many times the first is divergence."""
DEAD_SHARE = 0.5
VANISHED = 1e-3
OVERFIT = 1.15
UNDERFIT = 0.8


def advise(model: DenseStack, history: EpochHistory, training: Rows, lr: float) -> list[str]:
    """Also marks the history as diverged if its loss has blown up while staying finite."""
    (x, y, weights), rng = training, np.random.default_rng(0)
    if weights is None:
        rows = rng.choice(len(x), min(len(x), SAMPLE_ROWS), replace=False)
    else:
        rows = rng.choice(len(x), SAMPLE_ROWS, p=weights.astype(np.float64) / weights.sum(dtype=np.float64))
    with np.errstate(all="ignore"):
        trace, constant = model.trace(x[rows], y[rows]), _constant_loss(model.config.loss, y[rows])
    history.diverged |= not trace.loss <= BLOWN_UP * max(history.first_loss, constant)
    if history.diverged:
        return [
            f"Diverged: the loss went from {history.first_loss:.3g} to {trace.loss:.3g}. The learning rate {lr:g} is "
            f"too high for this data: try {lr / 10:g}, and scale inputs and targets to about 1."
        ]
    return [
        *_dead_units(model, trace),
        *_vanishing(model, trace),
        *_overfitting(history),
        *_underfitting(model, trace, constant),
    ]


def _constant_loss(loss: str, y: np.ndarray) -> float:
    """Of the best answer that ignores the inputs."""
    if loss == "mse":
        return float(y.var(axis=0).mean())
    shares = y.mean(axis=0)
    shares = shares if loss == "cross_entropy" else np.stack([shares, 1 - shares])
    return float(-(shares * np.log(np.maximum(shares, 1e-12))).sum(axis=0).mean())


def _dead_units(model: DenseStack, trace: Trace) -> list[str]:
    advice = []
    for number, (name, layer) in enumerate(zip(model.config.activations, trace.layers, strict=True), 1):
        dead = (layer.z <= 0).all(axis=0)
        if name == "relu" and len(layer.z) > 1 and dead.mean() > DEAD_SHARE:
            advice.append(
                f"Dead ReLUs: {dead.sum()} of the {dead.size} units in layer {number} are zero on every row tried, and "
                "so get no gradient. Lower the learning rate, centre the inputs, or use swish."
            )
    return advice


def _vanishing(model: DenseStack, trace: Trace) -> list[str]:
    sizes = [float(np.sqrt(np.square(layer.delta).sum())) for layer in trace.layers]
    if len(sizes) < 3 or not 0 < sizes[0] < VANISHED * sizes[-1]:
        return []
    cure = "relu or swish" if {"sigmoid", "tanh"} & set(model.config.activations[:-1]) else "inputs scaled to about 1"
    listed = ", ".join(f"{size:.1e}" for size in sizes)
    return [
        f"Vanishing gradients: from the first layer to the last their sizes are {listed}. Use {cure}, or fewer layers."
    ]


def _overfitting(history: EpochHistory) -> list[str]:
    if not history.best_epoch or history.restored:
        return []
    best, last = history.val_losses[history.best_epoch - 1], history.val_losses[-1]
    if last < OVERFIT * best or history.losses[-1] >= min(history.losses[history.best_epoch - 1], best):
        return []
    return [
        f"Overfitting: validation loss rose from {best:.3g} at epoch {history.best_epoch} to {last:.3g} while training "
        "loss fell. Stop early with patience=, or use dropout, a smaller network or more rows."
    ]


def _underfitting(model: DenseStack, trace: Trace, constant: float) -> list[str]:
    if not trace.loss > UNDERFIT * constant > 0:
        return []
    cure = "Train longer, scale the inputs, or use more units."
    if set(model.config.activations[:-1]) <= {"linear"}:
        cure = "Without a non-linear hidden layer, the network can only draw a straight line."
    return [
        f"Underfitting: the training loss is {trace.loss:.3g}, and ignoring the inputs gives {constant:.3g}. {cure}"
    ]

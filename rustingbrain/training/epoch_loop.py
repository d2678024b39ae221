"""Runs a Trainer over rows that stay on the device, epoch after epoch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..backends.operands import Array, Weight
from ..models.network import DenseStack
from ..nn import Pass
from .evaluation import total_loss
from .trainer import Trainer

Rows = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""Checked inputs and targets, and weights whose mean is 1."""


@dataclass
class EpochHistory:
    """How a Network's `fit` went, or is going."""

    losses: list[float] = field(default_factory=list)
    """Each epoch's mean training loss, taken while the weights moved."""
    val_losses: list[float] = field(default_factory=list)
    first_loss: float = math.nan
    """Of the first batch, before any update."""
    best_epoch: int | None = None
    """Counted from 1: the one with the lowest validation loss."""
    restored: bool = False
    """Whether the weights are those of best_epoch."""
    diverged: bool = False
    advice: list[str] = field(default_factory=list)

    @property
    def epochs(self) -> int:
        return len(self.losses)


Callback = Callable[[EpochHistory], object]


class Resident:
    """Rows on the device. A step is sent only row numbers, and weights where they are not all 1."""

    def __init__(self, model: DenseStack, rows: Rows) -> None:
        self.model, self.weights = model, rows[2]
        self.inputs, self.targets = map(model.backend.borrow, rows[:2])
        self._table = Weight(self.inputs)  # gathering rows is what an embedding does

    def loss(self, run: Pass, rows: Array, *weights_and_losses: Array) -> None:
        *weights, losses = weights_and_losses
        inputs = run.backend.embedding(rows, self._table, run.dtype)
        self.model.loss(run, inputs, run.backend.take_rows(self.targets, rows), losses, *weights)

    def batches(self, order: np.ndarray, size: int) -> list[np.ndarray]:
        """Row numbers [batches, size] and perhaps weights. The last batch is filled up with rows of weight 0."""
        rows = np.resize(order, (-(-len(order) // size), size)).astype(np.int32)
        if self.weights is None and rows.size == len(order):
            return [rows]
        weights = np.ones(rows.shape, self.targets.dtype) if self.weights is None else self.weights[rows]
        weights.ravel()[len(order) :] = 0
        return [rows, weights]


def run(
    model: DenseStack,
    trainer: Trainer,
    training: Rows,
    validation: Rows | None,
    epochs: int,
    batch_size: int,
    rng: np.random.Generator | None,
    patience: int | None,
    callbacks: Sequence[Callback],
) -> EpochHistory:
    """With `patience`, stop after so many epochs without a better validation loss, and restore the best weights."""
    backend = model.backend
    history = EpochHistory()
    best_loss, best_weights = math.inf, None
    n = len(training[0])
    size = min(batch_size, n)
    with backend.active(), np.errstate(over="ignore", invalid="ignore"):  # divergence is reported below
        data = Resident(model, training)
        loss = data.loss
        for epoch in range(1, epochs + 1):
            total, left = backend.zeros((size,), data.targets.dtype), n
            for batch in zip(*data.batches(rng.permutation(n) if rng else np.arange(n), size), strict=True):
                backend.add_to(total, trainer.advance(loss, batch, size, min(size, left)))
                if left == n and epoch == 1:
                    history.first_loss = float(backend.to_numpy(total).mean())
                left -= size
            history.losses.append(float(backend.to_numpy(total).sum(dtype=np.float64)) / n)
            history.diverged = trainer.skipped_in_a_row > 0 or not math.isfinite(history.losses[-1])
            if validation:
                inputs, targets, weights = validation
                val_loss = total_loss(model, inputs, targets, weights=weights)[0] / len(inputs)
                history.val_losses.append(val_loss)
                if val_loss < best_loss:
                    best_loss = val_loss
                    history.best_epoch = epoch
                    best_weights = model.state_dict() if patience else None
            stops = [callback(history) for callback in callbacks]
            stalled = patience and epoch - (history.best_epoch or 0) >= patience
            if stalled or history.diverged or any(stop is True or stop is np.True_ for stop in stops):
                break
    if best_weights is not None:
        model.load_state_dict(best_weights)
        history.restored = True
    return history

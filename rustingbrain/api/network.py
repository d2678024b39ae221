"""The public dense network."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..checks import whole_number
from ..data.split import split
from ..data.text import StrPath
from ..formats import network as network_format
from ..models.arrays import column_names, finite_numbers
from ..models.network import DenseStack
from ..progress import progress_bar, say
from ..training import epoch_loop, metrics
from ..training.advice import advise
from ..training.epoch_loop import Callback, EpochHistory, Rows
from ..training.optimizers import Adam, Optimizer
from ..training.trainer import Trainer

ClassWeight = Literal["balanced"] | Mapping[int, float] | None


class Network(DenseStack):
    """Dense layers of the given `sizes`, from the inputs to the outputs.

    `activation` is for the hidden layers, one name or one each: relu, sigmoid, tanh, swish, softmax or linear.
    `output` is the last layer's. The `loss` follows from it unless named: binary_cross_entropy for sigmoid,
    cross_entropy for softmax, and else mse. `dropout` follows each hidden layer.
    """

    history: EpochHistory | None = None
    """Of the last `fit`. A loaded network has its losses."""
    _steps_fitted = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles hold weights and settings, and open the backend anew."""
        options = dict(self.asked, precision=self.precision, seed=self.seed)
        state = {name: getattr(self, name) for name in ("history", "_steps_fitted", "input_names", "target_names")}
        return _rebuilt, (type(self), self.config.arguments() | options, self.state_dict()), state

    def __repr__(self) -> str:
        return f"Network({list(self.config.sizes)}, {self.backend.name}, {self.precision})"

    def summary(self) -> str:
        """A table of the layers."""
        config = self.config
        lines = [f"{'layer':<6}{'inputs':>8}{'outputs':>9}  {'activation':<11}{'parameters':>11}"]
        for i, (layer, name) in enumerate(zip(self.layers, config.activations, strict=True)):
            lines.append(f"{i + 1:<6}{config.sizes[i]:>8}{config.sizes[i + 1]:>9}  {name:<11}{layer.n_parameters:>11,}")
        dropout = f", dropout {config.dropout:g}" if config.dropout else ""
        totals = (
            f"{self.n_parameters:,} parameters, loss {config.loss}{dropout}, {self.backend.name} in {self.precision}"
        )
        return "\n".join([*lines, totals])

    def fit(
        self,
        x: Any,
        y: Any,
        epochs: int = 100,
        batch_size: int = 32,
        optimizer: Optimizer | None = None,
        *,
        validation: float | tuple[Any, Any] | None = None,
        patience: int | None = None,
        class_weight: ClassWeight = None,
        sample_weight: Any = None,
        clip_norm: float | None = None,
        shuffle: bool = True,
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
    ) -> EpochHistory:
        """Train on x [rows, inputs] and y: numbers, class indices or one-hot rows. The optimiser is Adam by default.

        `validation` is a share of the rows to hold out, or (x, y). With `patience`, training stops after so many epochs
        without a lower validation loss, and the best weights return. A callback gets the history after each epoch, and
        stops training by returning True. Nothing is scaled, clipped or held out unless asked.
        """
        epochs, batch_size = whole_number("epochs", epochs), whole_number("batch_size", batch_size)
        if patience is not None and whole_number("patience", patience) and not validation:
            raise ValueError("patience needs validation: a share of the rows such as 0.15, or (x, y).")
        training, held_out = self._rows(x, y, validation, class_weight, sample_weight)
        trainer = Trainer(self, optimizer or Adam(), clip_norm)
        trainer.steps = self._steps_fitted  # so that a second fit draws new dropout masks, and a new order
        rng = np.random.default_rng([self.seed, self._steps_fitted]) if shuffle else None
        if progress:
            say(self.where)
        with progress_bar(progress) as show:

            def report(history: EpochHistory) -> None:
                validated = f"  val {history.val_losses[-1]:.4g}" if history.val_losses else ""
                show(history.epochs / epochs, f"epoch {history.epochs}  loss {history.losses[-1]:.4g}{validated}")

            watchers = [report, *callbacks] if progress else callbacks
            history = epoch_loop.run(self, trainer, training, held_out, epochs, batch_size, rng, patience, watchers)
        self._steps_fitted, self.history = trainer.steps, history
        history.advice = advise(self, history, training, trainer.optimizer.lr)
        if history.diverged:
            warnings.warn(history.advice[0], RuntimeWarning, stacklevel=2)
        elif progress:
            for line in [f"Kept the weights of epoch {history.best_epoch}."] * history.restored + history.advice:
                say(line)
        return history

    def classes_of(self, y: np.ndarray) -> np.ndarray | None:
        """Each row's class, if these checked targets name one each."""
        if not self.config.gives_classes:
            return None
        if self.config.loss == "cross_entropy":
            return y.argmax(axis=1)
        if ((y != 0) & (y != 1)).any():
            return None
        return y[:, 0].astype(int) if y.shape[1] == 1 else y.argmax(axis=1) if (y.sum(axis=1) == 1).all() else None

    def _rows(
        self, x: Any, y: Any, validation: Any, class_weight: ClassWeight, sample_weight: Any
    ) -> tuple[Rows, Rows | None]:
        input_names, target_names = self.input_names or column_names(x), self.target_names or column_names(y)
        x, y = self.check_batch(x, y)
        self.input_names, self.target_names = input_names, target_names
        classes, weights = self.classes_of(y), checked_weights(sample_weight, len(x))
        if classes is not None and len(y) > 1 and (classes == classes[0]).all() and (y == y[0]).all():
            raise ValueError(f"y has a single class ({classes[0]}); there is nothing to tell apart.")
        parts = [(x, y, weights)]
        if isinstance(validation, tuple | list) and len(validation) == 2:
            held_x, held_y = self.check_batch(*validation)
            parts.append((held_x, held_y, np.ones(len(held_x))))
        elif validation:
            rows = split(y if classes is None else classes, validation, 0, stratify=classes is not None, seed=self.seed)
            if not len(rows.validation):
                raise ValueError(f"validation={validation} holds out none of the {len(x)} rows.")
            parts = [(x[some], y[some], weights[some]) for some in rows[:2]]
        by_class = None if class_weight is None else self._class_weights(class_weight, *parts[0][1:])
        weighted = [self._weighted(*part, by_class) for part in parts]
        return weighted[0], weighted[1] if len(weighted) > 1 else None

    def _need_classes(self, y: np.ndarray) -> np.ndarray:
        if (classes := self.classes_of(y)) is None:
            raise ValueError("class_weight needs one class a row, and a sigmoid or softmax output.")
        return classes

    def _class_weights(self, class_weight: ClassWeight, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        totals = np.bincount(self._need_classes(y), weights, max(y.shape[1], 2))
        if class_weight == "balanced":
            return np.divide(1, totals, out=np.zeros_like(totals), where=totals > 0)
        if not isinstance(class_weight, Mapping) or not class_weight.keys() <= set(range(len(totals))):
            raise ValueError(
                f"class_weight must be 'balanced' or a dict whose keys are classes, 0 to {len(totals) - 1}."
            )
        return checked_weights([class_weight.get(i, 1) for i in range(len(totals))], len(totals), "class_weight")

    def _weighted(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, by_class: np.ndarray | None) -> Rows:
        """Without the rows of weight 0, and with a mean weight of 1."""
        weights = weights if by_class is None else weights * by_class[self._need_classes(y)]
        if not weights.any():
            raise ValueError("All weights are zero.")
        if not weights.all():
            x, y, weights = x[weights > 0], y[weights > 0], weights[weights > 0]
        return x, y, None if np.ptp(weights) == 0 else (weights / weights.mean()).astype(y.dtype)

    def predict_classes(self, x: Any) -> np.ndarray:
        """The likeliest class index of each row."""
        return self._chosen(self.predict(x))

    def _chosen(self, outputs: np.ndarray) -> np.ndarray:
        return self._yes(outputs[:, 0]).astype(int) if outputs.shape[1] == 1 else outputs.argmax(axis=1)

    def _yes(self, outputs: np.ndarray) -> np.ndarray:
        return outputs > (0 if self.config.activations[-1] == "linear" else 0.5)

    def evaluate(self, x: Any, y: Any) -> dict[str, Any]:
        """The loss, with accuracy, precision, recall, f1 and confusion_matrix for classes, or else mae, rmse and r2."""
        x, y = self.check_batch(x, y)
        losses, outputs = self._losses_and_outputs(x, y)
        report = {"loss": float(losses.mean(dtype=np.float64))}
        classes = self.classes_of(y)
        if classes is not None:
            return report | metrics.classification(classes, self._chosen(outputs), max(y.shape[1], 2), y.shape[1] == 1)
        if self.config.gives_classes and np.isin(y, (0, 1)).all():
            return report | metrics.multilabel(y == 1, self._yes(outputs))
        return report | metrics.regression(y, outputs)

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write a model folder. It replaces a model saved earlier, and anything else only if asked."""
        network_format.save(Path(path), self, overwrite)


def _rebuilt(kind: type[Network], arguments: dict[str, Any], weights: dict[str, np.ndarray]) -> Network:
    return kind(**arguments, weights=lambda name, _: weights[name])


def checked_weights(weights: Any, n: int, name: str = "sample_weight") -> np.ndarray:
    if weights is None:
        return np.ones(n)
    weights = finite_numbers(name, weights, np.dtype(np.float64))
    if weights.shape != (n,) or (weights < 0).any():
        raise ValueError(f"{name} must be {n} numbers, none of them negative; its shape is {weights.shape}.")
    if not weights.any():
        raise ValueError(f"All of {name} is zero.")
    return weights

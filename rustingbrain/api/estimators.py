"""Network as scikit-learn estimators."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ..extras import install_line

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(f"The estimators need scikit-learn. Run: {install_line('estimators')}") from error

from ..models.network import is_tiny
from ..training.optimizers import Adam
from .network import Network, checked_weights

FLOATS = [np.float64, np.float32]


class _Estimator(BaseEstimator):
    def __init__(
        self,
        hidden: Sequence[int] = (100,),
        activation: str = "relu",
        *,
        epochs: int = 200,
        batch_size: int = 128,
        lr: float = 3e-3,
        weight_decay: float = 0.0,
        dropout: float = 0.0,
        patience: int | None = None,
        validation_fraction: float = 0.1,
        backend: str = "auto",
        precision: str = "auto",
        random_state: Any = None,
    ) -> None:
        self.hidden, self.activation, self.epochs, self.batch_size = hidden, activation, epochs, batch_size
        self.lr, self.weight_decay, self.dropout, self.patience = lr, weight_decay, dropout, patience
        self.validation_fraction, self.backend, self.precision = validation_fraction, backend, precision
        self.random_state = random_state

    def _train(self, x: np.ndarray, y: np.ndarray, n_outputs: int, output: str, weights: np.ndarray) -> None:
        sizes, precision = [x.shape[1], *np.atleast_1d(self.hidden).tolist(), n_outputs], self.precision
        if precision == "auto" and x.dtype == np.float64 and self.backend in ("auto", "cpu") and is_tiny(sizes):
            precision = "float64"  # scikit-learn's custom, which at this size costs little
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        self.network_ = Network(
            sizes, self.activation, output, dropout=self.dropout, backend=self.backend, precision=precision, seed=seed
        )
        self.history_ = self.network_.fit(
            x,
            y,
            self.epochs,
            self.batch_size,
            Adam(self.lr, weight_decay=self.weight_decay),
            validation=None if self.patience is None else self.validation_fraction,
            patience=self.patience,
            sample_weight=weights,
            progress=False,
        )
        self.n_iter_ = self.history_.epochs

    def _outputs(self, x: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.network_.predict(validate_data(self, x, reset=False, dtype=FLOATS))


class NetworkClassifier(ClassifierMixin, _Estimator):
    """A softmax Network trained with Adam. With `patience` it holds out `validation_fraction` and stops early.

    Inputs are not scaled: put a StandardScaler before it.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new network on labels of any type."""
        x, y = validate_data(self, X, y, dtype=FLOATS)
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has one class ({self.classes_[0]}); there is nothing to tell apart.")
        self._train(x, indices, len(self.classes_), "softmax", checked_weights(sample_weight, len(x)))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """[rows, classes], in the order of `classes_`."""
        return self._outputs(X)

    def predict(self, X: Any) -> np.ndarray:
        """Each row's likeliest label."""
        best = self._outputs(X).argmax(axis=1)
        return self.classes_[best]


class NetworkRegressor(RegressorMixin, _Estimator):
    """A Network trained with Adam on standardised targets, which predicts in their own units.

    Inputs are not scaled: put a StandardScaler before it.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new network on one target or several."""
        x, y = validate_data(self, X, y, dtype=FLOATS, multi_output=True, y_numeric=True)
        weights = checked_weights(sample_weight, len(x))
        self.mean_ = np.average(y, axis=0, weights=weights)
        spread = np.sqrt(np.average((y - self.mean_) ** 2, axis=0, weights=weights))
        self.scale_ = np.where(spread > 0, spread, 1)
        self._train(x, (y - self.mean_) / self.scale_, self.mean_.size, "linear", weights)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """In the shape and the units of the targets."""
        return self._outputs(X).reshape(-1, *self.mean_.shape) * self.scale_ + self.mean_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

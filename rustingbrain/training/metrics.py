"""How good predictions are."""

from typing import Any

import numpy as np


def confusion_matrix(actual: np.ndarray, predicted: np.ndarray, n_classes: int) -> np.ndarray:
    """Counts [actual class, predicted class]."""
    return np.bincount(actual * n_classes + predicted, minlength=n_classes**2).reshape(n_classes, n_classes)


def _scores(hits: np.ndarray, n_predicted: np.ndarray, n_actual: np.ndarray) -> dict[str, float]:
    """Means over classes, where 0 / 0 counts as 0."""
    pairs = {"precision": (hits, n_predicted), "recall": (hits, n_actual), "f1": (2 * hits, n_predicted + n_actual)}
    return {name: float(np.mean(part / np.maximum(whole, 1))) for name, (part, whole) in pairs.items()}


def classification(actual: np.ndarray, predicted: np.ndarray, n_classes: int, binary: bool = False) -> dict[str, Any]:
    """From class indices. Precision, recall and F1 are class 1's if `binary`, else means over those that occur."""
    counts = confusion_matrix(actual, predicted, n_classes)
    hits, n_predicted, n_actual = counts.diagonal(), counts.sum(axis=0), counts.sum(axis=1)
    chosen = [1] if binary else np.flatnonzero(n_predicted + n_actual)
    scores = _scores(hits[chosen], n_predicted[chosen], n_actual[chosen])
    return {"accuracy": float(hits.sum() / len(actual)), **scores, "confusion_matrix": counts.tolist()}


def multilabel(actual: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """From booleans [rows, labels]. Accuracy is the share of rows with every label right."""
    scores = _scores((actual & predicted).sum(axis=0), predicted.sum(axis=0), actual.sum(axis=0))
    return {"accuracy": float((actual == predicted).all(axis=1).mean()), **scores}


def regression(actual: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """R² is the mean over outputs. That of a constant output is 1 if it is met exactly, and else 0."""
    actual = np.asarray(actual, np.float64).reshape(len(actual), -1)
    error = np.reshape(predicted, actual.shape) - actual
    squared, variance = np.square(error).mean(axis=0), actual.var(axis=0)
    r2 = 1 - np.divide(squared, variance, out=(squared > 0).astype(float), where=variance > 0)
    return {"mae": float(abs(error).mean()), "rmse": float(np.sqrt(squared.mean())), "r2": float(r2.mean())}

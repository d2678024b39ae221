"""A Network's folder. One fitted to a table has the table's preprocessing in the same config.json."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ..models.network import DenseStack, NetworkConfig
from . import tensors
from .folder import write
from .huggingface import OWN_TYPE

CURVES = ("losses", "val_losses")
NAMES = ("input_names", "target_names")


def save(folder: Path, model: DenseStack, overwrite: bool, table: dict[str, Any] | None = None) -> None:
    curves = None
    if history := getattr(model, "history", None):
        # JSON has no NaN or infinity.
        curves = {name: [x if math.isfinite(x) else None for x in getattr(history, name)] for name in CURVES}
    section = {"network": model.config.arguments(), "history": curves, "table": table}
    section |= {key: getattr(model, key) for key in NAMES}
    weights = model.state_dict()
    write(folder, {"model_type": OWN_TYPE}, section, tensors.layout_of(weights), weights.values(), overwrite)


def read(section: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """What to build the Network with, and its loss curves if it has been fitted."""
    stored = section["history"]
    curves = None
    if stored:
        curves = {name: [math.nan if x is None else float(x) for x in stored[name]] for name in CURVES}
    return NetworkConfig.checked(**section["network"]).arguments(), curves


def read_names(section: dict[str, Any]) -> list[list[str] | None]:
    """The names of the columns of x and of y, for those that were DataFrames."""
    found = [section.get(key) for key in NAMES]
    for key, names in zip(NAMES, found, strict=True):
        if names is not None and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise TypeError(f"{key} must be a list of names.")
    return found


def finite_weights(stored: tensors.Stored, name: str, shape: tuple[int, ...]) -> np.ndarray:
    weights = stored(name, shape)
    if not np.isfinite(weights).all():
        raise ValueError(f"{stored.path} is damaged: {name} holds NaN or infinity. Fit the model again.")
    return weights

"""A Network's folder. One fitted to a table has the table's preprocessing in the same config.json."""

from pathlib import Path
from typing import Any

from ..models.network import DenseStack, NetworkConfig
from .folder import write
from .huggingface import OWN_TYPE


def save(folder: Path, model: DenseStack, overwrite: bool, table: dict[str, Any] | None = None) -> None:
    config = model.config
    *hidden, output = config.activations
    arguments = dict(sizes=config.sizes, activation=hidden, output=output, loss=config.loss, dropout=config.dropout)
    write(folder, {"model_type": OWN_TYPE}, {"network": arguments, "table": table}, model.state_dict(), overwrite)


def read_arguments(section: dict[str, Any]) -> dict[str, Any]:
    """What to build the Network with."""
    NetworkConfig.checked(**section["network"])
    return dict(section["network"])

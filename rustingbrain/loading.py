"""`rb.load`. It stands above the other packages because a folder may hold any kind of model."""

from typing import Any

from .api.loading import find_model, open_model
from .api.network import Network
from .backends import Backend
from .data.text import StrPath
from .formats import folder
from .models.transformer import Block, BlockType


def load(
    path: StrPath,
    backend: str | Backend = "auto",
    precision: str = "auto",
    *,
    quantize: str | None = None,
    revision: str | None = None,
    seed: int = 0,
    block: BlockType = Block,
    threads: int | None = None,
    base: StrPath | None = None,
) -> Any:
    """The TransformerLm, Network or TableModel that was saved in a folder, or the language model of a Hub name.

    An adapter's folder gives its base model with the adapter on it, and an unfinished run its latest checkpoint.
    `base` says where an adapter's base model is, if it has moved.
    `quantize="int8"` holds a language model's matrices in 8 bits, and frozen. `revision` is a branch, tag or
    commit on the Hub. A language model that was built with its own `block` needs that again, since no code is stored.
    """
    source = find_model(path, revision)
    model = open_model(
        source, backend, precision, quantize=quantize, seed=seed, block=block, threads=threads, base=base
    )
    if not isinstance(model, Network):
        return model
    table = folder.read_config(source.folder)[folder.SECTION].get("table")
    if table is None:
        return model
    from .tables.model import TableModel  # needs the `tables` extra

    with folder.blaming_config(source.folder):
        return TableModel.from_section(model, table)

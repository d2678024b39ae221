"""Opens any saved model."""

from pathlib import Path
from typing import Any

from ..backends import Backend
from ..data.text import StrPath
from ..formats import folder, network
from ..models.transformer import Block, BlockType
from ..training.epochs import EpochHistory
from .network import Network


def load(
    path: StrPath,
    backend: str | Backend = "auto",
    precision: str = "auto",
    *,
    seed: int = 0,
    block: BlockType = Block,
    threads: int | None = None,
) -> Any:
    """The TransformerLm, Network or TableModel that was saved there.

    A language model that was built with its own `block` needs that again, since no code is stored.
    """
    path = Path(path)
    fields = folder.read_config(path)
    options: dict[str, Any] = dict(backend=backend, precision=precision, seed=seed, threads=threads)
    section = fields[folder.SECTION]
    if "network" not in section:
        return _language_model(path, fields, block, options)
    with folder.blaming_config(path):
        arguments, curves = network.read(section)
    with folder.open_weights(path) as read:
        model = Network(**arguments, **options, weights=read)
    model.history = EpochHistory(**curves) if curves else None
    if section.get("table") is None:
        return model
    from .table import TableModel

    with folder.blaming_config(path):
        return TableModel.from_section(model, section["table"])


def _language_model(path: Path, fields: dict[str, Any], block: BlockType, options: dict[str, Any]) -> Any:
    from ..formats import lm
    from .lm import Tokenizer, TransformerLm

    with folder.blaming_config(path):
        config, own_block = lm.read_config(fields)
    if own_block and block is Block:
        raise ValueError(f"{path} was built with its own block; open it with rb.load(path, block={own_block}).")
    if not own_block and block is not Block:
        raise ValueError(f"{path} was built with the standard block, and cannot be opened with another.")
    tokenizer = Tokenizer.load(path) if (path / folder.TOKENIZER).exists() else None
    with folder.open_weights(path) as read:
        model = TransformerLm(config, **options, block=block, weights=lm.fused(read, config, fields["model_type"]))
    model.tokenizer = tokenizer
    return model

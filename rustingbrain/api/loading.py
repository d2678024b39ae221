"""Opens a saved language model or Network."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..backends import Backend
from ..data.text import StrPath
from ..data.tokenizer import Tokenizer
from ..formats import adapter as adapter_format
from ..formats import adapter_base, checkpoints, destination, folder, hub, lm, network
from ..models.transformer import Block, BlockType, Layers
from ..training import adapters
from ..training.epoch_loop import EpochHistory
from .lm import TransformerLm
from .network import Network


def open_model(
    source: hub.Source,
    backend: str | Backend = "auto",
    precision: str = "auto",
    *,
    quantize: str | None = None,
    seed: int = 0,
    block: BlockType = Block,
    threads: int | None = None,
    base: StrPath | None = None,
    lazy: bool = False,
) -> Any:
    """The TransformerLm or Network of a source. The arguments are those of `rb.load`, and `Model`'s `lazy`."""
    options: dict[str, Any] = dict(backend=backend, precision=precision, seed=seed, threads=threads)
    if not (source.folder / folder.ADAPTER_CONFIG).is_file():
        if base is not None:
            raise ValueError(f"base is for an adapter's folder, and {source.name} holds a whole model.")
        return _model(source, block, quantize, options, lazy)
    source.fetch([folder.ADAPTER_WEIGHTS])
    if not (source.folder / folder.CONFIG).is_file():
        return _load_adapted(source.folder, base, lambda found: _model(found, block, quantize, options))
    model = _model(source, block, quantize, options)
    model.load_adapter(source.folder)
    return model


def find_model(path: StrPath, revision: str | None = None) -> hub.Source:
    """A folder or a Hub repository. For a run that has not finished, its latest checkpoint."""
    source = hub.find(path, revision)
    if checkpoint := checkpoints.unfinished(source.folder):
        warnings.warn(f"The run in {path} has not finished; opening its checkpoint {checkpoint.name}.", stacklevel=3)
        return hub.find(checkpoint)
    names = {*destination.contents(source.folder)}
    if checkpoints.UNFINISHED in names and names & {folder.CONFIG, folder.ADAPTER_CONFIG}:
        warnings.warn(f"The run in {path} has no checkpoint yet; opening the model from before it.", stacklevel=3)
    return source


def _model(
    source: hub.Source, block: BlockType, quantize: str | None, options: dict[str, Any], lazy: bool = False
) -> Any:
    path = source.folder
    fields = folder.read_config(path)
    section = fields.get(folder.SECTION, {})
    if "network" not in section:
        return _language_model(source, fields, block, options | {"quantize": quantize, "lazy": lazy})
    if quantize is not None:
        raise ValueError(f"quantize is for language models, and {path} holds a Network.")
    with folder.blaming_config(path):
        arguments, curves = network.read(section)
        names = network.read_names(section)
    with folder.open_weights(path) as read:
        model = Network(**arguments, **options, weights=partial(network.finite_weights, read))
    model.input_names, model.target_names = names
    model.history = EpochHistory(**curves) if curves else None
    return model


def _language_model(source: hub.Source, fields: dict[str, Any], block: BlockType, options: dict[str, Any]) -> Any:
    path = source.folder
    with folder.blaming_config(path):
        config, own_block = lm.read_config(fields)
    if own_block and block is Block:
        raise ValueError(f"{path} was built with its own block; open it with rb.load(path, block={own_block}).")
    if not own_block and block is not Block:
        raise ValueError(f"{path} was built with the standard block, and cannot be opened with another.")
    if tokenizer := lm.read_tokenizer(path):
        tokenizer = tokenizer.limited_to(config.vocab_size)  # any refusal comes before the download
    source.fetch(folder.weight_files(path))
    with folder.open_weights(path) as read:
        weights = lm.fused(read, config, fields["model_type"])
        digests: dict[str, str] = {}
        if options["quantize"]:  # an adapter recognises its base by the weights from before
            weights = adapter_base.digesting(weights, digests)
        if options["lazy"]:  # each is read once now, to check the folder, and dropped
            for name, parameter in Layers(config, block).parameters().items():
                weights(name, parameter.shape)
            weights = lm.reopening(path, config, fields["model_type"])
        model = TransformerLm(config, **options, block=block, weights=weights)
    model.stored_digest = adapter_base.combined(digests) if digests else None
    model.training_record = lm.read_training_record(fields)
    if fields.get(folder.SECTION, {}).get("merged") is True and not options["lazy"]:
        adapters.mark_merged(model)
    model.tokenizer, model.source = tokenizer, source.name
    return model


def _load_adapted(path: Path, base: StrPath | None, open_base: Callable[[hub.Source], Any]) -> Any:
    """The adapter on `base` or on the model that it names, with the folder's tokenizer if it has one."""
    errors = []
    for source in [find_model(base)] if base else adapter_format.base_sources(path):
        try:
            lm = open_base(source)
            if isinstance(lm, Network):
                raise ValueError(f"The base model of {path} must be a language model, and {source.name} is not.")
            lm.load_adapter(path)
            break
        except (OSError, ValueError) as error:
            errors.append(error.with_traceback(None))
            lm = None
    else:
        raise errors[0]
    if len(adapter_format.stored_digest(path) or "") == adapter_base.HALF_DIGEST:  # version 0.1.0 marked no base
        adapter_format.claim_base(source.name, lm, adapter_base.digest(lm))
    if (path / folder.TOKENIZER).exists():
        tokenizer, ends = Tokenizer.load(path), lm.tokenizer.end_ids if lm.tokenizer else ()
        tokenizer.end_ids = tuple(dict.fromkeys([*tokenizer.end_ids, *ends]))  # peft saves no generation config
        lm.tokenizer = tokenizer
    return lm

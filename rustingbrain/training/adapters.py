"""Adds a LoRA adapter to a language model, and merges it into the weights."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..formats import adapter as adapter_format
from ..formats.adapter import AdapterConfig, short_name
from ..nn import Dense
from ..nn.lora import Adapter, merged_weight

if TYPE_CHECKING:
    from ..api.lm import TransformerLm

Matrices = dict[Dense, tuple[np.ndarray, np.ndarray]]
"""The A and B of each adapted layer."""


def target_modules(lm: "TransformerLm", targets: str | Iterable[str] | None) -> tuple[str, ...]:
    """The full names of the projections that `targets` selects."""
    known = adapter_format.projections(lm)
    if targets is None:
        return tuple(name for name in known if not (lm.config.n_experts and ".mlp." in name))
    wanted = [name.strip() for name in (targets.split(",") if isinstance(targets, str) else targets)]
    for target in wanted or [""]:
        if not any(f".{name}".endswith(f".{target}") for name in known):
            choices = ", ".join(dict.fromkeys(map(short_name, known)))
            experts = " Experts and routers take no adapter." if lm.config.n_experts else ""
            raise ValueError(f"targets names {target!r}, but this model's projections are {choices}.{experts}")
    return tuple(name for name in known if f".{name}".endswith(tuple(f".{target}" for target in wanted)))


def attach(lm: "TransformerLm", config: AdapterConfig, stored: Matrices | None = None) -> None:
    """Freeze the model and add an adapter: the stored one, or a new one that changes nothing yet."""
    if lm.adapter_config:
        raise ValueError("The model already has an adapter. Go on training it, or call merge_adapter first.")
    if not config.modules:
        raise ValueError("The model's blocks have no Dense layer for an adapter to go on.")
    if lm.storage is not None:  # a Trainer has changed the weights since they were loaded
        lm.source = None
    lm.frozen_by_adapter = frozenset(parameter for parameter in lm.parameters().values() if parameter.trainable)
    for parameter in lm.frozen_by_adapter:
        parameter.trainable = False
    rng = np.random.default_rng([lm.seed, 1])
    for layer, pieces in adapter_format.by_layer(lm, config.modules).items():
        spans = [(piece.start, piece.width) for piece in pieces.values()]
        adapter = Adapter(layer.weight.shape[1], spans, config.rank, config.scale)
        layer.adapter = adapter
        fill(lm, {layer: stored[layer] if stored else (adapter.a.draw(rng), adapter.b.draw(rng))})
    lm.adapter_config = config


def fill(lm: "TransformerLm", matrices: Matrices) -> None:
    with lm.backend.active():
        for layer, (a, b) in matrices.items():
            assert layer.adapter
            layer.adapter.a.weight = lm._placed(layer.adapter.a, a)
            layer.adapter.b.weight = lm._placed(layer.adapter.b, b)
    lm.storage = None


def restore(lm: "TransformerLm", folder: Path) -> None:
    config, stored = adapter_format.read(folder, lm)
    if config != lm.adapter_config:
        raise ValueError(f"The adapter in {folder} has another rank, alpha or targets than the model's.")
    fill(lm, stored)


def merge(lm: "TransformerLm") -> None:
    lm.refuse_if_quantized("merged with its adapter")
    with lm.backend.active():
        for layer in lm.find(Dense).values():
            if layer.adapter:
                layer.weight.weight = lm._placed(layer.weight, merged_weight(lm, layer.weight, layer.adapter))
                layer.adapter = None
    for parameter in lm.frozen_by_adapter:
        parameter.trainable = True
    lm.adapter_config = None
    lm.source = None
    lm.storage = None


def round_frozen_weights(lm: "TransformerLm") -> None:
    """Drop the float32 master copies of frozen matrices, which only an update would read. No result changes."""
    with lm.backend.active():
        for parameter in lm.frozen_by_adapter:
            if parameter.is_matrix and parameter.value.dtype != lm.dtype:
                parameter.weight = lm._placed(parameter, lm.backend.to_numpy(parameter.value).astype(lm.dtype))
    lm.storage = None

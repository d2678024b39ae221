"""Adds a LoRA adapter to a language model, and merges it into the weights."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..backends.operands import Weight
from ..formats import adapter as adapter_format
from ..formats import adapter_base
from ..formats.adapter import EXPERTS, AdapterConfig, short_name
from ..nn import Dense, Parameter
from ..nn.lora import Adapter, ExpertAdapter, additions, dithered, merged_weight
from ..nn.token_rows import TokenRows

if TYPE_CHECKING:
    from ..api.lm import TransformerLm


def target_modules(lm: "TransformerLm", targets: str | Iterable[str] | None) -> tuple[str, ...]:
    """The full names of the projections that `targets` selects, and EXPERTS if it names those."""
    known = adapter_format.projections(lm)
    if targets is None:
        return tuple(name for name in known if not (lm.config.n_experts and ".mlp." in name))
    wanted = [name.strip() for name in (targets.split(",") if isinstance(targets, str) else targets)]
    for target in wanted or [""]:
        if target == EXPERTS and adapter_format.expert_layers(lm):
            continue
        if not any(f".{name}".endswith(f".{target}") for name in known):
            choices = ", ".join(dict.fromkeys(map(short_name, known)))
            experts = f" {EXPERTS!r} names all experts, and routers take no adapter." if lm.config.n_experts else ""
            raise ValueError(f"targets names {target!r}, but this model's projections are {choices}.{experts}")
    return tuple(name for name in (*known, EXPERTS) if f".{name}".endswith(tuple(f".{target}" for target in wanted)))


def attach(lm: "TransformerLm", config: AdapterConfig, stored: dict[str, np.ndarray] | None = None) -> None:
    """Freeze the model and add an adapter: the stored one, or a new one that changes nothing yet."""
    if lm.adapter_config:
        raise ValueError("The model already has an adapter. Go on training it, or call merge_adapter first.")
    if not config.modules:
        raise ValueError("The model's blocks have no Dense layer for an adapter to go on.")
    if lm.has_absent_weights:
        lm.source = lm.source if lm.storage is None else None
        lm.gather_weights()
    if lm.storage is not None:  # a Trainer has changed the weights since they were loaded
        lm.source = None
    lm.frozen_by_adapter = frozenset(parameter for parameter in lm.parameters().values() if parameter.trainable)
    for parameter in lm.frozen_by_adapter:
        parameter.trainable = False
    rng = np.random.default_rng([lm.seed, 1])
    fresh: dict[Parameter, np.ndarray] = {}
    for layer, pieces in adapter_format.by_layer(lm, config.modules).items():
        spans = [(piece.start, piece.width) for piece in pieces.values()]
        layer.adapter = Adapter(layer.weight.shape[1], spans, config.rank, config.scale)
        fresh |= {matrix: matrix.draw(rng) for matrix in (layer.adapter.a, layer.adapter.b) if not stored}
    for experts in adapter_format.expert_layers(lm).values() if EXPERTS in config.modules else ():
        shapes = {"gate_up": experts.gate_up.shape, "down": experts.down.shape}
        experts.adapters = {name: ExpertAdapter(shape, config.rank, config.scale) for name, shape in shapes.items()}
        for adapter in experts.adapters.values():
            fresh |= {matrix: matrix.draw(rng) for matrix in (adapter.a, adapter.b) if not stored}
    with lm.backend.active():
        for name, ids in config.tokens.items():
            table = getattr(lm, name)
            table.token_rows = TokenRows(lm.backend, table.weight, ids)
            if not stored:
                fresh[table.token_rows.rows] = lm.backend.to_numpy(table.weight.value)[ids].astype(np.float32)
    _fill(lm, _by_parameter(lm, stored) if stored else fresh)
    lm.adapter_config = config


def _by_parameter(lm: "TransformerLm", weights: dict[str, np.ndarray]) -> dict[Parameter, np.ndarray]:
    parameters = lm.parameters()
    return {parameters[name]: weight for name, weight in weights.items()}


def _fill(lm: "TransformerLm", weights: dict[Parameter, np.ndarray]) -> None:
    with lm.backend.active():
        for parameter, weight in weights.items():
            parameter.weight = lm._placed(parameter, weight)
    lm.storage = None


def restore(lm: "TransformerLm", folder: Path) -> None:
    config, stored = adapter_format.read(folder, lm)
    if config != lm.adapter_config:
        raise ValueError(f"The adapter in {folder} has another rank, alpha or targets than the model's.")
    _fill(lm, _by_parameter(lm, stored))


def merge(lm: "TransformerLm") -> None:
    lm.refuse_if_quantized("merged with its adapter")
    with lm.backend.active():
        parameters = lm.parameters()
        for name, addition in additions(lm).items():
            parameters[name].weight = lm._placed(parameters[name], merged_weight(lm, parameters[name], addition))
    for layer in lm.find(Dense).values():
        layer.adapter = None
    for experts in adapter_format.expert_layers(lm).values():
        experts.adapters = None
    lm.embedding.token_rows = lm.head.token_rows = None
    for parameter in lm.frozen_by_adapter:
        parameter.trainable = True
    lm.adapter_config = None
    lm.source = None
    lm.storage = None
    mark_merged(lm)


def mark_merged(lm: "TransformerLm") -> None:
    """Has matmuls in bfloat16 read `dithered` weights, until all weights are trained again."""
    lm.merged_digest = adapter_base.norm_digest(lm)
    with lm.backend.active():
        for parameter in lm.parameters().values():
            if parameter.is_matrix and not lm.quantize and parameter.value.dtype != lm.dtype:
                value = parameter.weight.value
                parameter.weight = Weight(value, lm.backend.asarray(dithered(lm.backend.to_numpy(value))))


def round_frozen_weights(lm: "TransformerLm") -> None:
    """Drop the float32 master copies of frozen matrices, which only an update would read. No result changes."""
    with lm.backend.active():
        for parameter in lm.frozen_by_adapter:
            if parameter.is_matrix and not lm.quantize and parameter.value.dtype != lm.dtype:
                parameter.weight = lm._placed(parameter, lm.backend.to_numpy(parameter.value).astype(lm.dtype))
    lm.storage = None

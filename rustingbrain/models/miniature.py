"""A throwaway model of one layer, on which a backend compiles and verifies the kernels of a real one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from .. import nn
from ..backends.operands import IGNORED
from ..nn.lora import Adapter
from ..nn.module import WeightSource
from .config import LmConfig
from .packed import Packed
from .transformer import Layers, Transformer

MAX_VOCABULARY = 8192
"""A larger one is cut to just past this, so that kernels still loop over it."""
MAX_LAYER_PARAMETERS = 20_000_000
"""NumPy repeats the work, so a larger layer is narrowed."""
NARROW_WIDTH = 512
SEQ_LEN = 100
"""It fills no tile exactly."""
EXAMPLE_LEN = 7


def rehearse(model: nn.Model, purpose: str, work: Callable[[Transformer], object]) -> None:
    """Let the backend try `work` on a miniature, once for each card, kind of model and `purpose`."""
    if not model.backend.verify or not isinstance(model, Transformer):
        return
    adapters = {
        name.split(".", 2)[-1]: layer
        for name, layer in model.find(nn.Dense).items()
        if layer.adapter and name.startswith("layers.")
    }

    def job(config: LmConfig, weights: WeightSource) -> None:
        small = Transformer(config, model.backend, model.precision, weights=weights, quantize=model.quantize)
        if adapters:
            _adapt(small, adapters, weights)
        work(small)

    shallow = _shallow(model.config)
    ranks = {name: layer.adapter.operands.rank for name, layer in adapters.items() if layer.adapter}
    kind = f"{purpose} {model.precision} {model.quantize} {ranks} {shallow}"
    if sum(layer.n_parameters for layer in Layers(shallow).layers) <= MAX_LAYER_PARAMETERS:
        model.backend.rehearse(kind, partial(job, shallow, _lively))
    else:  # widths are compiled in
        model.backend.rehearse(kind, partial(job, _narrow(shallow), _lively), [partial(job, shallow, _zeros)])


def batch(config: LmConfig, size: int, packed: bool = False) -> tuple[np.ndarray | Packed, np.ndarray]:
    """Random inputs and targets, of which some are ignored."""
    seq_len = min(SEQ_LEN, config.max_seq_len)
    ids, targets = np.random.default_rng(0).integers(config.vocab_size, size=(2, size, seq_len))
    targets[:, 1::3] = IGNORED
    if not packed:
        return ids, targets
    places = np.tile(np.arange(seq_len), (size, 1))
    positions = places % EXAMPLE_LEN
    reach = np.minimum(EXAMPLE_LEN - 1 - positions, seq_len - 1 - places)
    return Packed(ids, positions, reach, seq_len), targets


def _shallow(config: LmConfig) -> LmConfig:
    """One layer of each sort. The vocabulary keeps its remainder, on which padding and alignment depend."""
    sorts = {config.has_experts(layer) for layer in range(config.n_layers)}
    vocab_size = min(config.vocab_size, MAX_VOCABULARY + 64 + config.vocab_size % 64)
    moe_layers = (len(sorts) - 1,) if True in sorts else config.moe_layers
    return replace(config, vocab_size=vocab_size, n_layers=len(sorts), moe_layers=moe_layers)


def _narrow(config: LmConfig) -> LmConfig:
    heads = config.heads
    n_kv_heads = min(heads.n_kv_heads, 2)
    config = replace(config, n_heads=n_kv_heads * heads.group, n_kv_heads=n_kv_heads, head_dim=heads.head_dim)
    config = replace(config, d_model=NARROW_WIDTH, d_ff=NARROW_WIDTH * 3)
    if not config.n_experts:
        return config
    n_experts = min(config.n_experts, max(16, config.experts_per_token))
    return replace(config, n_experts=n_experts, expert_d_ff=NARROW_WIDTH // 2)


def _lively(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """At its usual starting scale a model is almost linear, and would hide a wrong attention or gate."""
    noise = np.random.default_rng(list(name.encode())).standard_normal(shape, np.float32)
    return noise * np.float32(shape[-1] ** -0.5) if len(shape) > 1 else 1 + noise / 4


def _zeros(name: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros(shape, np.float32)


def _adapt(small: Transformer, adapted: dict[str, nn.Dense], weights: WeightSource) -> None:
    """Freeze it, and give its layers adapters like those of their namesakes in `adapted`."""
    for parameter in small.parameters().values():
        parameter.trainable = False
    for name, layer in small.find(nn.Dense).items():
        real = adapted.get(name.split(".", 2)[-1])
        if real and real.adapter:
            n_out, n_in = layer.weight.shape
            spans = real.adapter.spans if real.weight.shape[0] == n_out else [(0, n_out)]
            layer.adapter = Adapter(n_in, spans, real.adapter.operands.rank, real.adapter.scale)
            for part, parameter in layer.adapter.parameters().items():
                parameter.weight = small._placed(parameter, weights(part, parameter.shape))

"""Translates a config into the fields of a Hugging Face config.json, and our parameters into its tensor names."""

from typing import Any

from ..data.tokenizer import Tokenizer
from ..models.config import LmConfig
from . import pre_tokenizers
from .families import FAMILIES, Family

OWN_TYPE = "rustingbrain"
"""The model_type of a model that no family can express."""

Piece = tuple[str, int | None]
"""A stored tensor's name, and its number of rows if it is one of several that we keep fused."""


def model_type_of(config: LmConfig, tokenizer: Tokenizer | None) -> str:
    """That of the first family in which transformers would compute the same logits from the same text."""
    for family in FAMILIES.values():
        if not family.can_express(config):
            continue
        if family.pre_tokenizer is None or tokenizer is None or pre_tokenizers.name(tokenizer) == family.pre_tokenizer:
            return family.model_type
    return OWN_TYPE


def config_fields(config: LmConfig, model_type: str) -> dict[str, Any]:
    if model_type == OWN_TYPE:
        return {"model_type": model_type}
    family = FAMILIES[model_type]
    fields: dict[str, Any] = {
        "model_type": model_type,
        "architectures": [family.architecture],
        "vocab_size": config.vocab_size,
        "hidden_size": config.d_model,
        "num_hidden_layers": config.n_layers,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.heads.n_kv_heads,
        "head_dim": config.heads.head_dim,
        "intermediate_size": config.hidden,
        "hidden_act": "silu",
        "max_position_embeddings": config.max_seq_len,
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": bool(config.tie_embeddings),
        "rope_theta": config.rope_base,
        "rope_scaling": _rope_scaling(config),
    }
    if "sliding_window" in family.window_fields:
        fields["sliding_window"] = config.sliding_window
    if "use_sliding_window" in family.window_fields:
        fields |= {"use_sliding_window": config.sliding_window is not None, "max_window_layers": 0}
    if experts := family.experts:
        fields["num_experts_per_tok"] = config.experts_per_token
        fields["router_aux_loss_coef"] = config.balance_loss
        fields[experts.count_field] = config.n_experts
        fields[experts.width_field] = config.expert_hidden
        if experts.norm_topk_prob:
            fields["norm_topk_prob"] = config.renormalises
        if experts.dense_layers:
            fields["mlp_only_layers"] = [layer for layer in range(config.n_layers) if not config.has_experts(layer)]
    return fields


def _rope_scaling(config: LmConfig) -> dict[str, Any] | None:
    scaling = config.rope_scaling
    if scaling is None:
        return None
    if scaling.original_seq_len is None:
        return {"rope_type": "linear", "factor": float(scaling.factor)}
    return {
        "rope_type": "llama3",
        "factor": float(scaling.factor),
        "original_max_position_embeddings": scaling.original_seq_len,
        "low_freq_factor": float(scaling.low_frequency_factor),
        "high_freq_factor": float(scaling.high_frequency_factor),
    }


_OUTER_NAMES = {
    "embedding.weight": "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "head.weight": "lm_head.weight",
}
_LAYER_NAMES = {
    "attention_norm.weight": "input_layernorm.weight",
    "ffn_norm.weight": "post_attention_layernorm.weight",
    "attention.out.weight": "self_attn.o_proj.weight",
    "attention.q_norm.weight": "self_attn.q_norm.weight",
    "attention.k_norm.weight": "self_attn.k_norm.weight",
    "ffn.down.weight": "mlp.down_proj.weight",
}


def stored_pieces(name: str, config: LmConfig, model_type: str) -> list[Piece]:
    """The stored tensors that give one of our parameters when their rows are concatenated, expert after expert."""
    if model_type == OWN_TYPE:
        return [(name, None)]
    if name in _OUTER_NAMES:
        return [(_OUTER_NAMES[name], None)]
    _, layer, rest = name.split(".", 2)
    pieces = _layer_pieces(rest, config, FAMILIES[model_type])
    return [(f"model.layers.{layer}.{piece}", rows) for piece, rows in pieces]


def _layer_pieces(name: str, config: LmConfig, family: Family) -> list[Piece]:
    if name in _LAYER_NAMES:
        return [(_LAYER_NAMES[name], None)]
    if name.startswith("attention.qkv."):
        kind, heads = name.rpartition(".")[2], config.heads
        widths = {"q": heads.q_width, "k": heads.kv_width, "v": heads.kv_width}
        return [(f"self_attn.{part}_proj.{kind}", rows) for part, rows in widths.items()]
    if name == "ffn.gate_up.weight":
        return [(f"mlp.{part}_proj.weight", config.hidden) for part in ("gate", "up")]
    experts = family.experts
    assert experts, f"{family.model_type} has no tensor for {name}"
    if name == "ffn.router":
        return [(f"{experts.module}.gate.weight", None)]
    if name == "ffn.gate_up":
        parts, rows = [experts.gate, experts.up], config.expert_hidden
    else:
        parts, rows = [experts.down], config.d_model
    return [(f"{experts.module}.experts.{i}.{part}.weight", rows) for i in range(config.n_experts) for part in parts]


_STACKED_NAMES = {
    "ffn.router": "mlp.gate.weight",
    "ffn.gate_up": "mlp.experts.gate_up_proj",
    "ffn.down": "mlp.experts.down_proj",
}


def stacked_name(name: str) -> str:
    """transformers 5 holds a layer's experts stacked as we do, and can store them so. Empty for other parameters."""
    *layer, rest = name.split(".", 2)
    return f"model.layers.{layer[1]}.{_STACKED_NAMES[rest]}" if rest in _STACKED_NAMES else ""

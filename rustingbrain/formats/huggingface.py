"""A config and its weights in the words of the Hugging Face family that computes exactly the same, if one does."""

from typing import Any

from ..models.config import LmConfig

OWN_TYPE = "rustingbrain"
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}

Piece = tuple[str, int | None]
"""A stored tensor's name, and its number of rows if it is one of several that we keep fused."""


def family(config: LmConfig, qwen2_tokenizer: bool = True) -> str:
    """`qwen2_tokenizer` is false for a model whose tokenizer splits text in another way than Qwen2's."""
    moe = [config.has_experts(layer) for layer in range(config.n_layers)]
    if config.qkv_bias:
        # transformers puts Qwen2's own text pipeline in place of any tokenizer that it finds in a Qwen2 folder.
        return OWN_TYPE if any(moe) or config.qk_norm or not qwen2_tokenizer else "qwen2"
    if config.qk_norm:
        return "qwen3_moe" if any(moe) else "qwen3"
    if any(moe):
        return "mixtral" if all(moe) and config.renormalises else OWN_TYPE
    # Llama's config insists that the heads divide the width, even with head_dim given.
    return "mistral" if config.sliding_window or config.d_model % config.n_heads else "llama"


def config_fields(config: LmConfig, model_type: str) -> dict[str, Any]:
    if model_type == OWN_TYPE:
        return {"model_type": model_type}
    fields: dict[str, Any] = {
        "model_type": model_type,
        "architectures": [ARCHITECTURES[model_type]],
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
    if model_type != "llama":
        fields["sliding_window"] = config.sliding_window
    if model_type.startswith("qwen"):
        fields |= {"use_sliding_window": config.sliding_window is not None, "max_window_layers": 0}
    if model_type in ("mixtral", "qwen3_moe"):
        fields |= {"num_experts_per_tok": config.experts_per_token, "router_aux_loss_coef": config.balance_loss}
    if model_type == "mixtral":
        fields |= {"num_local_experts": config.n_experts, "intermediate_size": config.expert_hidden}
    if model_type == "qwen3_moe":
        fields |= {
            "num_experts": config.n_experts,
            "moe_intermediate_size": config.expert_hidden,
            "norm_topk_prob": config.renormalises,
            "mlp_only_layers": [layer for layer in range(config.n_layers) if not config.has_experts(layer)],
        }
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
    """The tensors that hold one of our parameters. Their rows, end to end, are its rows, expert after expert."""
    if model_type == OWN_TYPE:
        return [(name, None)]
    if name in _OUTER_NAMES:
        return [(_OUTER_NAMES[name], None)]
    _, layer, rest = name.split(".", 2)
    return [(f"model.layers.{layer}.{piece}", rows) for piece, rows in _layer_pieces(rest, config, model_type)]


def _layer_pieces(name: str, config: LmConfig, model_type: str) -> list[Piece]:
    if name in _LAYER_NAMES:
        return [(_LAYER_NAMES[name], None)]
    if name.startswith("attention.qkv."):
        kind, heads = name.rpartition(".")[2], config.heads
        widths = {"q": heads.q_width, "k": heads.kv_width, "v": heads.kv_width}
        return [(f"self_attn.{part}_proj.{kind}", rows) for part, rows in widths.items()]
    if name == "ffn.gate_up.weight":
        return [(f"mlp.{part}_proj.weight", config.hidden) for part in ("gate", "up")]
    mixtral = model_type == "mixtral"
    block, gate, up, down = (
        ("block_sparse_moe", "w1", "w3", "w2") if mixtral else ("mlp", "gate_proj", "up_proj", "down_proj")
    )
    if name == "ffn.router":
        return [(f"{block}.gate.weight", None)]
    parts, rows = {"ffn.gate_up": ((gate, up), config.expert_hidden), "ffn.down": ((down,), config.d_model)}[name]
    return [(f"{block}.experts.{expert}.{part}.weight", rows) for expert in range(config.n_experts) for part in parts]


_STACKED_NAMES = {
    "ffn.router": "mlp.gate.weight",
    "ffn.gate_up": "mlp.experts.gate_up_proj",
    "ffn.down": "mlp.experts.down_proj",
}


def stacked_name(name: str) -> str:
    """transformers 5 holds a layer's experts stacked as we do, and can store them so. Empty for other parameters."""
    *layer, rest = name.split(".", 2)
    return f"model.layers.{layer[1]}.{_STACKED_NAMES[rest]}" if rest in _STACKED_NAMES else ""

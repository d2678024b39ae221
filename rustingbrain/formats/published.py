"""Reads the config.json of a published model, and refuses by name whatever we would compute differently."""

from typing import Any, NoReturn

from ..checks import whole_number
from ..models.config import MAX_LAYERS, LmConfig, RopeScaling
from .huggingface import ARCHITECTURES

# What transformers assumes for a field that is left out. Sizes have no default here.
_COMMON = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False, "router_aux_loss_coef": 0.001}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "decoder_sparse_step": 1},
}

_ONLY = {
    "hidden_act": (("silu", "swish"), "the feed-forward layer is SwiGLU"),
    "mlp_bias": ((False,), "the feed-forward layer has no biases"),
    "attention_bias": ((False,), "attention's output projection has no bias"),
    "rope_interleaved": ((False,), "RoPE rotates the halves of a head, not neighbouring columns"),
    "partial_rotary_factor": ((1,), "RoPE rotates the whole of a head"),
    "is_causal": ((True,), "attention is causal"),
    "quantization_config": ((), "weights are read as floats; load the original model, with quantize='int8' if need be"),
    "auto_map": ((), "it names code of the model's own, which is never run"),
}
"""The values that a field may have besides null, and why."""


def _refuse(field: str, value: object, reason: str) -> NoReturn:
    raise ValueError(f"{field} is {value!r:.100}, which is not supported: {reason}.")


def read_config(fields: dict[str, Any]) -> LmConfig:
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        _refuse("model_type", family, f"the families are {', '.join(ARCHITECTURES)}")
    # The first Llama checkpoints spell it LLaMA.
    if any(name.lower() != ARCHITECTURES[family].lower() for name in fields.get("architectures") or []):
        _refuse("architectures", fields["architectures"], f"only {ARCHITECTURES[family]} is a language model")
    fields = _COMMON | _DEFAULTS[family] | fields
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    for field, (allowed, reason) in _ONLY.items():
        value = rope.get(field, fields.get(field))
        if value is not None and value not in allowed and (field, family) != ("attention_bias", "qwen2"):
            _refuse(field, value, reason)
    n_layers = _size(fields, "num_hidden_layers", MAX_LAYERS)
    return LmConfig(
        vocab_size=_size(fields, "vocab_size"),
        d_model=_size(fields, "hidden_size"),
        n_layers=n_layers,
        n_heads=_size(fields, "num_attention_heads"),
        n_kv_heads=fields.get("num_key_value_heads"),
        d_ff=_size(fields, "intermediate_size"),
        max_seq_len=_size(fields, "max_position_embeddings"),
        head_dim=fields.get("head_dim"),
        tie_embeddings=fields["tie_word_embeddings"] or False,
        qkv_bias=family == "qwen2",
        qk_norm=family.startswith("qwen3"),
        norm_eps=fields["rms_norm_eps"],
        rope_base=rope.get("rope_theta", fields["rope_theta"]),
        rope_scaling=_rope_scaling(fields, rope),
        sliding_window=_window(fields, family, n_layers),
        **_experts(fields, family, n_layers),
    )


def _size(fields: dict[str, Any], name: str, most: int = 1 << 31) -> int:
    return whole_number(name, fields.get(name), most=most)


def _rope_scaling(fields: dict[str, Any], rope: dict[str, Any]) -> RopeScaling | None:
    field = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        _refuse(f"{field}.rope_type", kind, "the kinds are default, linear and llama3")
    if any(isinstance(value, dict) for value in rope.values()) or (kind == "default" and rope.get("factor", 1) != 1):
        _refuse(field, rope, "it needs one rope_type, for all layers")
    if kind == "default":
        return None
    if kind == "linear":
        return RopeScaling(rope["factor"])
    name = "original_max_position_embeddings"
    original = fields.get(name) or rope.get(name) or fields["max_position_embeddings"]
    return RopeScaling(rope["factor"], original, rope["low_freq_factor"], rope["high_freq_factor"])


def _window(fields: dict[str, Any], family: str, n_layers: int) -> int | None:
    used = fields.get("use_sliding_window") if family.startswith("qwen") else family != "llama"
    window = fields.get("sliding_window") if used else None
    kinds, field = {"sliding_attention" if window else "full_attention"}, "layer_types"
    if fields.get(field) and family in ("qwen2", "qwen3", "mistral"):
        kinds = set(fields[field])
    elif window and family in ("qwen2", "qwen3"):
        field = "max_window_layers"
        kinds = {"sliding_attention" if layer >= fields[field] else "full_attention" for layer in range(n_layers)}
    if kinds not in ({"full_attention"}, {"sliding_attention"}) or (kinds == {"sliding_attention"} and not window):
        _refuse(field, fields[field], "either every layer has the sliding_window or none has")
    return window if kinds == {"sliding_attention"} else None


def _experts(fields: dict[str, Any], family: str, n_layers: int) -> dict[str, Any]:
    if family not in ("mixtral", "qwen3_moe"):
        return {}
    layers = list(range(n_layers))
    experts: dict[str, Any] = {"renormalise_gates": True}
    if family == "qwen3_moe":
        dense, step = fields.get("mlp_only_layers") or [], _size(fields, "decoder_sparse_step")
        layers = [layer for layer in layers if layer not in dense and (layer + 1) % step == 0]
        if not layers:
            return {}
        experts = {
            "renormalise_gates": fields.get("norm_topk_prob") or False,
            "expert_d_ff": _size(fields, "moe_intermediate_size"),
            "moe_layers": None if len(layers) == n_layers else tuple(layers),
        }
    k = _size(fields, "num_experts_per_tok")
    # transformers balances only with output_router_logits. It averages over layers, and its shares add up to k.
    balance = fields["router_aux_loss_coef"] * k / len(layers) if fields.get("output_router_logits") else 0.0
    n_experts = _size(fields, "num_local_experts" if "num_local_experts" in fields else "num_experts")
    return experts | {"n_experts": n_experts, "experts_per_token": k, "balance_loss": balance, "router_z_loss": 0.0}

"""Reads the config.json of a published model, and refuses by name whatever we would compute differently."""

from typing import Any, NoReturn

from ..checks import whole_number
from ..models.config import MAX_LAYERS, LmConfig, RopeScaling
from .families import COMMON_DEFAULTS, FAMILIES, Family

_ALLOWED_VALUES = {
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
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        _refuse("model_type", model_type, f"the families are {', '.join(FAMILIES)}")
    family = FAMILIES[model_type]
    # The first Llama checkpoints spell it LLaMA.
    if any(name.lower() != family.architecture.lower() for name in fields.get("architectures") or []):
        _refuse("architectures", fields["architectures"], f"only {family.architecture} is a language model")
    fields = {**COMMON_DEFAULTS, **family.defaults, **fields}
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    for field, (allowed, reason) in _ALLOWED_VALUES.items():
        if field == "attention_bias" and family.qkv_bias:
            continue  # such a family has its biases whatever this field says
        value = rope.get(field, fields.get(field))
        if value is not None and value not in allowed:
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
        qkv_bias=family.qkv_bias,
        qk_norm=family.qk_norm,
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


def _window(fields: dict[str, Any], family: Family, n_layers: int) -> int | None:
    window = fields.get("sliding_window") if family.window_fields else None
    if "use_sliding_window" in family.window_fields and not fields.get("use_sliding_window"):
        window = None
    if "layer_types" in family.window_fields and fields.get("layer_types"):
        field = "layer_types"
        layer_types = set(fields[field])
    elif "max_window_layers" in family.window_fields and window:
        field = "max_window_layers"
        layer_types = {"sliding_attention" if layer >= fields[field] else "full_attention" for layer in range(n_layers)}
    else:
        return window or None
    if layer_types == {"full_attention"}:
        return None
    if layer_types != {"sliding_attention"} or not window:
        _refuse(field, fields[field], "either every layer has the sliding_window or none has")
    return window


def _experts(fields: dict[str, Any], family: Family, n_layers: int) -> dict[str, Any]:
    """The arguments of LmConfig for a mixture of experts."""
    experts = family.experts
    if experts is None:
        return {}
    layers = list(range(n_layers))
    if experts.dense_layers:
        dense = fields.get("mlp_only_layers") or []
        step = _size(fields, "decoder_sparse_step")
        layers = [layer for layer in layers if layer not in dense and (layer + 1) % step == 0]
        if not layers:
            return {}
    k = _size(fields, "num_experts_per_tok")
    # transformers balances only with output_router_logits. It averages over layers, and its shares add up to k.
    balance = fields["router_aux_loss_coef"] * k / len(layers) if fields.get("output_router_logits") else 0.0
    return {
        "n_experts": _size(fields, "num_local_experts" if "num_local_experts" in fields else "num_experts"),
        "experts_per_token": k,
        "expert_d_ff": None if experts.width_field == "intermediate_size" else _size(fields, experts.width_field),
        "moe_layers": None if len(layers) == n_layers else tuple(layers),
        "renormalise_gates": (fields.get("norm_topk_prob") or False) if experts.norm_topk_prob else True,
        "balance_loss": balance,
        "router_z_loss": 0.0,
    }

"""The model families, one record each. The config reader, the folder writer and the GGUF writer all follow it.

To add a family that LmConfig can already express, add its record to FAMILIES.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..models.config import LmConfig


@dataclass(frozen=True)
class Experts:
    """How a family stores a mixture of experts."""

    module: str
    """The feed-forward module's name in the weights. The next three are the names of an expert's matrices."""
    gate: str
    up: str
    down: str
    count_field: str
    """The field of config.json with the number of experts."""
    width_field: str
    """The one with an expert's width."""
    dense_layers: bool = False
    """`mlp_only_layers` and `decoder_sparse_step` can leave layers without experts."""
    norm_topk_prob: bool = False
    """The field of this name says whether the gates are renormalised. Without it they always are."""


@dataclass(frozen=True)
class Gguf:
    """One of llama.cpp's architectures, and what it can compute."""

    name: str
    interleaved_rope: bool = False
    """Its RoPE pairs neighbouring columns, so the rows of Q and K are permuted on export."""
    qkv_bias: bool = False
    llama3_rope: bool = False
    any_head_dim: bool = True
    """Otherwise n_heads * head_dim must equal d_model."""

    def can_run(self, config: LmConfig) -> bool:
        if config.qkv_bias and not self.qkv_bias:
            return False
        if has_llama3_rope(config) and not self.llama3_rope:
            return False
        return self.any_head_dim or config.heads.q_width == config.d_model


@dataclass(frozen=True)
class Family:
    """An architecture of `transformers`, by how it differs from Llama."""

    model_type: str
    architecture: str
    gguf: Gguf
    defaults: Mapping[str, Any]
    """What transformers assumes for fields that config.json leaves out, where that differs from COMMON_DEFAULTS."""
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None
    window_fields: tuple[str, ...] = ()
    """The fields of config.json that transformers reads to decide on a sliding window."""
    heads_divide_width: bool = False
    """Its config insists that n_heads divides d_model, even when head_dim is given."""
    pre_tokenizer: str | None = None
    """transformers puts this one in place of whichever the folder's tokenizer.json has."""

    def can_express(self, config: LmConfig) -> bool:
        """Whether a model of this family can compute exactly what `config` describes."""
        if (self.qkv_bias, self.qk_norm) != (bool(config.qkv_bias), bool(config.qk_norm)):
            return False
        if config.sliding_window and not self.window_fields:
            return False
        if self.heads_divide_width and config.d_model % config.n_heads:
            return False
        has_experts = [config.has_experts(layer) for layer in range(config.n_layers)]
        if self.experts is None:
            return not any(has_experts)
        layers_fit = any(has_experts) if self.experts.dense_layers else all(has_experts)
        return layers_fit and (config.renormalises or self.experts.norm_topk_prob)


def has_llama3_rope(config: LmConfig) -> bool:
    return config.rope_scaling is not None and config.rope_scaling.original_seq_len is not None


COMMON_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False, "router_aux_loss_coef": 0.001}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN_WINDOW = ("sliding_window", "use_sliding_window", "layer_types", "max_window_layers")
_GGUF_LLAMA = Gguf("llama", interleaved_rope=True, qkv_bias=True, llama3_rope=True)

FAMILIES = {
    family.model_type: family
    for family in (
        Family(
            "llama",
            "LlamaForCausalLM",
            _GGUF_LLAMA,
            defaults={"max_position_embeddings": 2048},
            heads_divide_width=True,
        ),
        Family(
            "mistral",
            "MistralForCausalLM",
            _GGUF_LLAMA,
            defaults=_MISTRAL | {"sliding_window": 4096},
            window_fields=("sliding_window", "layer_types"),
        ),
        Family(
            "qwen2",
            "Qwen2ForCausalLM",
            Gguf("qwen2", qkv_bias=True, any_head_dim=False),
            defaults=_QWEN,
            qkv_bias=True,
            window_fields=_QWEN_WINDOW,
            pre_tokenizer="qwen2",
        ),
        Family(
            "qwen3",
            "Qwen3ForCausalLM",
            Gguf("qwen3"),
            defaults=_QWEN | {"head_dim": 128},
            qk_norm=True,
            window_fields=_QWEN_WINDOW,
        ),
        Family(
            "mixtral",
            "MixtralForCausalLM",
            _GGUF_LLAMA,
            defaults=_MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
            experts=Experts("block_sparse_moe", "w1", "w3", "w2", "num_local_experts", "intermediate_size"),
            window_fields=("sliding_window",),
        ),
        Family(
            "qwen3_moe",
            "Qwen3MoeForCausalLM",
            Gguf("qwen3moe"),
            defaults=_QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "decoder_sparse_step": 1},
            qk_norm=True,
            experts=Experts(
                "mlp",
                "gate_proj",
                "up_proj",
                "down_proj",
                "num_experts",
                "moe_intermediate_size",
                dense_layers=True,
                norm_topk_prob=True,
            ),
            window_fields=("sliding_window", "use_sliding_window"),
        ),
    )
}
"""By model_type. A model is saved as the first family that can express it."""

"""Writes a language model as a GGUF file, and refuses by name whatever llama.cpp would compute differently."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from ..checks import one_of, whole_number
from ..data.tokenizer import Tokenizer
from ..extras import install_line
from ..models.config import LmConfig
from ..models.transformer import Block, Transformer, rope_inv_freq
from ..nn import lora
from ..staging import staged
from . import destination, gguf_vocabulary
from .families import FAMILIES, Gguf, has_llama3_rope

try:
    import gguf
except ImportError:
    raise ValueError(f"Exporting needs the gguf package. Run: {install_line('gguf')}") from None

TYPES = ("q8_0", "f16")
BLOCK = 32
"""The block size of Q8_0: the numbers of a row that share one scale."""
WRITER = "rustingbrain"

_OUTER_NAMES = {"embedding.weight": "token_embd", "norm.weight": "output_norm", "head.weight": "output"}
_LAYER_NAMES = {
    "attention_norm.weight": ["attn_norm"],
    "attention.qkv.weight": ["attn_q", "attn_k", "attn_v"],
    "attention.qkv.bias": ["attn_q", "attn_k", "attn_v"],
    "attention.q_norm.weight": ["attn_q_norm"],
    "attention.k_norm.weight": ["attn_k_norm"],
    "attention.out.weight": ["attn_output"],
    "ffn_norm.weight": ["ffn_norm"],
    "ffn.gate_up.weight": ["ffn_gate", "ffn_up"],
    "ffn.down.weight": ["ffn_down"],
    "ffn.router": ["ffn_gate_inp"],
    "ffn.gate_up": ["ffn_gate_exps", "ffn_up_exps"],
    "ffn.down": ["ffn_down_exps"],
}


def check_destination(path: Path, overwrite: bool, replace_export: bool = True) -> None:
    """Without `overwrite` the file must be new or, with `replace_export`, one that was exported here."""
    destination.check_writable(path.parent)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name the file to write, such as {path / 'model.gguf'}.")
    if overwrite or not path.exists():
        return
    with path.open("rb") as file:
        start = file.read(256)
    if not (replace_export and start.startswith(b"GGUF") and WRITER.encode() in start):
        raise FileExistsError(f"{path} exists. Choose another name, or pass --overwrite (overwrite=True in Python).")


def write(
    path: Path, model: Transformer, tokenizer: Tokenizer, kind: str, context_length: int | None, overwrite: bool
) -> None:
    """One parameter at a time is copied from the model, with its adapter merged in."""
    one_of("type", kind, TYPES)
    model.refuse_if_quantized("exported")
    if model.block is not Block:
        _refuse("a block of your own", "it has no code for it")
    config = model.config
    if context_length is not None:
        config = replace(config, max_seq_len=whole_number("context_length", context_length, most=config.max_seq_len))
    architecture = _architecture(config)
    check_destination(path, overwrite)
    writer = gguf.GGUFWriter(None, architecture.name)
    writer.add_quantized_by(WRITER)
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_config(writer, config)
    gguf_vocabulary.add(writer, tokenizer, config.vocab_size)

    def tensors(weights: Iterator[tuple[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
        if has_llama3_rope(config):
            yield "rope_freqs.weight", rope_inv_freq(replace(config, rope_scaling=None)) / rope_inv_freq(config)
        for name, weight in weights:
            yield from _pieces(name, weight, config)

    # The header comes first and needs only shapes, which arrays without memory can give.
    shapes = ((name, np.broadcast_to(np.float32(0), p.shape)) for name, p in lora.base_parameters(model).items())
    for name, tensor in tensors(shapes):
        stored = _stored_type(name, tensor.shape, kind)
        n_bytes = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, stored))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), n_bytes, stored)
    with staged(path.parent, [path.name]) as staging:
        try:
            writer.write_header_to_file(staging / path.name)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in tensors(lora.merged_weights(model)):
                if architecture.interleaved_rope and name.split(".")[-2] in ("attn_q", "attn_k"):
                    tensor = _interleaved(tensor, config.heads.head_dim)
                writer.write_tensor_data(_encoded(name, tensor, kind))
        finally:
            writer.close()


def _refuse(what: str, reason: str) -> NoReturn:
    raise ValueError(f"llama.cpp cannot run a model with {what}: {reason}.")


def _architecture(config: LmConfig) -> Gguf:
    window = config.sliding_window
    if window and window < config.max_seq_len:
        _refuse(
            f"sliding_window={window}",
            f"it attends to the whole context. That is the same for up to {window} tokens, so export with "
            f"--context-length {window} (context_length= in Python)",
        )
    if config.n_experts and not all(map(config.has_experts, range(config.n_layers))):
        _refuse(f"moe_layers={config.moe_layers}", "it has experts in every layer or in none")
    if config.n_experts and not config.renormalises:
        _refuse("renormalise_gates=False, the default for experts_per_token=1", "it always renormalises")
    families = [
        family
        for family in FAMILIES.values()
        if family.qk_norm == bool(config.qk_norm)
        and bool(family.experts) == bool(config.n_experts)
        and family.gguf.can_run(config)
    ]
    if not families:
        features = {
            "qk_norm": config.qk_norm,
            "qkv_bias": config.qkv_bias,
            "a Llama 3 rope_scaling": has_llama3_rope(config),
        }
        _refuse(" and ".join(name for name, used in features.items() if used), "no architecture has them together")
    # llama.cpp's llama takes biases too, so it stands in where the model's own family cannot.
    own = [family for family in families if family.qkv_bias == bool(config.qkv_bias)]
    return (own or families)[0].gguf


def _add_config(writer: "gguf.GGUFWriter", config: LmConfig) -> None:
    heads = config.heads
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_seq_len)
    writer.add_embedding_length(config.d_model)
    writer.add_block_count(config.n_layers)
    writer.add_feed_forward_length(config.expert_hidden if config.n_experts else config.hidden)
    writer.add_head_count(heads.n_heads)
    writer.add_head_count_kv(heads.n_kv_heads)
    writer.add_key_length(heads.head_dim)
    writer.add_value_length(heads.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_dimension_count(heads.head_dim)
    writer.add_rope_freq_base(config.rope_base)
    if config.rope_scaling and not has_llama3_rope(config):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_scaling.factor)
    if config.n_experts:
        writer.add_expert_count(config.n_experts)
        writer.add_expert_used_count(config.experts_per_token)
        writer.add_expert_feed_forward_length(config.expert_hidden)


def _pieces(name: str, weight: np.ndarray, config: LmConfig) -> Iterator[tuple[str, np.ndarray]]:
    """Views of the tensors that hold one of our parameters."""
    if name in _OUTER_NAMES:
        yield f"{_OUTER_NAMES[name]}.weight", weight
        return
    _, layer, rest = name.split(".", 2)
    parts, heads = _LAYER_NAMES[rest], config.heads
    # Fused QKV splits at the heads' widths, and any other fused matrix into equal parts.
    cuts = [heads.q_width, heads.q_width + heads.kv_width] if rest.startswith("attention.qkv") else len(parts)
    for part, piece in zip(parts, np.split(weight, cuts, axis=max(weight.ndim - 2, 0)), strict=True):
        yield f"blk.{layer}.{part}.{'bias' if rest.endswith('bias') else 'weight'}", piece


def _interleaved(rows: np.ndarray, head_dim: int) -> np.ndarray:
    """Our RoPE pairs row i of a head with row i + head_dim / 2, and llama.cpp's llama pairs neighbours."""
    return rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _stored_type(name: str, shape: tuple[int, ...], kind: str) -> "gguf.GGMLQuantizationType":
    if len(shape) == 1 or "ffn_gate_inp" in name:
        return gguf.GGMLQuantizationType.F32
    return gguf.GGMLQuantizationType["F16" if shape[-1] % BLOCK else kind.upper()]


def _encoded(name: str, tensor: np.ndarray, kind: str) -> np.ndarray:
    tensor = np.ascontiguousarray(tensor, np.float32)
    largest = np.maximum(tensor.max(), -tensor.min())
    if not largest <= np.finfo(np.float16).max:
        raise ValueError(f"{name} holds {largest:g}, which float16 cannot. The model's training may have diverged.")
    return gguf.quantize(tensor, _stored_type(name, tensor.shape, kind))

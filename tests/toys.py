"""Models and batches small enough for the simulated GPU."""

from dataclasses import replace

import numpy as np

from rustingbrain.models.config import LmConfig, RopeScaling

DENSE = LmConfig(vocab_size=61, d_model=64, n_layers=2, n_heads=2, n_kv_heads=1, d_ff=72, max_seq_len=32)
MOE = replace(DENSE, n_experts=4, experts_per_token=2, expert_d_ff=24)


def batch(step, size=2, seq_len=16, vocab_size=DENSE.vocab_size):
    """Inputs and targets that count upwards from a random start, so that there is something to learn."""
    ids = (np.random.default_rng(step).integers(vocab_size, size=(size, 1)) + np.arange(seq_len + 1)) % vocab_size
    return ids[:, :-1], ids[:, 1:]


SCRIPTS = {
    "hindi": "नमस्ते दुनिया, यह हिन्दी में लिखा गया एक वाक्य है।",
    "chinese": "你好。这是一个用中文写的句子。",
    "arabic": "مرحبًا بالعالم، هذه جملة مكتوبة بالعربية.",
    "emoji": "👩‍👩‍👧‍👦 🇮🇳 ❤️ 👍🏽!",
    "spacing": "  two\t\ttabs \r\n\n\n , . n't <|endoftext|> end  ",
}


def with_lively_weights(lm):
    """At its starting scale a model is almost linear, and would hide a wrong attention or gate."""
    rng = np.random.default_rng(0)
    lm.load_state_dict({name: rng.normal(w.mean(), 0.15, w.shape) for name, w in lm.state_dict().items()})
    return lm


OPTIONS = {
    "dense": (DENSE, "llama"),
    "untied, wide heads": (replace(DENSE, tie_embeddings=False, head_dim=48, n_heads=4, n_kv_heads=2), "llama"),
    "linear rope": (replace(DENSE, rope_base=500.0, rope_scaling=RopeScaling(4.0)), "llama"),
    "llama 3 rope": (replace(DENSE, rope_scaling=RopeScaling(8.0, original_seq_len=16)), "llama"),
    "heads that do not divide": (replace(DENSE, n_heads=3, head_dim=10), "mistral"),
    "window": (replace(DENSE, sliding_window=5), "mistral"),
    "bias": (replace(DENSE, qkv_bias=True), "qwen2"),
    "bias, window": (replace(DENSE, qkv_bias=True, sliding_window=5, head_dim=16), "qwen2"),
    "qk norm": (replace(DENSE, qk_norm=True), "qwen3"),
    "qk norm, window": (replace(DENSE, qk_norm=True, sliding_window=5), "qwen3"),
    "moe": (MOE, "mixtral"),
    "moe, window": (replace(MOE, sliding_window=5), "mixtral"),
    "moe, qk norm": (replace(MOE, qk_norm=True, sliding_window=5), "qwen3_moe"),
    "moe, top 1, one layer": (replace(MOE, qk_norm=True, experts_per_token=1, moe_layers=(1,)), "qwen3_moe"),
    "moe, top 1": (replace(MOE, experts_per_token=1), "rustingbrain"),
    "moe, one layer": (replace(MOE, moe_layers=(0,)), "rustingbrain"),
    "bias, qk norm": (replace(DENSE, qkv_bias=True, qk_norm=True), "rustingbrain"),
}
"""Configs that use every option, each with the Hugging Face family that expresses it."""


def blobs():
    """150 rows of 5 inputs, in 3 classes that lie well apart."""
    y = np.arange(150) % 3
    return (np.random.default_rng(0).normal(0, 0.5, (150, 5)) + 2 * np.eye(3, 5)[y]).astype(np.float32), y

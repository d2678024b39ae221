"""Named shapes, each with the batch that it trains on. max_seq_len is the length trained on."""

from dataclasses import dataclass, replace

from ..checks import one_of
from .config import LmConfig


@dataclass(frozen=True)
class Preset:
    config: LmConfig
    batch_size: int


_SMALL = LmConfig(vocab_size=8192, d_model=384, n_layers=6, n_heads=6, n_kv_heads=2, d_ff=1024, max_seq_len=256)

PRESETS = {
    "tiny": Preset(
        LmConfig(vocab_size=1024, d_model=128, n_layers=4, n_heads=4, n_kv_heads=2, d_ff=384, max_seq_len=128), 16
    ),
    "small": Preset(_SMALL, 8),
    "base": Preset(
        LmConfig(vocab_size=32000, d_model=768, n_layers=16, n_heads=12, n_kv_heads=4, d_ff=1408, max_seq_len=1024), 8
    ),
    "moe": Preset(replace(_SMALL, n_experts=8, experts_per_token=2, expert_d_ff=512), 8),
}


def preset(name: str) -> Preset:
    return PRESETS[one_of("preset", name, PRESETS)]

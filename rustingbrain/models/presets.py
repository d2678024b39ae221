"""Named shapes, each with how it trains. max_seq_len is the length trained on, and the rate follows the width."""

from dataclasses import dataclass, replace

from ..checks import one_of
from .config import LmConfig


@dataclass(frozen=True)
class Preset:
    config: LmConfig
    batch_size: int
    optimizer: str | None = None
    """None is whichever reaches a loss sooner at the run's batch size."""


def _shape(vocab_size: int, d_model: int, n_layers: int, heads: tuple[int, int], d_ff: int, seq_len: int) -> LmConfig:
    return LmConfig(vocab_size, d_model, n_layers, *heads, d_ff, seq_len)


_SMALL = _shape(8192, 384, 6, (6, 2), 1024, 256)
_WIDE = _shape(49152, 1536, 24, (12, 4), 4096, 2048)

PRESETS = {
    "tiny": Preset(_shape(1024, 128, 4, (4, 2), 384, 128), 16),
    "small": Preset(_SMALL, 8),
    "base": Preset(_shape(32000, 768, 16, (12, 4), 1408, 1024), 32),
    "medium": Preset(_shape(49152, 1024, 28, (16, 4), 2816, 2048), 128),
    "large": Preset(_shape(49152, 2048, 21, (16, 4), 5632, 2048), 256),
    "xl": Preset(_shape(49152, 2048, 32, (16, 4), 5632, 2048), 256),
    "7b": Preset(replace(_shape(32000, 4096, 32, (32, 32), 11008, 4096), tie_embeddings=False), 256),
    "moe": Preset(replace(_SMALL, n_experts=8, experts_per_token=2, expert_d_ff=512), 8),
    "moe-large": Preset(replace(_WIDE, n_experts=32, experts_per_token=4, expert_d_ff=768), 256),
}


def preset(name: str) -> Preset:
    return PRESETS[one_of("preset", name, PRESETS)]

"""What is timed beside PyTorch."""

import random
from dataclasses import replace

from rustingbrain import LmConfig
from rustingbrain.diagnostics.workloads import SHAPES, Workload

BASE = SHAPES["base"].config


def drawn(seed):
    """Six awkward shapes that nothing was tuned to. Each has one fixed trait, and the rest is random."""
    rng = random.Random(seed)

    def draw(name, batch=None, seq=None, **fixed):
        n_kv_heads, head_dim = rng.randint(1, 3), rng.choice([32, 40, 48, 64, 80, 128])
        n_heads, seq = n_kv_heads * rng.randint(1, 3), seq or rng.randint(60, 500)
        sizes = dict(vocab_size=rng.randint(300, 9000), d_model=rng.randint(20, 80) * 8, d_ff=rng.randint(40, 200) * 8)
        sizes |= dict(n_layers=rng.randint(2, 6), n_heads=n_heads, n_kv_heads=n_kv_heads, head_dim=head_dim)
        return name, Workload(LmConfig(**sizes | fixed, max_seq_len=seq), batch or rng.randint(2, 6), seq)

    def odd(low, high):
        return rng.randrange(low | 1, high, 2)

    return dict(
        [
            draw("odd-widths", d_model=odd(150, 600), d_ff=odd(300, 1500)),
            draw("odd-length", seq=odd(100, 700)),
            draw("batch-1", batch=1),
            draw("seq-2048", batch=1, seq=2048),
            draw("32-experts", n_experts=32, experts_per_token=rng.randint(2, 4), expert_d_ff=rng.randint(8, 24) * 8),
            draw("vocab-50257", vocab_size=50257),
        ]
    )


_MOE = replace(BASE, n_layers=12, n_experts=16, experts_per_token=2, expert_d_ff=704)
_QWEN = LmConfig(151936, 896, 24, 14, 2, 4864, max_seq_len=1024, qkv_bias=True)
_QWEN3 = LmConfig(151936, 1024, 28, 16, 8, 3072, max_seq_len=2048, head_dim=128, qk_norm=True)

SMALL_BATCH_TOKENS = 4096
GPU_ROWS = {
    **{
        f"base-{b}x{t}": Workload(BASE, b, t)
        for b, t in [(1, 512), (1, 1024), (4, 512), (4, 1024), (8, 512), (32, 1024)]
    },
    "moe-16x1024": Workload(_MOE, 16, 1024),
    "qwen2.5-0.5b": Workload(_QWEN, 512, 1024, micro_batch_size=16),
    "qwen3-0.6b": Workload(_QWEN3, 8, 2048),
}


def toy(workload):
    """The same kind of model and step, small enough to rehearse with."""
    config = replace(workload.config, vocab_size=64, d_model=32, n_layers=1, n_heads=2, n_kv_heads=1, d_ff=32)
    if config.n_experts:
        config = replace(config, expert_d_ff=16)
    return Workload(config, min(workload.batch_size, 2), 16, workload.micro_batch_size and 1)

"""Models and batches small enough for the simulated GPU."""

from dataclasses import replace

import numpy as np

from rustingbrain.models.config import LmConfig

DENSE = LmConfig(vocab_size=61, d_model=64, n_layers=2, n_heads=2, n_kv_heads=1, d_ff=72, max_seq_len=32)
MOE = replace(DENSE, n_experts=4, experts_per_token=2, expert_d_ff=24)


def batch(step, size=2, seq_len=16, vocab_size=DENSE.vocab_size):
    """Inputs and targets that count upwards from a random start, so that there is something to learn."""
    ids = (np.random.default_rng(step).integers(vocab_size, size=(size, 1)) + np.arange(seq_len + 1)) % vocab_size
    return ids[:, :-1], ids[:, 1:]

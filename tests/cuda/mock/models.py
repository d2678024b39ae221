"""One small shape for all the tests here, so that they share their compiled kernels."""

import numpy as np

import rustingbrain as rb

SHAPE = dict(d_model=128, n_layers=2, n_heads=2, n_kv_heads=1, max_seq_len=128)


def model(backend="cuda", precision="auto", **changes):
    lm = rb.TransformerLm(rb.LmConfig(**dict(vocab_size=512) | SHAPE | changes), backend, precision)
    lm.tokenizer = rb.Tokenizer.byte()
    return lm


def batch(size=4, seq_len=128):
    """By default it has enough rows for the tuner to time its configs."""
    ids = np.random.default_rng(0).integers(256, size=(size, seq_len + 1))
    return ids[:, :-1], ids[:, 1:]

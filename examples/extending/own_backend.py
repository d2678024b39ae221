"""A backend of your own: the CPU's, with one kernel replaced and held to the parity cases.

python examples/extending/own_backend.py TEXT
"""

import sys

import numpy as np

import rustingbrain as rb


class MyBackend(type(rb.get_backend("cpu"))):
    calls = 0

    def swiglu(self, gate_up, row_scale=None):
        """`rb.Backend` documents each kernel. This one takes the sigmoid from a tanh."""
        self.calls += 1
        gate, up = np.split(self.widen(gate_up), 2, axis=1)
        y = gate * (1 + np.tanh(gate / 2)) / 2 * up
        return (y if row_scale is None else y * row_scale[:, None]).astype(gate_up.dtype)


def train(text, backend, steps=50):
    config = rb.LmConfig(vocab_size=512, d_model=64, n_layers=2, n_heads=2, max_seq_len=32)
    lm = rb.TransformerLm(config, backend, "float32")
    return lm.fit(text, steps, progress=False).losses, lm.generate("The", 20, temperature=0)


if __name__ == "__main__":
    passed = [outcome.passed for outcome in rb.check(MyBackend(), "float32")]
    print(f"{sum(passed)} of {len(passed)} parity cases passed")
    for backend in (MyBackend(), "cpu"):
        losses, sample = train(sys.argv[1], backend)
        print(f"loss {losses[-1]:.4f}: The{sample}")

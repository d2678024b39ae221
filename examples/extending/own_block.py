"""A block of your own, in the manner of GPT-2: LayerNorm and GELU, with no backward written by hand.

python examples/extending/own_block.py TEXT
"""

import sys

import rustingbrain as rb
from rustingbrain import nn, ops


class LayerNorm(nn.Module):
    def __init__(self, width):
        self.gain, self.bias = nn.Parameter((width,), mean=1.0), nn.Parameter((width,))

    def __call__(self, x):
        centred = x - x.mean(axis=-1, keepdims=True)
        variance = (centred * centred).mean(axis=-1, keepdims=True)
        return centred / ops.sqrt(variance + 1e-5) * self.gain + self.bias


class GeluBlock(nn.Module):
    def __init__(self, config, layer):
        width = config.d_model
        self.attention_norm, self.attention = LayerNorm(width), nn.Attention(width, config.heads)
        self.ffn_norm = LayerNorm(width)
        self.up, self.down = nn.Dense(width, 4 * width, bias=True), nn.Dense(4 * width, width, bias=True)

    def __call__(self, residual, branch, positions):
        """A block takes the last branch unadded, and hands on its own in the same way."""
        x = residual if branch is None else residual + branch
        x = x + self.attention(self.attention_norm(x), positions)
        return x, self.down(ops.gelu(self.up(self.ffn_norm(x))))


def main(text, steps=200):
    config = rb.LmConfig(vocab_size=512, d_model=64, n_layers=2, n_heads=2, max_seq_len=32)
    history = rb.TransformerLm(config, block=GeluBlock).fit(text, steps, out="gelu-model", overwrite=True)
    sample = rb.load("gelu-model", block=GeluBlock).generate("The", 40, temperature=0)  # a folder holds no code
    print(f"The{sample}")
    return history, sample


if __name__ == "__main__":
    main(sys.argv[1])

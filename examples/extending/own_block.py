"""A block of your own, in the manner of GPT-2: LayerNorm and GELU, written as array code that runs on every backend.

python examples/extending/own_block.py TEXT
"""

import math
import sys

import rustingbrain as rb
from rustingbrain import nn

EPS, STEEPNESS, CUBIC = 1e-5, math.sqrt(2 / math.pi), 0.044715


def _tanh(xp, x):
    return xp.tanh(STEEPNESS * (x + CUBIC * x * x * x))


def _gelu_backward(xp, dy, x):
    t = _tanh(xp, x)
    return dy * (1 + t + x * (1 - t * t) * STEEPNESS * (1 + 3 * CUBIC * x * x)) / 2


gelu = nn.op(lambda xp, x: x * (1 + _tanh(xp, x)) / 2, _gelu_backward)


def _mean(x):
    return x.sum(axis=1, keepdims=True) / x.shape[1]


def _standardised(xp, x):
    centred = x - _mean(x)
    scale = 1 / xp.sqrt(_mean(centred * centred) + EPS)
    return centred * scale, scale


def _layer_norm_backward(xp, dy, x, gain, bias):
    (z, scale), dz = _standardised(xp, x), dy * gain
    return (dz - _mean(dz) - z * _mean(dz * z)) * scale, (dy * z).sum(axis=0), dy.sum(axis=0)


layer_norm = nn.op(lambda xp, x, gain, bias: _standardised(xp, x)[0] * gain + bias, _layer_norm_backward)


class LayerNorm(nn.Module):
    def __init__(self, width):
        self.gain, self.bias = nn.Parameter((width,), mean=1.0), nn.Parameter((width,))

    def __call__(self, x):
        return layer_norm(x, self.gain, self.bias)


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
        return x, self.down(gelu(self.up(self.ffn_norm(x))))


def main(text, steps=200):
    config = rb.LmConfig(vocab_size=512, d_model=64, n_layers=2, n_heads=2, max_seq_len=32)
    history = rb.TransformerLm(config, block=GeluBlock).fit(text, steps, out="gelu-model", overwrite=True)
    sample = rb.load("gelu-model", block=GeluBlock).generate("The", 40, temperature=0)  # a folder holds no code
    print(f"The{sample}")
    return history, sample


if __name__ == "__main__":
    main(sys.argv[1])

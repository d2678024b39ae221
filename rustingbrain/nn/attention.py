"""Causal self-attention with rotary positions and a key/value cache."""

from dataclasses import dataclass, field

import numpy as np

from ..backends.operands import Array, Heads
from . import ops
from .layers import INIT_STD, Dense, RmsNorm
from .module import Module
from .tape import Pass
from .tensor import Tensor


def rope_table(inv_freq: np.ndarray, length: int) -> np.ndarray:
    """[length, head_dim]: the cosines, then the sines."""
    angles = np.arange(length)[:, None] * inv_freq
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


@dataclass
class KvCache:
    """Keys and values by attention layer, [batch, capacity, 2 * kv_width] each, allocated when first written."""

    batch: int
    capacity: int
    layers: dict["Attention", Array] = field(default_factory=dict)
    rows: slice = field(default_factory=lambda: slice(None))
    """The sequences that a pass works on."""

    def of(self, layer: "Attention", run: Pass) -> Array:
        if layer not in self.layers:
            self.layers[layer] = run.backend.zeros((self.batch, self.capacity, 2 * layer.heads.kv_width), run.dtype)
        return self.layers[layer][self.rows]


@dataclass(frozen=True)
class Positions:
    """How the rows of a pass form sequences."""

    seq_len: int
    indices: Array
    """int32 [rows]: each row's place in its sequence."""
    rope_table: Array
    targets: Array | None = None
    """int32 [rows] in training, where an ignored target marks padding."""
    cache: KvCache | None = None
    """With a cache, sequences either start at position 0 or add one row each to what it holds."""
    reach: Array | None = None
    """int32 [rows], where several examples share a sequence: how many of the following rows attend to each."""


class Attention(Module):
    """Grouped-query attention, with Q, K and V stored as one matrix."""

    replayable = True

    def __init__(
        self, width: int, heads: Heads, bias: bool = False, qk_norm_eps: float | None = None, out_std: float = INIT_STD
    ) -> None:
        self.heads = heads
        self.qkv = Dense(width, heads.width, bias)
        self.qkv.weight.parts = heads.q_width, heads.kv_width, heads.kv_width
        self.out = Dense(heads.q_width, width, std=out_std)
        self.q_norm = RmsNorm(heads.head_dim, qk_norm_eps) if qk_norm_eps else None
        self.k_norm = RmsNorm(heads.head_dim, qk_norm_eps) if qk_norm_eps else None

    def __call__(self, x: Tensor, positions: Positions) -> Tensor:
        backend, heads = x.run.backend, self.heads
        indices, table = positions.indices, positions.rope_table
        cache = positions.cache.of(self, x.run) if positions.cache else None
        decoding = cache is not None and positions.seq_len == 1

        # The projection's bias rides on RoPE's pass, unless the user has put another layer there.
        bias = self.qkv.bias if type(self.qkv) is Dense else None
        qkv = ops.dense(x, self.qkv.weight, adapter=self.qkv.adapter) if bias else self.qkv(x)
        if type(self.qkv) is not Dense:  # what follows works in place, and that layer's backward may read its result
            qkv = qkv.astype(x.run.dtype)
            qkv = qkv.moved(qkv.data.copy(), lambda dy: dy) if x.run.training else qkv
        if self.q_norm and self.k_norm:
            gains = self.q_norm.weight, self.k_norm.weight
            qkv = ops.norm_rope(qkv, heads, indices, table, bias, gains, self.q_norm.eps)
        elif bias:
            qkv = ops.norm_rope(qkv, heads, indices, table, bias, None, 0.0)
        elif decoding:
            backend.append_kv(qkv.data, indices, table, cache, heads)
            return self.out(Tensor(backend.cached_attention(qkv.data, indices, cache, heads), x.run))
        else:
            qkv = ops.rope(qkv, heads, indices, table)

        if cache is not None:
            backend.store_kv(qkv.data, indices, cache, heads)
        if decoding:
            return self.out(Tensor(backend.cached_attention(qkv.data, indices, cache, heads), x.run))
        return self.out(ops.attention(qkv, heads, positions.seq_len, positions.reach))

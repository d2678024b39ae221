"""Causal self-attention with rotary positions and a key/value cache."""

from dataclasses import dataclass, field

from ..backends.operands import Array, Heads
from . import ops
from .layers import INIT_STD, Dense, RmsNorm
from .module import Module
from .tape import Pass, Tensor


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
        heads, qkv = self.heads, self.qkv(x)
        backend, stored = x.run.backend, positions.cache.of(self, x.run) if positions.cache else None
        if self.q_norm and self.k_norm and positions.cache:
            backend.norm_heads(qkv.data, self.q_norm.weight.value, self.k_norm.weight.value, self.q_norm.eps, heads)
        elif self.q_norm and self.k_norm:
            q, k, v = ops.columns(qkv, [heads.q_width, heads.kv_width, heads.kv_width], heads.head_dim)
            qkv = ops.joined([self.q_norm(q)[1], self.k_norm(k)[1], v], len(x.data))
        if positions.cache and positions.seq_len == 1:
            backend.append_kv(qkv.data, positions.indices, positions.rope_table, stored, heads)
            return self.out(Tensor(backend.cached_attention(qkv.data, positions.indices, stored, heads), x.run))
        y = ops.attention(qkv, heads, positions.seq_len, positions.indices, positions.rope_table, positions.reach)
        if positions.cache:
            backend.store_kv(qkv.data, positions.indices, stored, heads)
        return self.out(y)

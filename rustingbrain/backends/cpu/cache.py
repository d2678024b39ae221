"""Attention for one new token a sequence. The cache is read as it lies, with no packing."""

from ..operands import Array, Heads
from .base import CpuBase
from .launch import kernel
from .loss import exponentials
from .simd import at, load, splat, store, sum_lanes
from .target import LANES


@kernel
def _attend(
    task: int,
    thread: int,
    qkv: Array,
    positions: Array,
    cache: Array,
    shape: tuple[int, int, int, int],
    y: Array,
    scratch: Array,
) -> None:
    n_heads, group, n, window = shape
    sequence, head = divmod(task, n_heads)
    first, stop = max(0, positions[sequence] + 1 - window), positions[sequence] + 1
    q, scores, column = at(qkv, sequence, head * n), at(scratch, thread), head // group * n
    for key in range(first, stop):
        dot = splat(0)
        for j in range(0, n, LANES):
            dot += load(q, j, n) * load(at(cache, sequence, key, column), j, n)
        scores[key - first] = sum_lanes(dot) * n**-0.5
    total = exponentials(scores, stop - first, scores)[0]
    for j in range(0, n, LANES):
        mixed = splat(0)
        for key in range(first, stop):
            mixed += load(at(cache, sequence, key, cache.shape[2] // 2 + column), j, n) * scores[key - first]
        store(at(y, sequence, head * n), j, n, mixed / total)


class CacheKernels(CpuBase):
    def cached_attention(self, qkv: Array, positions: Array, cache: Array, heads: Heads) -> Array:
        y, capacity = self.empty((len(qkv), heads.q_width), qkv.dtype), cache.shape[1]
        shape = heads.n_heads, heads.group, heads.head_dim, heads.window or capacity
        scratch = self._scratch(capacity)
        _attend(self.threads, len(qkv) * heads.n_heads, qkv, positions, cache, shape, y, scratch)
        return y

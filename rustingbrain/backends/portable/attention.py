"""Causal grouped-query attention.

Heads are held as [batch, kv head, seq, group, head_dim]. The queries that share a key head then form one matrix, and
keys and values are never repeated.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..operands import Array, Heads, accumulation_dtype
from .loss import softmax

if TYPE_CHECKING:
    from ..base import Backend

BLOCK = 128
"""Queries at a time, so that memory grows linearly with the sequence."""


def _by_head(x: Array, heads: Heads, seq_len: int) -> Array:
    return x.reshape(len(x) // seq_len, seq_len, heads.n_kv_heads, -1, heads.head_dim).transpose(0, 2, 1, 3, 4)


def _by_row(x: Array) -> Array:
    return x.transpose(0, 2, 1, 3, 4).reshape(x.shape[0] * x.shape[2], -1)


def _matrices(x: Array) -> Array:
    """[batch, kv head, seq * group, last axis]."""
    return x.reshape(*x.shape[:2], -1, x.shape[-1])


def _split(qkv: Array, heads: Heads, seq_len: int) -> tuple[Array, Array, Array]:
    q, k, v = qkv[:, : heads.q_width], qkv[:, heads.q_width : -heads.kv_width], qkv[:, -heads.kv_width :]
    return _by_head(q, heads, seq_len), _by_head(k, heads, seq_len), _by_head(v, heads, seq_len)


def _blocks(heads: Heads, seq_len: int) -> Iterator[tuple[slice, slice]]:
    """Each block of queries, and the keys that any of them sees."""
    for start in range(0, seq_len, BLOCK):
        stop = min(start + BLOCK, seq_len)
        yield slice(start, stop), slice(max(0, start + 1 - (heads.window or seq_len)), stop)


def attention(
    backend: "Backend", qkv: Array, heads: Heads, seq_len: int, reach: Array | None = None
) -> tuple[Array, Array]:
    """Causal softmax(q k.T / sqrt(head_dim)) v, [rows, q_width].

    Also returns the scores' logsumexp, wide [batch, n_heads, seq_len], for the backward. reach, int32 [rows], is
    for heads without a window: a key is seen by its own row and by so many of those that follow in its sequence.
    """
    xp = backend.xp
    q, k, v = _split(qkv, heads, seq_len)
    y, lse = xp.empty(q.shape, qkv.dtype), xp.empty(q.shape[:4], accumulation_dtype(qkv.dtype))
    for rows, keys in _blocks(heads, seq_len):
        distance = _distance(backend, rows, keys, reach, seq_len)
        y[:, :, rows], lse[:, :, rows] = _attend(backend, q[:, :, rows], k[:, :, keys], v[:, :, keys], distance, heads)
    lse = lse.transpose(0, 1, 3, 2).reshape(len(q), heads.n_heads, seq_len)
    return xp.ascontiguousarray(_by_row(y)), xp.ascontiguousarray(lse)


def attention_backward(
    backend: "Backend",
    dy: Array,
    qkv: Array,
    y: Array,
    lse: Array,
    heads: Heads,
    seq_len: int,
    reach: Array | None = None,
) -> Array:
    xp = backend.xp
    q, k, v = _split(qkv, heads, seq_len)
    dq, dk, dv = (xp.zeros(part.shape, lse.dtype) for part in (q, k, v))
    dy = _by_head(dy, heads, seq_len)
    mean_dweight = (backend.widen(dy) * backend.widen(_by_head(y, heads, seq_len))).sum(axis=-1, keepdims=True)
    lse = lse.reshape(*q.shape[:2], heads.group, seq_len, 1).transpose(0, 1, 3, 2, 4)
    for rows, keys in _blocks(heads, seq_len):
        distance = _distance(backend, rows, keys, reach, seq_len)
        weights = _matrices(xp.exp(_scores(backend, q[:, :, rows], k[:, :, keys], distance, heads) - lse[:, :, rows]))
        q_rows, dy_rows = _matrices(q[:, :, rows]), _matrices(dy[:, :, rows])
        dweights = backend.matmul(dy_rows, v[:, :, keys, 0].swapaxes(2, 3))
        dscores = weights * (dweights - _matrices(mean_dweight[:, :, rows])) * heads.head_dim**-0.5
        weights, dscores = weights.astype(qkv.dtype, copy=False), dscores.astype(qkv.dtype, copy=False)
        dv[:, :, keys, 0] += backend.matmul(weights.swapaxes(2, 3), dy_rows)
        dk[:, :, keys, 0] += backend.matmul(dscores.swapaxes(2, 3), q_rows)
        dq[:, :, rows] = backend.matmul(dscores, k[:, :, keys, 0]).reshape(dq[:, :, rows].shape)
    dqkv = xp.concatenate([_by_row(part) for part in (dq, dk, dv)], axis=1)
    return dqkv.astype(qkv.dtype, order="C", copy=False)


def cached_attention(backend: "Backend", qkv: Array, positions: Array, cache: Array, heads: Heads) -> Array:
    """Attention for one row a sequence, over the cache up to its position. Later entries are finite junk."""
    capacity, kv = cache.shape[1], cache.reshape(-1, 2 * heads.kv_width)
    k, v = _by_head(kv[:, : heads.kv_width], heads, capacity), _by_head(kv[:, heads.kv_width :], heads, capacity)
    distance = positions[:, None, None, None] - backend.xp.arange(capacity)
    y, _ = _attend(backend, _by_head(qkv[:, : heads.q_width], heads, 1), k, v, distance, heads)
    return _by_row(y).astype(qkv.dtype, order="C", copy=False)


def _distance(backend: "Backend", rows: slice, keys: slice, reach: Array | None, seq_len: int) -> Array:
    """How far each key lies back. One that does not reach a query counts as lying ahead of it."""
    distance = backend.xp.arange(rows.start, rows.stop)[:, None] - backend.xp.arange(keys.start, keys.stop)
    if reach is None:
        return distance
    return backend.xp.where(distance <= reach.reshape(-1, 1, 1, seq_len)[..., keys], distance, -1)


def _scores(backend: "Backend", q: Array, k: Array, distance: Array, heads: Heads) -> Array:
    """[batch, kv head, query, group, key]. distance [..., query, key] is how far each key lies back."""
    scores = backend.matmul(_matrices(q), k[:, :, :, 0].swapaxes(2, 3)).reshape(*q.shape[:4], -1)
    seen = (distance >= 0) if heads.window is None else (distance >= 0) & (distance < heads.window)
    return backend.xp.where(seen[..., None, :], scores * heads.head_dim**-0.5, scores.dtype.type(-np.inf))


def _attend(backend: "Backend", q: Array, k: Array, v: Array, distance: Array, heads: Heads) -> tuple[Array, Array]:
    weights, lse = softmax(backend.xp, _scores(backend, q, k, distance, heads))
    y = backend.matmul(_matrices(weights).astype(q.dtype, copy=False), v[:, :, :, 0])
    return y.reshape(q.shape), lse[..., 0]

"""What happens to queries, keys and values between their projection and attention."""

from ..base import Backend
from ..operands import Array, Heads


def rope(backend: Backend, qkv: Array, positions: Array, table: Array, heads: Heads, inverse: bool = False) -> None:
    half, rotated = heads.head_dim // 2, heads.q_width + heads.kv_width
    x = backend.widen(qkv[:, :rotated]).reshape(len(qkv), -1, heads.head_dim)
    angles = table[positions][:, None]
    cos, sin = angles[..., :half], angles[..., half:] * (-1 if inverse else 1)
    a, b = x[..., :half], x[..., half:]
    qkv[:, :rotated] = backend.xp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2).reshape(len(qkv), -1)


def norm_heads(backend: Backend, qkv: Array, q_gain: Array, k_gain: Array, eps: float, heads: Heads) -> None:
    for columns, gain in ((slice(heads.q_width), q_gain), (slice(heads.q_width, -heads.kv_width), k_gain)):
        by_head = backend.xp.ascontiguousarray(qkv[:, columns]).reshape(-1, heads.head_dim)
        qkv[:, columns] = backend.rms_norm(by_head, None, gain, eps)[1].reshape(len(qkv), -1)


def store_kv(backend: Backend, qkv: Array, positions: Array, cache: Array, heads: Heads) -> None:
    sequences = backend.xp.arange(len(qkv)) // (len(qkv) // len(cache))
    cache[sequences, positions] = qkv[:, heads.q_width :]

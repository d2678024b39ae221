"""What happens to queries, keys and values between their projection and attention."""

from typing import TYPE_CHECKING

from ..operands import Array, Heads, NormRope, NormRopeGradients

if TYPE_CHECKING:
    from ..base import Backend


def rope(backend: "Backend", qkv: Array, positions: Array, table: Array, heads: Heads, inverse: bool = False) -> None:
    """Rotates queries and keys in place, pairing column i of a head with i + head_dim / 2.

    table, wide [positions, head_dim], has cosines and then sines. The inverse rotation is the backward.
    """
    half, rotated = heads.head_dim // 2, heads.q_width + heads.kv_width
    x = backend.widen(qkv[:, :rotated]).reshape(len(qkv), -1, heads.head_dim)
    angles = table[positions][:, None]
    cos, sin = angles[..., :half], angles[..., half:] * (-1 if inverse else 1)
    a, b = x[..., :half], x[..., half:]
    qkv[:, :rotated] = backend.xp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2).reshape(len(qkv), -1)


def _query_and_key_columns(heads: Heads) -> tuple[slice, slice]:
    return slice(0, heads.q_width), slice(heads.q_width, heads.q_width + heads.kv_width)


def _one_head_a_row(backend: "Backend", x: Array, heads: Heads) -> Array:
    return backend.xp.ascontiguousarray(x).reshape(-1, heads.head_dim)


def norm_rope(backend: "Backend", qkv: Array, op: NormRope, keep: bool) -> Array | None:
    """Adds the bias, normalises query and key heads and applies `rope`, all in place.

    With a norm and `keep`, it returns what the backward needs: the queries and keys as the norm got them.
    """
    heads = op.heads
    if op.bias is not None:
        qkv[...] = backend.widen(qkv) + op.bias
    kept = qkv[:, : heads.q_width + heads.kv_width].copy() if op.gains and keep else None
    if op.gains:
        for columns, gain in zip(_query_and_key_columns(heads), op.gains, strict=True):
            x = _one_head_a_row(backend, qkv[:, columns], heads)
            qkv[:, columns] = backend.rms_norm(x, None, gain, op.eps)[1].reshape(len(qkv), -1)
    backend.rope(qkv, op.positions, op.table, heads)
    return kept


def norm_rope_backward(
    backend: "Backend", dqkv: Array, kept: Array | None, op: NormRope, gradients: NormRopeGradients
) -> None:
    """Overwrites dqkv with the gradient of the input."""
    dbias, *dgains = gradients
    backend.rope(dqkv, op.positions, op.table, op.heads, inverse=True)
    if op.gains and kept is not None:
        for columns, gain, dgain in zip(_query_and_key_columns(op.heads), op.gains, dgains, strict=True):
            x, dy = (_one_head_a_row(backend, array[:, columns], op.heads) for array in (kept, dqkv))
            scale = backend.rms_norm(x, None, gain, op.eps)[2]
            dqkv[:, columns] = backend.rms_norm_backward(dy, None, x, scale, gain, dgain).reshape(len(dqkv), -1)
    if dbias is not None:
        dbias += backend.widen(dqkv).sum(axis=0)


def store_kv(backend: "Backend", qkv: Array, positions: Array, cache: Array, heads: Heads) -> None:
    """Writes each row's keys and values to cache [batch, capacity, 2 * kv_width], at its position."""
    sequences = backend.xp.arange(len(qkv)) // (len(qkv) // len(cache))
    cache[sequences, positions] = qkv[:, heads.q_width :]

"""Bias, Q/K norm and RoPE in one pass each way.

A tile is some rows of one head, as two halves: RoPE pairs column i of the first with column i of the second.
Neighbouring programs take neighbouring heads, so that together they read whole rows.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr

from ..base import Backend
from ..operands import E5M2, Array, Float8, Heads, NormRope, NormRopeGradients, Scale
from ..overrides import runs
from .float8 import empty_float8, outputs, store_float8, to_float8
from .launch import TILE_ELEMENTS, TritonBackend, cdiv, load_float32, power_of_two
from .norm import rms_norm, rms_norm_backward
from .rope import rope

PROGRAMS_PER_MULTIPROCESSOR = 8
"""In the backward, where each program ends with atomic additions to the same few addresses."""


@triton.jit
def _halves(at, inside, HALF):
    return load_float32(at, inside), load_float32(at + HALF, inside)


@triton.jit
def _store_halves(at, inside, HALF, a, b):
    tl.store(at, a, inside)
    tl.store(at + HALF, b, inside)


@triton.jit
def _add_column_sums(at, exists, HALF, a, b):
    tl.atomic_add(at, tl.sum(a, 0, keep_dims=True), exists, sem="relaxed")
    tl.atomic_add(at + HALF, tl.sum(b, 0, keep_dims=True), exists, sem="relaxed")


@triton.jit
def _cos_sin(positions, table, row, n_rows, pair, inside, HALF):
    position = tl.load(positions + row, row < n_rows, other=0).to(tl.int64)
    return _halves(table + position * (2 * HALF) + pair, inside, HALF)


@triton.jit
def _gains(q_gain, k_gain, is_query, pair, HALF):
    q_first, q_second = _halves(q_gain + pair, pair < HALF, HALF)
    k_first, k_second = _halves(k_gain + pair, pair < HALF, HALF)
    return tl.where(is_query, q_first, k_first), tl.where(is_query, q_second, k_second)


@triton.jit
def _inverse_rms(a, b, eps, HALF):
    return tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + eps)


@triton.jit
def _norm_rope(
    qkv, bias, q_gain, k_gain, eps, positions, table, kept, n_rows,
    HEADS: constexpr, KV_HEADS: constexpr, COVERED: constexpr, HALF: constexpr, ROWS: constexpr, PAIRS: constexpr,
):  # fmt: skip
    head = tl.program_id(0) % COVERED
    row = (tl.program_id(0) // COVERED).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    column, inside = head * (2 * HALF) + pair, (row < n_rows) & (pair < HALF)
    at = qkv + row * ((HEADS + 2 * KV_HEADS) * 2 * HALF) + column
    a, b = _halves(at, inside, HALF)
    if bias is not None:
        bias_a, bias_b = _halves(bias + column, pair < HALF, HALF)
        a += bias_a
        b += bias_b
    if head < HEADS + KV_HEADS:
        if q_gain is not None:
            if kept is not None:
                _store_halves(kept + row * ((HEADS + KV_HEADS) * 2 * HALF) + column, inside, HALF, a, b)
            gain_a, gain_b = _gains(q_gain, k_gain, head < HEADS, pair, HALF)
            scale = _inverse_rms(a, b, eps, HALF)
            a *= scale * gain_a
            b *= scale * gain_b
        cos, sin = _cos_sin(positions, table, row, n_rows, pair, inside, HALF)
        a, b = a * cos - b * sin, b * cos + a * sin
    tl.debug_barrier()  # both halves are read, by whichever threads, before either is overwritten
    _store_halves(at, inside, HALF, a, b)


@triton.jit
def _norm_rope_backward(
    dqkv, kept, q_gain, k_gain, eps, positions, table, dbias, dq_gain, dk_gain, codes, transposed, slot, n_rows,
    IS_E5M2: constexpr,
    HEADS: constexpr, KV_HEADS: constexpr, COVERED: constexpr, HALF: constexpr, ROWS: constexpr, PAIRS: constexpr,
):  # fmt: skip
    """A program takes many tiles of its head, and adds to the parameters' gradients once at the end."""
    head = tl.program_id(0) % COVERED
    pair = tl.arange(0, PAIRS)[None, :]
    column = head * (2 * HALF) + pair
    width: constexpr = (HEADS + 2 * KV_HEADS) * 2 * HALF
    dbias_a, dbias_b = tl.zeros([ROWS, PAIRS], tl.float32), tl.zeros([ROWS, PAIRS], tl.float32)
    dgain_a, dgain_b = tl.zeros([ROWS, PAIRS], tl.float32), tl.zeros([ROWS, PAIRS], tl.float32)
    for start in range(tl.program_id(0) // COVERED * ROWS, n_rows, tl.num_programs(0) // COVERED * ROWS):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside = (row < n_rows) & (pair < HALF)
        at = dqkv + row * width + column
        da, db = _halves(at, inside, HALF)
        if head < HEADS + KV_HEADS:
            cos, sin = _cos_sin(positions, table, row, n_rows, pair, inside, HALF)
            da, db = da * cos + db * sin, db * cos - da * sin
            if q_gain is not None:
                a, b = _halves(kept + row * ((HEADS + KV_HEADS) * 2 * HALF) + column, inside, HALF)
                scale = _inverse_rms(a, b, eps, HALF)
                a *= scale
                b *= scale
                dgain_a += da * a
                dgain_b += db * b
                gain_a, gain_b = _gains(q_gain, k_gain, head < HEADS, pair, HALF)
                da *= gain_a
                db *= gain_b
                along = tl.sum(da * a + db * b, 1, keep_dims=True) / (2 * HALF)
                da = (da - a * along) * scale
                db = (db - b * along) * scale
            if codes is None:
                tl.debug_barrier()
                _store_halves(at, inside, HALF, da, db)
        if codes is not None:
            store_float8(da, codes, transposed, slot, row, column, pair < HALF, n_rows, width, IS_E5M2)
            store_float8(db, codes, transposed, slot, row, column + HALF, pair < HALF, n_rows, width, IS_E5M2)
        dbias_a += da
        dbias_b += db
    if dbias is not None:
        _add_column_sums(dbias + column, pair < HALF, HALF, dbias_a, dbias_b)
    is_query = column < HEADS * 2 * HALF
    is_key = (column >= HEADS * 2 * HALF) & (column < (HEADS + KV_HEADS) * 2 * HALF)
    if dq_gain is not None:
        _add_column_sums(dq_gain + pair, (pair < HALF) & is_query, HALF, dgain_a, dgain_b)
    if dk_gain is not None:
        _add_column_sums(dk_gain + pair, (pair < HALF) & is_key, HALF, dgain_a, dgain_b)


def _options(heads: Heads, qkv: Array, with_values: bool, min_rows: int = 1) -> dict[str, Any]:
    pairs = power_of_two(heads.head_dim // 2)
    rows = max(cdiv(TILE_ELEMENTS, 2 * pairs), min_rows)
    warps = min(rows * pairs * qkv.dtype.itemsize // (16 * 32), 8)  # a thread loads 16 bytes of each half
    covered = heads.n_heads + heads.n_kv_heads * (2 if with_values else 1)
    shape = dict(HEADS=heads.n_heads, KV_HEADS=heads.n_kv_heads, COVERED=covered, HALF=heads.head_dim // 2)
    return shape | dict(ROWS=rows, PAIRS=pairs, warps=warps)


def _norm_and_angles(op: NormRope) -> tuple[Any, ...]:
    """The kernels' parameters from q_gain to table."""
    return *(op.gains or (None, None)), float(op.eps), op.positions, op.table


def norm_rope(backend: TritonBackend, qkv: Array, op: NormRope, keep: bool) -> Array | None:
    if not runs(backend, rope, rms_norm):
        return Backend.norm_rope(backend, qkv, op, keep)
    rows, options = len(qkv), _options(op.heads, qkv, with_values=op.bias is not None)
    kept = backend.empty((rows, op.heads.q_width + op.heads.kv_width), qkv.dtype) if op.gains and keep else None
    grid = (cdiv(rows, options["ROWS"]) * options["COVERED"],)
    backend.launch(_norm_rope, grid, qkv, op.bias, *_norm_and_angles(op), kept, rows, **options)
    return kept


def norm_rope_backward(
    backend: TritonBackend, dqkv: Array, kept: Array | None, op: NormRope, gradients: NormRopeGradients
) -> None:
    if runs(backend, rope, rms_norm_backward):
        _launch_backward(backend, dqkv, kept, op, gradients, None)
    else:
        Backend.norm_rope_backward(backend, dqkv, kept, op, gradients)


def norm_rope_backward_float8(
    backend: TritonBackend, dqkv: Array, kept: Array | None, op: NormRope, gradients: NormRopeGradients, float8: Scale
) -> Float8:
    if not runs(backend, rope, rms_norm_backward, norm_rope_backward, to_float8):
        return Backend.norm_rope_backward_float8(backend, dqkv, kept, op, gradients, float8)
    result = empty_float8(backend, dqkv.shape, float8)
    _launch_backward(backend, dqkv, kept, op, gradients, result)
    return result


def _launch_backward(
    backend: TritonBackend, dqkv: Array, kept: Array, op: NormRope, gradients: NormRopeGradients, result: Float8 | None
) -> None:
    dbias, *_ = gradients
    with_values = dbias is not None or result is not None
    rows, options = len(dqkv), _options(op.heads, dqkv, with_values, min_rows=32 if result else 1)
    options["IS_E5M2"] = result is not None and result.scale.dtype == E5M2
    programs = PROGRAMS_PER_MULTIPROCESSOR * backend.device.card.multiprocessors
    programs_per_head = min(cdiv(rows, options["ROWS"]), cdiv(programs, options["COVERED"]))
    float8 = outputs(result) if result else (None, None, None)
    grid = (programs_per_head * options["COVERED"],)
    backend.launch(_norm_rope_backward, grid, dqkv, kept, *_norm_and_angles(op), *gradients, *float8, rows, **options)

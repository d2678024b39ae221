"""FP8: the kernels that write an operand's codes in both layouts, and the update of their scales.

A tile has at least 32 rows, so that its part of each transposed row fills a 32-byte sector. The kernels see a scale's
slot as int32: floats that are not negative sort as their bits do, and a NaN sorts above them all.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language import constexpr

from ..base import Backend
from ..operands import E5M2, FLOAT8_MULTIPLE, FLOAT32, Array, Float8, Scale, Slot
from ..overrides import runs
from ..portable import float8 as portable
from .elementwise import gate_up_sigmoid, swiglu, swiglu_backward, swiglu_gradients
from .launch import TritonBackend, cdiv, load_float32, my_tile
from .norm import rms_norm, rms_norm_backward

SQUARE_TILE = dict(ROWS=64, BLOCK=64, warps=8)
NORM_TILE = dict(ROWS=32, BLOCK=128, warps=8)
MULTIPLE = constexpr(FLOAT8_MULTIPLE)
SCALE, AMAX, RECENT_AMAX, HEADROOM = (constexpr(place.value) for place in Slot)
FADE = constexpr(portable.FADE)
SMALLEST_SCALE, LARGEST_SCALE = constexpr(portable.SMALLEST_SCALE), constexpr(portable.LARGEST_SCALE)


@triton.jit
def store_float8(values, codes, transposed, slot, row, column, exists, n_rows, WIDTH, IS_E5M2: constexpr):
    """`exists` says which of the tile's columns do."""
    inside = (row < n_rows) & exists
    values = tl.where(inside, values.to(tl.bfloat16).to(tl.float32), 0.0)
    inverse = (0x7F000000 - tl.load(slot + SCALE)).to(tl.float32, bitcast=True)  # exact, for a power of two
    bits = (values * inverse).to(tl.float8e5 if IS_E5M2 else tl.float8e4nv).to(tl.int8, bitcast=True)
    tl.store(codes + row * WIDTH + column, bits, inside)
    padded_rows = (n_rows + (MULTIPLE - 1)) // MULTIPLE * MULTIPLE
    tl.store(transposed + column.to(tl.int64) * padded_rows + row, bits, (row < padded_rows) & exists)
    tl.atomic_max(slot + AMAX, tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF), sem="relaxed")


@triton.jit
def _to_float8(
    x, codes, transposed, slot, n_rows, IS_E5M2: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr
):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    values = load_float32(x + row * WIDTH + column, inside)
    store_float8(values, codes, transposed, slot, row, column, column < WIDTH, n_rows, WIDTH, IS_E5M2)


@triton.jit
def _swiglu_float8(
    gate_up, codes, transposed, slot, n_rows, IS_E5M2: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr
):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    gate, up, opening = gate_up_sigmoid(gate_up + row * (2 * WIDTH) + column, inside, WIDTH)
    store_float8(gate * opening * up, codes, transposed, slot, row, column, column < WIDTH, n_rows, WIDTH, IS_E5M2)


@triton.jit
def _swiglu_backward_float8(
    dy, gate_up, codes, transposed, slot, n_rows,
    IS_E5M2: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr,
):  # fmt: skip
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    gate, up, opening = gate_up_sigmoid(gate_up + row * (2 * WIDTH) + column, inside, WIDTH)
    dgate, dup = swiglu_gradients(load_float32(dy + row * WIDTH + column, inside), gate, up, opening)
    store_float8(dgate, codes, transposed, slot, row, column, column < WIDTH, n_rows, 2 * WIDTH, IS_E5M2)
    store_float8(dup, codes, transposed, slot, row, WIDTH + column, column < WIDTH, n_rows, 2 * WIDTH, IS_E5M2)


@triton.jit
def _rms_norm_float8(
    x, branch, gain, total, scale, eps, codes, transposed, slot, n_rows,
    IS_E5M2: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr,
):  # fmt: skip
    """So many whole rows do not fit in registers. The second pass over them finds them in the cache."""
    row, first_columns, _ = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    squares = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + first_columns
        inside, at = (row < n_rows) & (column < WIDTH), row * WIDTH + column
        values = load_float32(x + at, inside)
        if branch is not None:
            stored = (values + load_float32(branch + at, inside)).to(total.dtype.element_ty)
            tl.store(total + at, stored, inside)
            values = stored.to(tl.float32)
        squares += values * values
    row_scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + eps)
    tl.store(scale + row, row_scale, row < n_rows)
    tl.debug_barrier()  # a thread may read what another has stored
    for start in range(0, WIDTH, BLOCK):
        column = start + first_columns
        values = load_float32(total + row * WIDTH + column, (row < n_rows) & (column < WIDTH))
        y = values * row_scale * load_float32(gain + column, column < WIDTH)
        store_float8(y, codes, transposed, slot, row, column, column < WIDTH, n_rows, WIDTH, IS_E5M2)


@triton.jit
def _rms_norm_backward_float8(
    dy, dtotal, total, scale, gain, dx, dgain, codes, transposed, slot, n_rows,
    IS_E5M2: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr,
):  # fmt: skip
    row, first_columns, _ = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    row_scale = load_float32(scale + row, row < n_rows)
    products = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + first_columns
        inside, at = (row < n_rows) & (column < WIDTH), row * WIDTH + column
        dgains = load_float32(dy + at, inside) * load_float32(total + at, inside) * row_scale
        products += dgains * load_float32(gain + column, column < WIDTH)
        if dgain is not None:
            tl.atomic_add(dgain + column, tl.sum(dgains, 0, keep_dims=True), column < WIDTH, sem="relaxed")
    along = tl.sum(products, 1, keep_dims=True) / WIDTH
    for start in range(0, WIDTH, BLOCK):
        column = start + first_columns
        inside, at = (row < n_rows) & (column < WIDTH), row * WIDTH + column
        dunit = load_float32(dy + at, inside) * load_float32(gain + column, column < WIDTH)
        result = (dunit - load_float32(total + at, inside) * row_scale * along) * row_scale
        if dtotal is not None:
            result += load_float32(dtotal + at, inside)
        tl.store(dx + at, result, inside)
        store_float8(result, codes, transposed, slot, row, column, column < WIDTH, n_rows, WIDTH, IS_E5M2)


@triton.jit
def _update_scales(slots, n_slots, BLOCK: constexpr):
    number = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, inside = slots + 4 * number, number < n_slots
    amax = load_float32(slot + AMAX, inside)
    recent = tl.maximum(load_float32(slot + RECENT_AMAX, inside) * FADE, tl.where(amax < float("inf"), amax, 0.0))
    least = tl.minimum(tl.maximum(recent * load_float32(slot + HEADROOM, inside), SMALLEST_SCALE), LARGEST_SCALE)
    power_of_two = ((least.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    tl.debug_barrier()
    tl.store(slot + SCALE, power_of_two, inside & (recent > 0))
    tl.store(slot + RECENT_AMAX, recent, inside)
    tl.store(slot + AMAX, 0.0, inside)


def empty_float8(backend: TritonBackend, shape: tuple[int, ...], scale: Scale) -> Float8:
    rows, width = shape
    padded_rows = cdiv(rows, FLOAT8_MULTIPLE) * FLOAT8_MULTIPLE
    return Float8(backend.empty((rows, width), np.int8), scale, backend.empty((width, padded_rows), np.int8))


def outputs(y: Float8) -> tuple[Array, Array, Array]:
    """What a kernel hands on to `store_float8`."""
    return y.codes, y.transposed, y.scale.slot.view(np.int32)


def _launch_squares(backend: TritonBackend, kernel: Any, shape: tuple[int, int], y: Float8, *inputs: Array) -> Float8:
    backend.launch_tiles(kernel, shape, *inputs, *outputs(y), IS_E5M2=y.scale.dtype == E5M2, **SQUARE_TILE)
    return y


def _launch_norm(backend: TritonBackend, kernel: Any, y: Float8, *arguments: Any) -> None:
    rows, width = y.codes.shape
    options = dict(IS_E5M2=y.scale.dtype == E5M2, WIDTH=width, **NORM_TILE)
    backend.launch(kernel, (cdiv(rows, NORM_TILE["ROWS"]),), *arguments, *outputs(y), rows, **options)


def to_float8(backend: TritonBackend, x: Array, scale: Scale) -> Float8:
    return _launch_squares(backend, _to_float8, x.shape, empty_float8(backend, x.shape, scale), x)


def swiglu_float8(backend: TritonBackend, gate_up: Array, float8: Scale) -> Float8:
    if not runs(backend, swiglu, to_float8):
        return Backend.swiglu_float8(backend, gate_up, float8)
    shape = len(gate_up), gate_up.shape[1] // 2
    return _launch_squares(backend, _swiglu_float8, shape, empty_float8(backend, shape, float8), gate_up)


def swiglu_backward_float8(backend: TritonBackend, dy: Array, gate_up: Array, float8: Scale) -> Float8:
    if not runs(backend, swiglu_backward, to_float8):
        return Backend.swiglu_backward_float8(backend, dy, gate_up, float8)
    dgate_up = empty_float8(backend, gate_up.shape, float8)
    return _launch_squares(backend, _swiglu_backward_float8, dy.shape, dgate_up, dy, gate_up)


def rms_norm_float8(
    backend: TritonBackend, x: Array, branch: Array | None, gain: Array, eps: float, float8: Scale
) -> tuple[Array, Float8, Array]:
    if not runs(backend, rms_norm, to_float8):
        return Backend.rms_norm_float8(backend, x, branch, gain, eps, float8)
    total = x if branch is None else backend.empty(x.shape, x.dtype)
    y, scale = empty_float8(backend, x.shape, float8), backend.empty((len(x),), FLOAT32)
    _launch_norm(backend, _rms_norm_float8, y, x, branch, gain, total, scale, float(eps))
    return total, y, scale


def rms_norm_backward_float8(
    backend: TritonBackend,
    dy: Array,
    dtotal: Array | None,
    total: Array,
    scale: Array,
    gain: Array,
    dgain: Array | None,
    float8: Scale,
) -> tuple[Array, Float8]:
    if not runs(backend, rms_norm_backward, to_float8):
        return Backend.rms_norm_backward_float8(backend, dy, dtotal, total, scale, gain, dgain, float8)
    dx, dbranch = backend.empty(total.shape, total.dtype), empty_float8(backend, total.shape, float8)
    _launch_norm(backend, _rms_norm_backward_float8, dbranch, dy, dtotal, total, scale, gain, dx, dgain)
    return dx, dbranch


def update_scales(backend: TritonBackend, slots: Array) -> None:
    backend.launch(_update_scales, (cdiv(len(slots), 128),), slots, len(slots), BLOCK=128)

"""Addition, SwiGLU and dropout."""

from functools import partial

import triton
import triton.language as tl
from triton.language import constexpr

from ..base import NumpyBackend
from ..operands import FLOAT32, Array
from ..portable.elementwise import DROPOUT_BITS, dropout_threshold
from .launch import TILE_ELEMENTS, TritonBackend, cdiv, load_float32, my_tile, row_tile
from .tuner import Sample, random_array

UNUSED_BITS = constexpr(32 - DROPOUT_BITS)


@triton.jit
def _add(a, b, y, n_rows, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    at = row * WIDTH + column
    tl.store(y + at, load_float32(a + at, inside) + load_float32(b + at, inside), inside)


@triton.jit
def sigmoid(z):
    return 1 / (1 + tl.exp(tl.where(z < -80, 80.0, -z)))  # exp(80) is finite


@triton.jit
def one_minus_exp(x):
    """For x <= 0. Near zero the subtraction would lose most digits, so a series stands in."""
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))


@triton.jit
def gate_up_sigmoid(gates, inside, WIDTH):
    gate = load_float32(gates, inside)
    return gate, load_float32(gates + WIDTH, inside), sigmoid(gate)


@triton.jit
def swiglu_gradients(dy, gate, up, opening):
    silu = gate * opening
    return dy * up * (opening + silu * (1 - opening)), dy * silu


@triton.jit
def _swiglu(gate_up, row_scale, y, n_rows, SPAN: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    """A program walks along SPAN columns: one BLOCK, or whole rows."""
    row, first_columns, _ = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    for start in range(0, SPAN, BLOCK):
        column = start + first_columns
        inside = (row < n_rows) & (column < WIDTH)
        gate, up, opening = gate_up_sigmoid(gate_up + row * (2 * WIDTH) + column, inside, WIDTH)
        result = gate * opening * up
        if row_scale is not None:
            result *= load_float32(row_scale + row, row < n_rows)
        tl.store(y + row * WIDTH + column, result, inside)


@triton.jit
def _swiglu_backward(
    dy, gate_up, row_scale, dgate_up, drow_scale, n_rows, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr
):
    """A program walks along whole rows, because the gradient of a row's scale sums over them."""
    row, first_columns, _ = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    dscale = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + first_columns
        inside, at = (row < n_rows) & (column < WIDTH), row * (2 * WIDTH) + column
        gate, up, opening = gate_up_sigmoid(gate_up + at, inside, WIDTH)
        upstream = load_float32(dy + row * WIDTH + column, inside)
        if row_scale is not None:
            dscale += upstream * gate * opening * up
            upstream *= load_float32(row_scale + row, row < n_rows)
        dgate, dup = swiglu_gradients(upstream, gate, up, opening)
        tl.store(dgate_up + at, dgate, inside)
        tl.store(dgate_up + at + WIDTH, dup, inside)
    if row_scale is not None:
        tl.store(drow_scale + row, tl.sum(dscale, 1, keep_dims=True), row < n_rows)


@triton.jit
def mix(h):
    """The portable `mix`, on uint32."""
    h = (h ^ (h >> 16)) * 0x85EBCA6B
    h = (h ^ (h >> 13)) * 0xC2B2AE35
    return h ^ (h >> 16)


@triton.jit
def _dropout(x, y, key, site, first_row, threshold, gain, n_rows, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    row_key = mix(mix((tl.load(key) ^ site).to(tl.uint32)) ^ (first_row + row).to(tl.uint32))
    kept = (mix(row_key ^ column.to(tl.uint32)) >> UNUSED_BITS).to(tl.int32) >= threshold
    at = row * WIDTH + column
    tl.store(y + at, tl.where(kept, load_float32(x + at, inside) * gain, 0.0), inside)


def add(backend: TritonBackend, a: Array, b: Array) -> Array:
    y = backend.empty(a.shape, a.dtype)
    backend.launch_tiles(_add, (len(a), a.size // len(a)), a, b, y)
    return y


def swiglu(backend: TritonBackend, gate_up: Array, row_scale: Array | None = None) -> Array:
    width, dtype = gate_up.shape[1] // 2, gate_up.dtype

    def run(block: int, span: int, gate_up: Array, row_scale: Array | None) -> Array:
        rows, tile = len(gate_up), row_tile(width, block)
        y = backend.empty((rows, width), dtype)
        grid = cdiv(rows, tile["ROWS"]), cdiv(width, span)
        backend.launch(_swiglu, grid, gate_up, row_scale, y, rows, SPAN=span, **tile)
        return y

    if width <= TILE_ELEMENTS:
        return run(width, width, gate_up, row_scale)

    def sample() -> Sample:
        arguments = random_array(dtype, 5, 2 * width), None if row_scale is None else random_array(FLOAT32, 5)
        return Sample(arguments, (NumpyBackend().swiglu(*arguments),))

    # On an H200, one tile a program ran at 40% of the backward's speed at a width of 3,072, which it does not divide.
    configs = {
        "whole rows": partial(run, TILE_ELEMENTS, width),
        "whole rows, 512 at a time": partial(run, 512, width),
        "one tile": partial(run, TILE_ELEMENTS, TILE_ELEMENTS),
    }
    name = f"swiglu, {dtype}, width {width}"
    return backend.tuner.choose(name, len(gate_up), configs, sample, lambda: (gate_up, row_scale))(gate_up, row_scale)


def swiglu_backward(
    backend: TritonBackend, dy: Array, gate_up: Array, row_scale: Array | None
) -> tuple[Array, Array | None]:
    rows, tile = len(dy), row_tile(dy.shape[1])
    gradients = backend.empty(gate_up.shape, dy.dtype), None if row_scale is None else backend.empty((rows,), FLOAT32)
    backend.launch(_swiglu_backward, (cdiv(rows, tile["ROWS"]),), dy, gate_up, row_scale, *gradients, rows, **tile)
    return gradients


def dropout(backend: TritonBackend, x: Array, rate: float, key: Array, site: int, first_row: int) -> Array:
    y = backend.empty(x.shape, x.dtype)
    backend.launch_tiles(_dropout, x.shape, x, y, key, site, first_row, dropout_threshold(rate), 1 / (1 - rate))
    return y

"""Residual addition with RMSNorm. A tile holds whole rows, so each array is read or written once."""

from functools import partial

import triton
import triton.language as tl
from triton.language import constexpr

from ..base import NumpyBackend
from ..operands import FLOAT32, Array
from .launch import TritonBackend, cdiv, load_float32, my_tile, row_tile
from .tuner import Sample, random_array

PROGRAMS_PER_MULTIPROCESSOR = (8, 16, 4)
"""For the backward. More programs keep more loads in flight, and make more atomic additions."""


@triton.jit
def _rms_norm(x, branch, gain, total, y, scale, eps, n_rows, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    at = row * WIDTH + column
    values = load_float32(x + at, inside)
    if branch is not None:
        stored = (values + load_float32(branch + at, inside)).to(total.dtype.element_ty)
        tl.store(total + at, stored, inside)
        values = stored.to(tl.float32)
    row_scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(scale + row, row_scale, row < n_rows)
    tl.store(y + at, values * row_scale * load_float32(gain + column, column < WIDTH), inside)


@triton.jit
def _rms_norm_backward(
    dy, dtotal, total, scale, gain, dgain, dx, n_rows, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr
):
    """A program takes many tiles, and adds to the gain's gradient once at the end."""
    column = tl.arange(0, BLOCK)[None, :]
    dgains = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(tl.program_id(0) * ROWS, n_rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside, at = (row < n_rows) & (column < WIDTH), row * WIDTH + column
        row_scale = load_float32(scale + row, row < n_rows)
        upstream, unit = load_float32(dy + at, inside), load_float32(total + at, inside) * row_scale
        if dtotal is not None:  # before the sum, whose barrier the load could not pass
            passed_by = load_float32(dtotal + at, inside)
        dgains += upstream * unit
        dunit = upstream * load_float32(gain + column, column < WIDTH)
        result = (dunit - unit * (tl.sum(dunit * unit, 1, keep_dims=True) / WIDTH)) * row_scale
        if dtotal is not None:
            result += passed_by
        tl.store(dx + at, result, inside)
    if dgain is not None:
        tl.atomic_add(dgain + column, tl.sum(dgains, 0, keep_dims=True), column < WIDTH, sem="relaxed")


def rms_norm(
    backend: TritonBackend, x: Array, branch: Array | None, gain: Array, eps: float
) -> tuple[Array, Array, Array]:
    total = None if branch is None else backend.empty(x.shape, x.dtype)
    y, scale, width = backend.empty(x.shape, x.dtype), backend.empty((len(x),), FLOAT32), x.shape[1]
    backend.launch_tiles(_rms_norm, x.shape, x, branch, gain, total, y, scale, float(eps), **row_tile(width, width))
    return x if total is None else total, y, scale


def rms_norm_backward(
    backend: TritonBackend,
    dy: Array,
    dtotal: Array | None,
    total: Array,
    scale: Array,
    gain: Array,
    dgain: Array | None,
) -> Array:
    (rows, width), dtype = total.shape, total.dtype

    def run(programs_each: int, dy: Array, *operands: Array | None) -> Array:
        dx, tile = backend.empty(dy.shape, dtype), row_tile(width, width)
        programs = min(cdiv(len(dy), tile["ROWS"]), programs_each * backend.device.card.multiprocessors)
        backend.launch(_rms_norm_backward, (programs,), dy, *operands, dx, len(dy), **tile)
        return dx

    def sample() -> Sample:
        x, gain = random_array(dtype, 2, 37, width), random_array(FLOAT32, width)
        arguments = x[0], None if dtotal is None else x[1], x[1], random_array(FLOAT32, 37), gain
        wanted = NumpyBackend().rms_norm_backward(*arguments, None)
        return Sample((*arguments, None if dgain is None else gain), (wanted,))

    def timed() -> tuple[Array | None, ...]:
        return dy, dtotal, total, scale, gain, None if dgain is None else backend.zeros((width,))

    configs = {f"{n} programs an SM": partial(run, n) for n in PROGRAMS_PER_MULTIPROCESSOR}
    best = backend.tuner.choose(f"rms_norm_backward, {dtype}, width {width}", rows, configs, sample, timed)
    return best(dy, dtotal, total, scale, gain, dgain)

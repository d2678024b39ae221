"""Gradient clipping and the optimisers. An update also writes the 16-bit weights and resets the gradient."""

import math
from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr

from ..operands import FLOAT32, Array, Control, Flat, Status
from ..portable import update as portable
from .elementwise import mix, one_minus_exp
from .launch import TritonBackend, cdiv, load_float32

BLOCK = constexpr(2048)
WARPS = 8
PARTIAL_SUMS = constexpr(1024)
CLIP_EPS = constexpr(portable.CLIP_EPS)
NAN_BITS = constexpr(portable.NAN_BITS << 16)
LEARNING_RATE, GRADIENT_SCALE = constexpr(Control.LEARNING_RATE.value), constexpr(Control.GRADIENT_SCALE.value)
NORM, FACTOR, UPDATES = constexpr(Status.NORM.value), constexpr(Status.FACTOR.value), constexpr(Status.UPDATES.value)
SKIPPED, SKIPPED_IN_A_ROW = constexpr(Status.SKIPPED.value), constexpr(Status.SKIPPED_IN_A_ROW.value)


@triton.jit
def block(number, SIZE):
    at = tl.cast(number, tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return at, at < SIZE


@triton.jit
def _sum_squares(gradients, partial_sums, n_blocks, SIZE: constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for number in range(tl.program_id(0), n_blocks, tl.num_programs(0)):
        at, inside = block(number, SIZE)
        gradient = load_float32(gradients + at, inside)
        total += gradient * gradient
    tl.store(partial_sums + tl.program_id(0), tl.sum(total))


@triton.jit
def _record_norm(partial_sums, controls, status, n_sums, max_norm):
    at, scale = tl.arange(0, PARTIAL_SUMS), tl.load(controls + GRADIENT_SCALE)
    norm = tl.sqrt(tl.sum(load_float32(partial_sums + at, at < n_sums))) * scale
    good = norm < float("inf")
    tl.store(status + NORM, norm)
    tl.store(status + FACTOR, tl.where(good, scale * tl.minimum(1.0, max_norm / (norm + CLIP_EPS)), 0.0))
    tl.store(status + UPDATES, tl.load(status + UPDATES) + tl.where(good, 1.0, 0.0))
    tl.store(status + SKIPPED, tl.load(status + SKIPPED) + tl.where(good, 0.0, 1.0))
    tl.store(status + SKIPPED_IN_A_ROW, tl.where(good, 0.0, tl.load(status + SKIPPED_IN_A_ROW) + 1))


@triton.jit
def descend(values, rounded, at, inside, value, direction, controls, decay, n_decayed):
    value -= tl.load(controls + LEARNING_RATE) * (direction + tl.where(at < n_decayed, decay, 0.0) * value)
    tl.store(values + at, value, inside)
    if rounded is not None:
        tl.store(rounded + at, value, inside)


@triton.jit
def reset(gradients, at, inside):
    tl.debug_barrier()  # the thread that zeroes an element need not be the one that read it
    tl.store(gradients + at, 0.0, inside)


@triton.jit
def _reset_accumulated(accumulated, at, inside, KEPT):
    """`accumulated` is the gradient from element KEPT on."""
    if accumulated is not None:
        reset(accumulated, at - KEPT, inside & (at >= KEPT))


@triton.jit
def store_moment(moments, at, inside, value, status, first, SHIFT: constexpr):
    """In bfloat16, with the portable `rounded_randomly`."""
    if moments.dtype.element_ty == tl.bfloat16:
        noise = mix(mix(tl.load(status + UPDATES).to(tl.uint32)) ^ (first + at).to(tl.uint32)) >> SHIFT & 0xFFFF
        value = ((value.to(tl.uint32, bitcast=True) + noise) >> 16 << 16).to(tl.float32, bitcast=True)
    tl.store(moments + at, value, inside)


@triton.jit
def _sgd(
    values, gradients, accumulated, rounded, controls, status, decay, n_decayed, first, velocity, momentum,
    SIZE: constexpr, KEPT: constexpr,
):  # fmt: skip
    at, inside = block(tl.program_id(0), SIZE)
    if tl.load(status + SKIPPED_IN_A_ROW) == 0:
        value = load_float32(values + at, inside)
        direction = load_float32(gradients + at, inside) * tl.load(status + FACTOR)
        if velocity is not None:
            direction += momentum * load_float32(velocity + at, inside)
            store_moment(velocity, at, inside, direction, status, first, 0)
        descend(values, rounded, at, inside, value, direction, controls, decay, n_decayed)
    _reset_accumulated(accumulated, at, inside, KEPT)


@triton.jit
def _adamw(
    values, gradients, accumulated, rounded, controls, status, decay, n_decayed, first, means, squares, log1, log2, eps,
    SIZE: constexpr, KEPT: constexpr,
):  # fmt: skip
    """The betas come as logarithms, from which 1 - beta ** n follows to full precision."""
    at, inside = block(tl.program_id(0), SIZE)
    if tl.load(status + SKIPPED_IN_A_ROW) == 0:
        value = load_float32(values + at, inside)
        gradient = load_float32(gradients + at, inside) * tl.load(status + FACTOR)
        mean, square = load_float32(means + at, inside), load_float32(squares + at, inside)
        mean += one_minus_exp(log1) * (gradient - mean)
        square += one_minus_exp(log2) * (gradient * gradient - square)
        store_moment(means, at, inside, mean, status, first, 0)
        store_moment(squares, at, inside, square, status, first, 16)
        updates = tl.maximum(tl.load(status + UPDATES), 1.0)
        gain1, gain2 = 1 / one_minus_exp(updates * log1), 1 / one_minus_exp(updates * log2)
        direction = mean * gain1 / (tl.sqrt(square * gain2) + eps)
        descend(values, rounded, at, inside, value, direction, controls, decay, n_decayed)
    _reset_accumulated(accumulated, at, inside, KEPT)


@triton.jit
def _round_into(source, target, status, first, ADD: constexpr, SIZE: constexpr):
    at, inside = block(tl.program_id(0), SIZE)
    value = load_float32(source + at, inside)
    if ADD:
        value += load_float32(target + at, inside)
    # The noise would carry the payload of the card's own NaN over into its sign.
    bits = tl.where(value == value, value.to(tl.uint32, bitcast=True), NAN_BITS)
    store_moment(target, at, inside, bits.to(tl.float32, bitcast=True), status, first, 0)


def round_into(backend: TritonBackend, source: Array, target: Array, status: Array, first: int, add: bool) -> None:
    grid, first = (cdiv(source.size, BLOCK.value),), (first + 2**31) % 2**32 - 2**31  # always 32 bits, so one kernel
    backend.launch(_round_into, grid, source, target, status, first, ADD=add, SIZE=source.size, warps=WARPS)


def clip_gradient(backend: TritonBackend, gradients: Array, controls: Array, status: Array, max_norm: float) -> None:
    n_blocks = cdiv(gradients.size, BLOCK.value)
    sums = backend.empty((min(n_blocks, PARTIAL_SUMS.value),), FLOAT32)
    backend.launch(_sum_squares, sums.shape, gradients, sums, n_blocks, SIZE=gradients.size, warps=WARPS)
    backend.launch(_record_norm, (1,), sums, controls, status, len(sums), float(max_norm), warps=1)


def sgd(
    backend: TritonBackend,
    flat: Flat,
    velocity: Array | None,
    controls: Array,
    status: Array,
    momentum: float,
    decay: float,
) -> None:
    _update(backend, _sgd, flat, controls, status, decay, velocity, float(momentum))


def adamw(
    backend: TritonBackend,
    flat: Flat,
    moments: tuple[Array, Array],
    controls: Array,
    status: Array,
    betas: tuple[float, float],
    eps: float,
    decay: float,
) -> None:
    logs = (math.log(max(beta, 1e-30)) for beta in betas)
    _update(backend, _adamw, flat, controls, status, decay, *moments, *logs, float(eps))


def _update(
    backend: TritonBackend, kernel: Any, flat: Flat, controls: Array, status: Array, decay: float, *own: Any
) -> None:
    size, accumulated = flat.values.size, flat.accumulated
    buffers = flat.values, flat.gradients, accumulated if accumulated.size else None, flat.rounded
    common = *buffers, controls, status, float(decay), flat.n_decayed, flat.first
    grid = (cdiv(size, BLOCK.value),)
    backend.launch(kernel, grid, *common, *own, SIZE=size, KEPT=size - accumulated.size, warps=WARPS)

"""A dense network's activations and losses. A tile holds whole rows wherever a result sums over them."""

import triton
import triton.language as tl
from triton.language import constexpr

from ..base import Backend
from ..operands import Array
from .elementwise import one_minus_exp, sigmoid
from .launch import TritonBackend, load_float32, my_tile, row_tile

MAX_WHOLE_ROW = 8192
"""Wider rows would not stay in registers, and take the portable kernel."""


@triton.jit
def _softmax(z, exists):
    """The probabilities and the logsumexp of whole rows."""
    z = tl.where(exists, z, float("-inf"))
    peak = tl.max(z, 1, keep_dims=True)
    weights = tl.exp(z - peak)
    total = tl.sum(weights, 1, keep_dims=True)
    return weights / total, peak + tl.log(total)


@triton.jit
def _activate(zs, ys, n_rows, NAME: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    z = load_float32(zs + row * WIDTH + column, inside)
    if NAME == "relu":
        y = tl.where(z < 0, 0.0, z)  # tl.maximum would hide a NaN
    elif NAME == "tanh":
        rise = one_minus_exp(-2 * tl.abs(z))
        y = tl.where(z < 0, -rise, rise) / (2 - rise)
    elif NAME == "softmax":
        y, _ = _softmax(z, column < WIDTH)
    elif NAME == "swish":
        y = z * sigmoid(z)
    else:
        y = sigmoid(z)
    tl.store(ys + row * WIDTH + column, y, inside)


@triton.jit
def _activate_backward(dys, zs, ys, dzs, n_rows, NAME: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    at = row * WIDTH + column
    dy, y = load_float32(dys + at, inside), load_float32(ys + at, inside)
    if NAME == "relu":
        dz = dy * tl.where(y > 0, 1.0, 0.0)
    elif NAME == "tanh":
        dz = dy * (1 - y * y)
    elif NAME == "softmax":
        dz = y * (dy - tl.sum(dy * y, 1, keep_dims=True))
    elif NAME == "swish":
        dz = dy * (y + sigmoid(load_float32(zs + at, inside)) * (1 - y))
    else:
        dz = dy * y * (1 - y)
    tl.store(dzs + at, dz, inside)


@triton.jit
def _row_loss(
    xs, targets, weights, losses, dxs, n_rows, NAME: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr
):
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    at = row * WIDTH + column
    x, target = load_float32(xs + at, inside), load_float32(targets + at, inside)
    if NAME == "cross_entropy":
        probabilities, lse = _softmax(x, column < WIDTH)
        each = target * (lse - x)
        dx = probabilities - target
    elif NAME == "binary_cross_entropy":
        each = (tl.where(x < 0, 0.0, x) - x * target + tl.log(1 + tl.exp(-tl.abs(x)))) / WIDTH
        dx = (sigmoid(x) - target) / WIDTH
    else:
        each = (x - target) * (x - target) / WIDTH
        dx = 2 * (x - target) / WIDTH
    loss = tl.sum(tl.where(inside, each, 0.0), 1, keep_dims=True)
    if weights is not None:
        weight = load_float32(weights + row, row < n_rows)
        loss *= weight
        dx *= weight
    tl.store(losses + row, loss, row < n_rows)
    tl.store(dxs + at, dx, inside)


def _tile(width: int, name: str) -> dict:
    return row_tile(width, width) if name == "softmax" else row_tile(width)


def activate(backend: TritonBackend, z: Array, name: str) -> Array:
    if name == "linear" or (name == "softmax" and z.shape[1] > MAX_WHOLE_ROW):
        return Backend.activate(backend, z, name)
    y = backend.empty(z.shape, z.dtype)
    backend.launch_tiles(_activate, z.shape, z, y, NAME=name, **_tile(z.shape[1], name))
    return y


def activate_backward(backend: TritonBackend, dy: Array, z: Array, y: Array, name: str) -> Array:
    if name == "linear" or (name == "softmax" and z.shape[1] > MAX_WHOLE_ROW):
        return Backend.activate_backward(backend, dy, z, y, name)
    dz = backend.empty(z.shape, z.dtype)
    backend.launch_tiles(_activate_backward, z.shape, dy, z, y, dz, NAME=name, **_tile(z.shape[1], name))
    return dz


def row_loss(
    backend: TritonBackend, name: str, x: Array, targets: Array, weights: Array | None, losses: Array
) -> Array:
    width = x.shape[1]
    if width > MAX_WHOLE_ROW:
        return Backend.row_loss(backend, name, x, targets, weights, losses)
    dx = backend.empty(x.shape, x.dtype)
    backend.launch_tiles(_row_loss, x.shape, x, targets, weights, losses, dx, NAME=name, **row_tile(width, width))
    return dx

"""Gradient clipping and the optimisers: each one pass over the flat buffers, which also zeroes the gradient."""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic

from ..host import Rule
from ..operands import Array, Flat, Status
from . import simd
from .launch import PoolBackend, kernel, or_nothing
from .simd import HALVES, I32, WORDS, at, keep_lanes, load, splat, sqrt, store, sum_lanes, vector
from .target import LANES

SPAN = 1 << 14
"""Elements in a task. Few enough that a float32 sum over them loses nothing that matters."""


def _mix(builder: Any, h: Any) -> Any:
    """`portable.elementwise.mix`, on every lane."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        h = builder.mul(builder.xor(h, builder.lshr(h, WORDS(shift))), WORDS(factor))
    return h


@intrinsic
def store_moment(_: Any, row: Any, j: Any, n: Any, value: Any, updates: Any, first: Any, shift: Any) -> Any:
    """Like `store`, with stochastic rounding in bfloat16. first is the place of row[0] in the whole flat buffer."""

    def codegen(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointer, j, n, stored, updates, first, shift = args
        if simd.stored_as(row) == HALVES:
            key, place, shift = (
                simd.spread(builder, builder.trunc(x, I32)) for x in (updates, builder.add(first, j), shift)
            )
            mixed = _mix(builder, builder.xor(_mix(builder, key), builder.add(place, WORDS(list(range(LANES))))))
            bits = builder.add(builder.bitcast(stored, WORDS), builder.and_(builder.lshr(mixed, shift), WORDS(0xFFFF)))
            stored = builder.trunc(builder.lshr(bits, WORDS(16)), HALVES)
        simd.write(builder, builder.gep(pointer, [j]), stored, builder.sub(n, j))

    return types.void(row, types.int64, types.int64, vector, types.int64, types.int64, types.int64), codegen


@kernel
def _squares(task: int, thread: int, gradients: Array, sums: Array) -> None:
    n, total = min((task + 1) * SPAN, len(gradients)), splat(0)
    for j in range(task * SPAN, n, LANES):
        value = load(at(gradients), j, n)
        total += value * value
    sums[task] = sum_lanes(total)


@kernel
def _descend(task: int, thread: int, flat: Any, mean: Array, square: Array, rule: Any) -> None:
    values, gradients, n_decayed, first = flat
    n = min((task + 1) * SPAN, len(values))
    rate, shrink, add_mean, keep_mean, updates, add_square, keep_square, eps = rule
    for j in range(task * SPAN, n, LANES):
        gradient = load(at(gradients), j, n)
        store(at(gradients), j, n, 0)
        direction = gradient * add_mean
        if mean.size:
            direction += load(at(mean), j, n) * keep_mean
            store_moment(at(mean), j, n, direction, int(updates), first, 0)
        if square.size:
            second = load(at(square), j, n) * keep_square + gradient * add_square * gradient
            store_moment(at(square), j, n, second, int(updates), first, 16)
            direction /= sqrt(second) + eps
        value = load(at(values), j, n)
        decay = keep_lanes(shrink, 0, max(0, min(n_decayed - j, LANES)), 0)
        store(at(values), j, n, value - (direction * rate + value * decay))


@kernel
def _round_into(task: int, thread: int, source: Array, target: Array, updates: int, first: int, add: bool) -> None:
    n = min((task + 1) * SPAN, len(source))
    for j in range(task * SPAN, n, LANES):
        value = load(at(source), j, n)
        store_moment(at(target), j, n, value + load(at(target), j, n) if add else value, updates, first, 0)


@kernel
def _copy(task: int, thread: int, source: Array, target: Array) -> None:
    n = min((task + 1) * SPAN, len(source))
    for j in range(task * SPAN, n, LANES):
        store(at(target), j, n, load(at(source), j, n))


def round_into(backend: PoolBackend, source: Array, target: Array, status: Array, first: int, add: bool) -> None:
    _round_into(backend.threads, -(-len(source) // SPAN), source, target, int(status[Status.UPDATES]), first, add)


def copy(backend: PoolBackend, source: Array, target: Array) -> None:
    if source.size < SPAN:
        target[...] = source
    else:
        _copy(backend.threads, -(-source.size // SPAN), source.ravel(), target.ravel())


def sum_of_squares(backend: PoolBackend, gradients: Array) -> float:
    sums = np.empty(-(-len(gradients) // SPAN))
    _squares(backend.threads, len(sums), gradients, sums)
    return float(np.add.reduce(sums))


def apply_rule(backend: PoolBackend, flat: Flat, mean: Array | None, square: Array | None, rule: Rule) -> None:
    buffers = flat.values, flat.gradients, flat.n_decayed, flat.first
    n_tasks = -(-len(flat.values) // SPAN)
    _descend(backend.threads, n_tasks, buffers, or_nothing(mean), or_nothing(square), tuple(map(float, rule)))

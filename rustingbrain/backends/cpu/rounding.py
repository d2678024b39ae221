"""Stores a vector of moments, with the portable kernels' stochastic rounding where they are kept in bfloat16."""

from typing import Any

from numba.core import types
from numba.extending import intrinsic

from . import simd
from .simd import HALVES, I32, WORDS, vector
from .target import LANES


def _mix(builder: Any, h: Any) -> Any:
    """`portable.elementwise.mix`, on every lane."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        h = builder.mul(builder.xor(h, builder.lshr(h, WORDS(shift))), WORDS(factor))
    return h


@intrinsic
def store_moment(_: Any, row: Any, j: Any, n: Any, value: Any, updates: Any, first: Any, shift: Any) -> Any:
    """Like `store`. first is the place of row[0] in the whole flat buffer."""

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

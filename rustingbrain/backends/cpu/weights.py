"""Packs weights for a GEMM, and decides when to cache the packed copy."""

import math
from weakref import WeakKeyDictionary

from ..operands import FLOAT32, Array, DType, Int8Weight, Weight
from . import memory
from .int8 import pack_int8
from .packing import pack_stack, pack_transposed
from .replay import state

FEW_ROWS = 128
"""Below this many rows, packing a weight is a large part of multiplying by it."""
MANY_ROWS = 1024
"""From here on it is under a twentieth, which is not worth memory."""
BLOCK_BYTES = 32 << 20
"""A matrix of over twice this size whose packed copy would not be kept is packed in blocks of about this size."""

_reused: WeakKeyDictionary[Weight, set[tuple[DType, bool]]] = WeakKeyDictionary()


def worth_keeping(rows: int, dtype: DType, in_step: bool, stored: DType = FLOAT32) -> bool:
    """Whether to cache a packed weight. One as large as the `stored` weight doubles the model, so that is rarer."""
    if dtype.itemsize < stored.itemsize:
        return rows < MANY_ROWS
    return rows < FEW_ROWS and not in_step


def block_rows(shape: tuple[int, ...], rows: int, dtype: DType, in_step: bool, stored: DType) -> int:
    """How many of a matrix's rows are packed at a time, for a matmul with so many `rows`."""
    n_bytes = math.prod(shape) * dtype.itemsize
    if len(shape) > 2 or n_bytes <= 2 * BLOCK_BYTES or worth_keeping(rows, dtype, in_step, stored):
        return shape[-2]
    return -(-shape[0] // (-(-n_bytes // BLOCK_BYTES) * 64)) * 64


def blocks(weight: Weight, x: Array) -> list[tuple[int, Weight]]:
    """Each with its first row. Empty if the weight is packed whole."""
    if type(weight) is not Weight or weight.value.size <= BLOCK_BYTES // 2:
        return []
    matrix = weight.operand
    size = block_rows(matrix.shape, len(x), x.dtype, memory.in_step() or state.transient, matrix.dtype)
    return [(top, Weight(matrix[top : top + size])) for top in range(0, len(matrix), size) if size < len(matrix)]


def packed_weight(threads: int, weight: Weight, x: Array, forward: bool) -> Array:
    """weight.T (forward) or weight, packed for a GEMM with x.

    A weight that is used once between updates is packed, used while it is in the processor's cache, and dropped. Once
    it has been used twice (by gradient accumulation, chunks of the loss, or inference), the packed copy is cached
    until the weight changes, if the batch is so small that packing would be a large part of the matmul.
    """
    if isinstance(weight, Int8Weight):
        return pack_int8(threads, weight, x.dtype, forward)
    key = x.dtype, forward
    packed = weight.layouts.get(key)
    if packed is not None:
        return packed
    if key in weight.layouts:  # as None, which notes an earlier use
        _reused.setdefault(weight, set()).add(key)
    stack = weight.operand.reshape(-1, *weight.shape[-2:])
    pack = pack_transposed if forward else pack_stack
    packed = pack(threads, stack, x.dtype)
    if not state.transient:
        reused = key in _reused.get(weight, ())
        keep = reused and worth_keeping(len(x) // len(stack), x.dtype, memory.in_step(), stack.dtype)
        weight.layouts[key] = packed if keep else None
    return packed

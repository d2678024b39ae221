"""Packs weights for a GEMM, and decides when to cache the packed copy."""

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

_reused: WeakKeyDictionary[Weight, set[tuple[DType, bool]]] = WeakKeyDictionary()


def worth_keeping(rows: int, dtype: DType, in_step: bool, stored: DType = FLOAT32) -> bool:
    """Whether to cache a packed weight. One as large as the `stored` weight doubles the model, so that is rarer."""
    if dtype.itemsize < stored.itemsize:
        return rows < MANY_ROWS
    return rows < FEW_ROWS and not in_step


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

"""Weights as right operands, and when to keep them so."""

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
    """A form as large as the `stored` weight doubles a model's size, so only products with few rows keep those."""
    return (rows < MANY_ROWS and dtype.itemsize < stored.itemsize) or (rows < FEW_ROWS and not in_step)


def packed_weight(threads: int, weight: Weight, x: Array, forward: bool) -> Array:
    """weight.T (forward) or weight, packed for products with x.

    A form that is used once an update is packed into cache, used, and dropped. One that has ever been wanted twice
    (by micro-batches, chunks of the loss, or inference) is from then on kept until the weight changes, if worth it.
    """
    if isinstance(weight, Int8Weight):
        return pack_int8(threads, weight, x.dtype)
    key = x.dtype, forward
    packed = weight.layouts.get(key)
    if packed is None:
        if key in weight.layouts:
            _reused.setdefault(weight, set()).add(key)
        stack = weight.value.reshape(-1, *weight.value.shape[-2:])
        packed = (pack_transposed if forward else pack_stack)(threads, stack, x.dtype)
        worth_it = worth_keeping(len(x) // len(stack), x.dtype, memory.in_step(), stack.dtype)
        if not state.transient:
            weight.layouts[key] = packed if worth_it and key in _reused.get(weight, ()) else None
    return packed

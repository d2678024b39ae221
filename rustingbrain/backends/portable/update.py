"""Gradient clipping and the optimisers. Decisions are array operations, so nothing is read from the device.

An update leaves flat.accumulated zero and flat.rounded current, and changes nothing else if it is skipped. Moments are
float32 or bfloat16. The latter are rounded up or down by a hash of the number of updates and of the element's place,
the same on every backend, so that changes below half a unit in the last place add up on average.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..operands import BFLOAT16, FLOAT32, Array, Control, DType, Flat, Stack, Status, accumulation_dtype
from .elementwise import mix

if TYPE_CHECKING:
    from ..base import Backend

CLIP_EPS = 1e-6
NAN_BITS = 0x7FC0
PIECE = 1 << 22
"""Elements at a time, so that no temporary is as large as a model."""

NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
"""Each step maps a singular value s to a s + b s ** 3 + c s ** 5. Five take all but the tiniest near 1."""
SMALLEST_NORM = 1e-7


def muon_scale(stack: Stack) -> float:
    """Gives the elements of an orthogonal matrix the size that those of AdamW's update have, about 0.2."""
    return 0.2 * math.sqrt(max(stack.rows, stack.columns))


def rounded_randomly(xp: Any, value: Array, updates: Array, first: int, shift: int) -> Array:
    """The bits of flat values in bfloat16. The noise is 16 bits of a hash, from bit `shift` on."""
    places = xp.arange(len(value), dtype=np.uint32) + np.uint32(first % 2**32)
    noise = mix(mix(updates.astype(np.uint32)) ^ places) >> np.uint32(shift) & np.uint32(0xFFFF)
    return ((value.astype(FLOAT32, copy=False).view(np.uint32) + noise) >> np.uint32(16)).astype(np.uint16)


def round_into(backend: "Backend", source: Array, target: Array, status: Array, first: int, add: bool) -> None:
    """target = source, plus what it held if `add`, from flat float32 into bfloat16, rounded as moments are."""
    xp, updates = backend.xp, status[Status.UPDATES : Status.UPDATES + 1]
    for at in _pieces(len(source)):
        value = source[at] + backend.widen(target[at]) if add else source[at]
        bits = rounded_randomly(xp, value, updates, first + at.start, 0)
        # The noise could carry a NaN's payload over into its sign.
        target[at].view(np.uint16)[...] = xp.where(xp.isnan(value), np.uint16(NAN_BITS), bits)


def _pieces(size: int) -> Iterator[slice]:
    return (slice(start, start + PIECE) for start in range(0, size, PIECE))


def clip_gradient(backend: "Backend", gradients: Array, controls: Array, status: Array, max_norm: float) -> None:
    """Takes the gradient's norm and updates `status`. A norm that is not finite skips the update."""
    xp, scale = backend.xp, controls[Control.GRADIENT_SCALE]
    with np.errstate(over="ignore"):
        norm = xp.sqrt(sum(xp.square(gradients[at]).sum() for at in _pieces(len(gradients)))) * scale
    good = xp.isfinite(norm)
    status[Status.NORM] = norm
    status[Status.FACTOR] = xp.where(good, scale * xp.minimum(1, max_norm / (xp.where(good, norm, 1) + CLIP_EPS)), 0)
    status[Status.UPDATES] += good
    status[Status.SKIPPED] += ~good
    status[Status.SKIPPED_IN_A_ROW] = xp.where(good, 0, status[Status.SKIPPED_IN_A_ROW] + 1)


def sgd(
    backend: "Backend",
    flat: Flat,
    velocity: Array | None,
    controls: Array,
    status: Array,
    momentum: float,
    decay: float,
) -> None:
    """velocity = momentum * velocity + gradient; value -= lr * (velocity + decay * value)."""
    for at in _pieces(len(flat.values)):
        part = flat.part(at.start, at.stop)
        direction = _clipped(backend, part, status)
        if velocity is not None:
            direction = _advanced(backend, velocity[at], momentum, direction, part, status)
        _descend(backend, part, direction, controls, status, decay)


def adamw(
    backend: "Backend",
    flat: Flat,
    moments: tuple[Array, Array],
    controls: Array,
    status: Array,
    betas: tuple[float, float],
    eps: float,
    decay: float,
) -> None:
    """Adam with bias correction and decoupled weight decay."""
    # In float32, 1 - 0.999 ** 1 has only four good digits.
    updates = backend.xp.maximum(status[Status.UPDATES], 1).astype(np.float64)
    first, second = ((1 - beta**updates).astype(status.dtype) for beta in betas)
    for at in _pieces(len(flat.values)):
        part = flat.part(at.start, at.stop)
        gradient = _clipped(backend, part, status)
        mean = _advanced(backend, moments[0][at], betas[0], (1 - betas[0]) * gradient, part, status)
        square = _advanced(backend, moments[1][at], betas[1], (1 - betas[1]) * gradient * gradient, part, status, 16)
        _descend(backend, part, mean / first / (backend.xp.sqrt(square / second) + eps), controls, status, decay)


def follow_rule(
    backend: "Backend",
    flat: Flat,
    moments: Sequence[Array],
    controls: Array,
    status: Array,
    rule: Callable[..., Any],
    decay: float,
) -> None:
    """An update by rule(xp, gradient, updates, *moments), which returns the direction and the new moments."""
    for at in _pieces(len(flat.values)):
        part, updates = flat.part(at.start, at.stop), backend.xp.maximum(status[Status.UPDATES], 1)
        found = rule(backend.xp, _clipped(backend, part, status), updates, *(backend.widen(x[at]) for x in moments))
        direction, *new = found if isinstance(found, tuple | list) else [found]
        direction = direction.copy()  # it may be one of the moments
        for i, (moment, value) in enumerate(zip(moments, [x.copy() for x in new], strict=True)):
            _advanced(backend, moment[at], 0, value, part, status, 16 * (i % 2))
        _descend(backend, part, direction, controls, status, decay)


def muon(
    backend: "Backend",
    flat: Flat,
    mean: Array,
    stack: Stack,
    controls: Array,
    status: Array,
    momentum: float,
    decay: float,
) -> None:
    """For the stack's matrices alone: each moves along its Nesterov momentum, orthogonalised by Newton-Schulz."""
    xp, size = backend.xp, stack.rows * stack.columns
    parts = [flat.part(start, start + size) for start in stack.starts]
    x = backend.empty((len(parts), size), stack.dtype)
    for i, (start, part) in enumerate(zip(stack.starts, parts, strict=True)):
        fresh = (1 - momentum) * _clipped(backend, part, status)
        ahead = fresh + momentum * _advanced(backend, mean[start : start + size], momentum, fresh, part, status)
        x[i] = ahead / xp.maximum(xp.sqrt(xp.square(ahead).sum()), SMALLEST_NORM)
    x = x.reshape(-1, stack.rows, stack.columns)
    (a, b, c), wide = NEWTON_SCHULZ, stack.rows <= stack.columns
    identity = xp.eye(min(stack.rows, stack.columns), dtype=status.dtype)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = backend.matmul(x, x.swapaxes(1, 2)) if wide else backend.matmul(x.swapaxes(1, 2), x)
        narrow = gram.astype(x.dtype, copy=False)
        factor = (a * identity + b * gram + c * backend.matmul(narrow, narrow)).astype(x.dtype, copy=False)
        x = (backend.matmul(factor, x) if wide else backend.matmul(x, factor)).astype(x.dtype, copy=False)
    for i, part in enumerate(parts):
        _descend(backend, part, muon_scale(stack) * backend.widen(x[i]).ravel(), controls, status, decay)


def update_bytes(backend: "Backend", size: int, stacks: Collection[tuple[int, int, int]], dtype: DType) -> int:
    """The scratch of an update of `size` elements, by Muon if they lie in stacks (count, rows, columns)."""
    at_a_time = max((math.prod(shape) for shape in stacks), default=min(size, PIECE))
    return 7 * at_a_time * accumulation_dtype(dtype).itemsize


def _clipped(backend: "Backend", flat: Flat, status: Array) -> Array:
    return backend.xp.where(status[Status.SKIPPED_IN_A_ROW] == 0, flat.gradients, 0) * status[Status.FACTOR]


def _advanced(
    backend: "Backend", moment: Array, keep: float, fresh: Array, flat: Flat, status: Array, shift: int = 0
) -> Array:
    """keep * moment + fresh, which is also stored."""
    value = stored = keep * moment.astype(fresh.dtype, copy=False) + fresh
    if moment.dtype == BFLOAT16:
        updates = status[Status.UPDATES : Status.UPDATES + 1]
        stored, moment = rounded_randomly(backend.xp, value, updates, flat.first, shift), moment.view(np.uint16)
    _write_unless_skipped(backend, moment, stored, status)
    return value


def _write_unless_skipped(backend: "Backend", target: Array, value: Array, status: Array) -> None:
    target[...] = backend.xp.where(status[Status.SKIPPED_IN_A_ROW] == 0, value, target)


def _descend(backend: "Backend", flat: Flat, direction: Array, controls: Array, status: Array, decay: float) -> None:
    if flat.n_decayed:
        direction[: flat.n_decayed] += decay * flat.values[: flat.n_decayed]
    _write_unless_skipped(backend, flat.values, flat.values - controls[Control.LEARNING_RATE] * direction, status)
    flat.gradients.fill(0)
    if flat.rounded is not None:
        flat.rounded[...] = flat.values

"""Measures a device's ceilings, and each kernel of a training step against the floor that they set."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from ..backends import Backend, choose_dtype
from ..backends.operands import FLOAT32, Array, Heads, Routing, Stack, Weight
from ..backends.portable.update import NEWTON_SCHULZ_STEPS
from .timing import time_calls
from .workloads import Workload

COPY_BYTES = 256 << 20
"""Past any cache."""
CPU_MATMUL, GPU_MATMUL = (3072, 1024, 2048), (8192, 4096, 4096)
"""Rows, inputs and outputs."""


def seconds_each(backend: Backend, work: Callable[[], Any], seconds: float) -> float:
    """Repeated as a step would be, so that on a GPU the time is the card's and not Python's."""

    def measure(call: Callable[[], Any], seconds: float, rounds: int) -> float:
        return median(time_calls(call, lambda _: backend.synchronize(), seconds, rounds))

    def several(_: Array) -> None:
        for _ in range(repeats):
            work()

    with backend.active():
        work()
        repeats = min(max(round(2e-3 / measure(work, 0, 1)), 1), 50)
        call = partial(backend.repeatable(several), np.zeros(1, np.int32))
        measure(call, 0, 2)
        return measure(call, seconds / 3, 3) / repeats


def product_ceiling(backend: Backend, precision: str, seconds: float = 0.6) -> float:
    """FLOP/s in one large product, of random numbers: zeros would draw less power and run faster."""
    dtype, rng = choose_dtype(backend, precision), np.random.default_rng(0)
    rows, n_in, n_out = CPU_MATMUL if backend.xp is np else GPU_MATMUL
    with backend.active():
        x, value = (backend.empty((n, n_in), kind) for n, kind in ((rows, dtype), (n_out, FLOAT32)))
        for array in (x, value):
            array[...] = backend.asarray(rng.standard_normal(array.shape, np.float32), array.dtype)
        weight = Weight(value, backend.rounded(value, dtype))
    return 2 * rows * n_in * n_out / seconds_each(backend, lambda: backend.dense(x, weight), seconds)


def copy_ceiling(backend: Backend, seconds: float = 0.3) -> float:
    """Bytes read and written a second, by the faster of a plain copy and the backend's own row gather."""
    with backend.active():
        source, target = (backend.empty((COPY_BYTES // 16384, 4096), FLOAT32) for _ in range(2))
        source.fill(1)
        rows = backend.asarray(np.arange(len(source)), np.int32)
    ways = partial(target.__setitem__, ..., source), lambda: backend.embedding(rows, Weight(source), FLOAT32)
    return 2 * COPY_BYTES / min(seconds_each(backend, way, seconds) for way in ways)


def _bytes(*operands: Array | None) -> int:
    return sum(operand.nbytes for operand in operands if operand is not None)


def _product(rows: int, x: Array, weight: Weight, dweight: Array | None = None) -> tuple[float, float]:
    """A forward product or, with dweight, both backward ones."""
    n_out, n_in = weight.value.shape[-2:]
    n = 1 if dweight is None else 2
    operands = (rows * (n * n_in + n_out) + weight.value.size) * x.dtype.itemsize
    return 2 * n * rows * n_out * n_in, operands + _bytes(dweight, dweight)


def _attention(n_products: int, qkv: Array, heads: Heads, seq_len: int) -> float:
    return n_products * len(qkv) * seq_len * heads.q_width  # half of each product is masked


def _experts(x: Array, weight: Weight, routing: Routing, dweight: Array | None = None) -> tuple[float, float]:
    return _product(len(routing.tokens), x, weight, dweight)


def _muon(count: int, short: int, long: int) -> tuple[float, float]:
    """Two of a step's three matmuls have a symmetric result."""
    return NEWTON_SCHULZ_STEPS * count * short * short * (3 * long + short), 24 * count * short * long


COSTS: dict[str, Callable[..., tuple[float, float]]] = {
    "dense": lambda x, weight, *_: _product(len(x), x, weight),
    "dense_backward": lambda dy, x, weight, dweight, *_: _product(len(x), x, weight, dweight),
    "embedding": lambda ids, table, dtype: (0, 2 * len(ids) * table.value.shape[1] * dtype.itemsize),
    "embedding_backward": lambda dy, *_: (0, dy.nbytes + 8 * dy.size),
    "add": lambda a, b: (0, _bytes(a, b, a)),
    "rms_norm": lambda x, branch, *_: (0, 2 * _bytes(x, branch)),
    "rms_norm_backward": lambda dy, dtotal, total, *_: (0, _bytes(dy, dtotal, total, dy)),
    "swiglu": lambda gate_up, *_: (0, 1.5 * gate_up.nbytes),
    "swiglu_backward": lambda dy, gate_up, _: (0, _bytes(dy, gate_up, gate_up)),
    "rope": lambda qkv, _, __, heads, **___: (0, 2 * qkv.nbytes * (1 - heads.kv_width / heads.width)),
    "attention": lambda qkv, heads, n, _: (
        _attention(2, qkv, heads, n),
        qkv.nbytes * (1 + heads.q_width / heads.width),
    ),
    "attention_backward": lambda dy, qkv, y, _, heads, n, __: (_attention(5, qkv, heads, n), _bytes(dy, qkv, y, qkv)),
    "route": lambda logits, k, _: (0, logits.nbytes + 16 * k * len(logits)),
    "route_backward": lambda dgates, routing, *_: (0, 2 * routing.logits.nbytes + 4 * dgates.nbytes),
    "expert_dense": _experts,
    "expert_combine": _experts,
    "expert_dense_backward": lambda dy, *rest: _experts(*rest),
    "expert_combine_backward": lambda dy, *rest: _experts(*rest),
    "vocabulary_loss": lambda x, head, *_: (6 * len(x) * head.value.size, 2 * x.nbytes + 3 * head.value.nbytes),
    "clip_gradient": lambda gradients, *_: (0, gradients.nbytes),
    "adamw": lambda flat, *_: (0, 8 * flat.values.nbytes + _bytes(flat.rounded)),
    "sgd": lambda flat, *_: (0, 4 * flat.values.nbytes + _bytes(flat.rounded)),
    "muon": lambda flat, mean, stack, *_: _muon(len(stack.starts), *sorted((stack.rows, stack.columns))),
}
"""The FLOP and the bytes that each kernel cannot do without, from its arguments."""


@dataclass
class KernelTime:
    """All of one kernel's calls in a step."""

    kernel: str
    calls: int = 0
    seconds: float = 0.0
    floor_seconds: float = 0.0


def _weights(arguments: Iterable[Any]) -> list[Weight]:
    return [argument for argument in arguments if isinstance(argument, Weight)]


def _calls_of_a_step(backend: Backend, precision: str, workload: Workload) -> list[tuple[str, int, partial[Any]]]:
    """Each distinct kernel call, how often a step makes it, and the call itself with the step's own operands."""
    spy, counts, calls = copy.copy(backend), Counter[Any](), dict[Any, partial[Any]]()

    def note(name: str, *arguments: Any, **options: Any) -> Any:
        shapes = [getattr(a.value if isinstance(a, Weight) else a, "shape", None) for a in arguments]
        shapes += [(len(a.starts), a.rows, a.columns) for a in arguments if isinstance(a, Stack)]
        key, call = (name, *shapes), partial(getattr(backend, name), *arguments, **options)
        counts[key] += 1
        calls.setdefault(key, call)
        return call()

    vars(spy).update({name: partial(note, name) for name in COSTS}, repeatable=partial(Backend.repeatable, spy))
    workload.trainer(spy, precision).step(*workload.batch(0))
    return [(key[0], counts[key], call) for key, call in calls.items()]


def profile(
    backend: Backend, precision: str, workload: Workload, flops: float, bandwidth: float, seconds: float = 0.06
) -> list[KernelTime]:
    """Where a step's time goes, the largest share first. Each distinct call is timed alone, and counted."""
    times: dict[str, KernelTime] = {}
    for name, count, call in _calls_of_a_step(backend, precision, workload):

        def as_after_an_update(call: partial[Any] = call) -> None:
            for weight in _weights(call.args):
                weight.layouts.clear()
            call()

        needed_flop, needed_bytes = COSTS[name](*call.args, **call.keywords)
        entry = times.setdefault(name, KernelTime(name))
        entry.calls += count
        entry.seconds += count * seconds_each(backend, as_after_an_update, seconds)
        entry.floor_seconds += count * max(needed_flop / flops, needed_bytes / bandwidth)
    return sorted(times.values(), key=lambda entry: -entry.seconds)

"""The one list of kernel cases. It drives finite differences, parity on every backend, and `rustingbrain check`.

Sizes include 1, primes, and values just past each backend's tiles. A case asks its `Rig` for named inputs, runs
operations on them, and returns the output; the rig then plays the backward and collects every gradient.
"""

import copy
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..backends import operands
from ..backends.operands import IGNORED, Array, Flat, Heads, RouterLoss, Routing, Sampling, Stack, Status, Weight
from ..nn import Tensor, ops
from ..nn.lora import Adapter
from .rig import Rig


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[Rig], Tensor | None]
    differentiable: bool = True


def _dense(rig: Rig, rows: int, n_in: int, n_out: int, bias: bool = False, wide: bool = False) -> Tensor:
    weight = rig.parameter("weight", n_out, n_in)
    return ops.dense(rig.tensor("x", rows, n_in), weight, rig.parameter("bias", n_out) if bias else None, wide)


def _lora(rig: Rig, rows: int, n_in: int, rank: int, widths: tuple[int, ...], gap: int = 0) -> Tensor:
    """The spans have `gap` columns before each and after the last."""
    starts = [sum(widths[:i]) + gap * (i + 1) for i in range(len(widths) + 1)]
    adapter = Adapter(n_in, list(zip(starts, widths, strict=False)), rank, scale=0.3)
    adapter.a, adapter.b = rig.parameter("a", *adapter.a.shape), rig.parameter("b", *adapter.b.shape)
    return ops.dense(rig.tensor("x", rows, n_in), rig.parameter("weight", starts[-1], n_in), adapter=adapter)


def _embedding(rig: Rig, rows: int, vocab: int, width: int) -> Tensor:
    return ops.embedding(rig.run, rig.indices(rig.rng.integers(vocab, size=rows)), rig.parameter("table", vocab, width))


def _add(rig: Rig, rows: int, width: int) -> Tensor:
    x = rig.tensor("x", rows, width)
    return x + rig.tensor("y", rows, width) + x


def _rms_norm(rig: Rig, rows: int, width: int, branch: bool = True) -> Tensor:
    x, gain = rig.tensor("x", rows, width), rig.parameter("gain", width)
    total, y = ops.rms_norm(x, rig.tensor("branch", rows, width) if branch else None, gain, eps=0.1)
    return total + y if branch else y


def _swiglu(rig: Rig, rows: int, hidden: int, scaled: bool = False, spread: float = 2.0) -> Tensor:
    gate_up = rig.tensor("gate_up", rows, 2 * hidden, std=spread)
    return ops.swiglu(gate_up, rig.tensor("row_scale", rows, wide=True) if scaled else None)


def _activate(rig: Rig, rows: int, width: int, name: str, spread: float = 1.0) -> Tensor:
    return ops.activate(rig.tensor("z", rows, width, std=spread), name)


def _row_loss(rig: Rig, rows: int, width: int, name: str, weighted: bool = False, spread: float = 1.0) -> None:
    targets = rig.rng.dirichlet(np.ones(width + 1), rows)[:, :width]
    targets = targets / targets.sum(axis=1, keepdims=True) if name == "cross_entropy" else targets
    weights, losses = rig.array("weights", rows, wide=True) if weighted else None, rig.backend.empty((rows,), rig.wide)
    ops.row_loss(
        name, rig.tensor("x", rows, width, std=spread), rig.backend.asarray(targets, rig.wide), weights, losses
    )
    rig.keep(losses=losses)
    rig.extra_loss = rig.results["losses"].sum()


def _dropout(rig: Rig, rows: int, width: int) -> Tensor:
    rig.run.dropout_key, rig.run.first_row = rig.indices([-123456789]), 7
    return ops.dropout(rig.tensor("x", rows, width), 0.3)


def rope_table(rig: Rig, length: int, heads: Heads) -> Array:
    angles = rig.rng.uniform(0, 2 * math.pi, (length, heads.head_dim // 2))
    return rig.backend.asarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32), rig.wide)


def _norm_rope(rig: Rig, rows: int, heads: Heads, bias: bool, norm: bool) -> Tensor:
    positions, table = rig.indices(rig.rng.integers(7, size=rows)), rope_table(rig, 7, heads)
    gains = (rig.parameter("q gain", heads.head_dim), rig.parameter("k gain", heads.head_dim)) if norm else None
    qkv = rig.tensor("qkv", rows, heads.width)
    return ops.norm_rope(qkv, heads, positions, table, rig.parameter("bias", heads.width) if bias else None, gains, 0.1)


def _some_rows(rig: Rig, rows: int, width: int) -> Tensor:
    return ops.some_rows(rig.tensor("x", rows, width), rig.indices(rig.rng.permutation(rows)[: rows // 2 + 1]))


def _copies(rig: Rig, rows: int, width: int) -> None:
    backend, x = rig.backend, rig.array("x", rows, width, wide=True)
    total, copied = rig.array("total", rows, width, wide=True), backend.empty(x.shape, rig.run.dtype)
    backend.add_to(total, x)
    backend.copy(x, copied)
    rig.keep(total=total, copied=copied, cast=backend.cast(x, rig.run.dtype), sum=backend.sum(x.ravel()))
    joined = rig.indices(rig.rng.integers(1 << 30, size=(rows, 3 * width + width // 2 + 1)))
    ids, positions, reach, scored = backend.split_packed(joined, width)
    rig.keep(ids=ids, positions=positions, reach=reach, scored=scored)
    rig.keep(taken=backend.take_rows(ids, rig.indices(rig.rng.integers(len(ids), size=rows))))


def _round_into(rig: Rig, size: int, add: bool) -> None:
    """The sums are exact in float32, so every backend must round them to the same bits."""
    backend, source = rig.backend, rig.backend.asarray(rig.rng.integers(-9999, 9999, size), np.float32)
    source[size // 2 :][:1] = np.inf
    target = backend.asarray(rig.rng.integers(-99, 99, size), operands.BFLOAT16)
    backend.round_into(source, target, backend.asarray(np.full(len(Status), 3), np.float32), 2**32 - 100, add)
    rig.results["bits"] = backend.to_numpy(target).view(np.int16)


def _attention(rig: Rig, batch: int, seq: int, heads: Heads, spread: float = 1.0, example: int = 0) -> Tensor:
    """With `example`, sequences are packed: a start that all rows see, and then examples of up to that length."""
    table = rope_table(rig, seq, heads)
    qkv = rig.tensor("qkv", batch * seq, heads.width, std=spread)
    places, reach = np.arange(batch * seq) % seq, None
    if example:
        left = np.concatenate([np.arange(n)[::-1] for n in rig.rng.integers(1, example + 1, batch * seq)])[
            : batch * seq
        ]
        reach = rig.indices(np.minimum(np.where(places < example // 4, seq, left), seq - 1 - places))
    return ops.attention(ops.rope(qkv, heads, rig.indices(places), table), heads, seq, reach)


def _cached_attention(rig: Rig, lengths: tuple[int, ...], heads: Heads) -> None:
    batch, seq = len(lengths), max(*lengths, 1)
    cache = rig.backend.zeros((batch, seq + 3, 2 * heads.kv_width), rig.run.dtype)
    prompt, new = rig.array("prompt", batch * seq, heads.width), rig.array("new", batch, heads.width)
    rig.backend.store_kv(prompt, rig.indices(np.arange(batch * seq) % seq), cache, heads)
    rig.backend.store_kv(new, rig.indices(lengths), cache, heads)
    rig.keep(cache=cache, y=rig.backend.cached_attention(new, rig.indices(lengths), cache, heads))


def _new_token(rig: Rig, batch: int, heads: Heads) -> None:
    qkv, cache = rig.array("qkv", batch, heads.width), rig.array("cache", batch, 7, 2 * heads.kv_width)
    table = rig.array("table", 7, heads.head_dim, wide=True)
    rig.backend.append_kv(qkv, rig.indices(rig.rng.integers(7, size=batch)), table, cache, heads)
    rig.keep(qkv=qkv, cache=cache)


def _inference(rig: Rig, rows: int, n_in: int, n_out: int, int8: bool, decoding: bool, n_experts: int = 0) -> None:
    """Each kernel that reads a matrix in generation. In a decoding step, it is the replay whose results count."""
    backend, shape = rig.backend, (n_experts, n_out, n_in) if n_experts else (n_out, n_in)
    x, bias = rig.array("x", rows, n_in), rig.array("bias", n_out, wide=True)
    value = rig.array("weight", *shape, wide=True, mean=rig.rng.normal(size=(*shape[:-1], 1)))
    weight = Weight(value, backend.rounded(value, x.dtype))
    if int8:
        weight = backend.quantized(backend.to_numpy(value), x.dtype)
    logits = backend.asarray(rig.rng.random((rows, max(n_experts, 2))).argsort(), rig.wide)
    routing, slots = backend.route(logits, 2, True), rig.array("slots", 2 * rows, n_in)
    found: dict[str, Any] = {}

    def step(ids: Any) -> None:
        if n_experts:
            found.update(
                y=backend.expert_dense(x, weight, routing), sums=backend.expert_combine(slots, weight, routing)
            )
        else:
            found.update(y=backend.dense(x, weight, bias), wide=backend.dense(x, weight, wide=True))
            found.update(rows=backend.embedding(ids, weight, x.dtype))

    # The portable experts read from the device, so only the dense products are run often enough to be recorded.
    run = backend.decoding(step, only_kernels=True) if decoding else lambda ids: step(rig.indices(ids))
    for _ in range(1 if n_experts else 2):
        run(rig.rng.integers(n_out, size=rows).astype(np.int32))
    rig.keep(**found)


def _sample(rig: Rig, rows: int, vocab: int, **settings: Any) -> None:
    """Logits have ties. Banned ones may be anything, and the last row has a logit that is not finite."""
    marks = rig.rng.choice([0, operands.SEEN, operands.BANNED], (rows + 1, vocab))
    marks[:, vocab // 2] = 0
    logits = np.where(marks == operands.BANNED, np.nan, np.round(rig.rng.normal(0, 12, marks.shape)) / 4)
    logits[-1, vocab // 2] = np.nan
    marks, tokens = rig.backend.asarray(marks, np.int8), rig.indices([0] * len(marks))
    shares = rig.backend.asarray([0, *rig.rng.integers(1024, size=rows) / 1024], rig.wide)
    rig.backend.sample(rig.backend.asarray(logits, rig.wide), marks, shares, Sampling(**settings), tokens)
    rig.keep(tokens=tokens, marks=marks)


def _targets(rig: Rig, rows: int, vocab: int) -> np.ndarray:
    """With every fifth ignored."""
    return np.where(np.arange(rows) % 5 == 3, IGNORED, rig.rng.integers(vocab, size=rows))


def _router_loss(logits: np.ndarray, experts: np.ndarray, real: np.ndarray, loss: RouterLoss) -> float:
    """`RouterLoss` as it is worded. The kernels compute only its gradient."""
    lse, n_experts = np.log(np.exp(logits).sum(axis=1)), logits.shape[1]
    total = loss.z * (lse[real] ** 2).sum()
    for sequence in np.arange(len(logits)).reshape(-1, loss.seq_len):
        if len(rows := sequence[real[sequence]]):
            shares = np.bincount(experts[rows].ravel(), minlength=n_experts) / experts[rows].size
            total += len(rows) * loss.balance * n_experts * shares @ np.exp(logits[rows] - lse[rows, None]).mean(axis=0)
    return float(total)


def _route(rig: Rig, batch: int, seq: int, n_experts: int, k: int, renormalise: bool = True) -> Tensor:
    targets = _targets(rig, batch * seq, 9)
    targets[seq : 2 * seq] = IGNORED
    loss = RouterLoss(rig.indices(targets), seq, balance=0.5, z=0.1)
    # Each token's logits lie well apart, so that no finite difference changes a choice.
    ranks = rig.rng.permuted(np.tile(np.arange(n_experts), (batch * seq, 1)), axis=1)
    logits = rig.tensor("logits", batch * seq, n_experts, wide=True, mean=ranks * 4 / n_experts, std=0.1 / n_experts)
    routing, gates = ops.route(logits, k, renormalise, loss)
    _keep_routing(rig, routing)
    rig.extra_loss = _router_loss(
        rig.backend.to_numpy(logits.data), rig.results["experts"].astype(int), targets >= 0, loss
    )
    return gates


def _route_ties(rig: Rig, tokens: int, n_experts: int, k: int) -> None:
    routing = rig.backend.route(rig.backend.asarray(rig.rng.integers(2, size=(tokens, n_experts)), rig.wide), k, True)
    _keep_routing(rig, routing)
    rig.keep(gates=routing.gates)


def _keep_routing(rig: Rig, routing: Routing) -> None:
    rig.keep(experts=routing.experts, slots=routing.slots, tokens=routing.tokens, offsets=routing.offsets)


def _experts(
    rig: Rig, tokens: int, n_experts: int, k: int, n_in: int, n_out: int, combine: bool, empty: tuple[int, ...] = ()
) -> Tensor:
    logits = rig.rng.permuted(np.tile(np.arange(n_experts), (tokens, 1)), axis=1)
    logits[:, list(empty)] = -9
    routing = rig.backend.route(rig.backend.asarray(logits, rig.wide), k, True)
    x, weight = (
        rig.tensor("x", tokens * k if combine else tokens, n_in),
        rig.parameter("weight", n_experts, n_out, n_in),
    )
    return (ops.expert_combine if combine else ops.expert_dense)(x, weight, routing)


def _vocabulary_loss(rig: Rig, rows: int, width: int, vocab: int, chunks: int = 1, spread: float = 1.0) -> None:
    rig.run.backend = copy.copy(rig.backend)
    rig.run.backend.logits_bytes = -(-rows * vocab * rig.run.dtype.itemsize // chunks)
    x, head = rig.tensor("x", rows, width, std=spread / math.sqrt(width)), rig.parameter("head", vocab, width)
    losses = rig.backend.empty((rows,), rig.wide)
    ops.vocabulary_loss(x, head, rig.indices(_targets(rig, rows, vocab)), losses)
    rig.keep(losses=losses)
    rig.extra_loss = rig.results["losses"].sum()


def _update(
    rig: Rig, size: int, rule: str, max_norm: float = 1.0, narrow: bool = False, shape: tuple[int, int] = (1, 1)
) -> None:
    """Four steps, of which the second has a gradient that is not finite. `narrow` moments have the activations' type.

    Muon takes all of the elements, as matrices of that shape in reverse order.
    """
    backend, values = rig.backend, rig.array("values", size, wide=True)
    n_decayed = size if rule == "muon" else size * 2 // 3
    flat = Flat(values, backend.zeros((size,), rig.wide), backend.rounded(values, rig.run.dtype), n_decayed, first=77)
    mean, square = (backend.zeros((size,), rig.run.dtype if narrow else rig.wide) for _ in range(2))
    status = backend.zeros((len(Status),), rig.wide)
    for step in range(4):
        spoilt = np.where(np.arange(size) == size // 2, np.nan if step == 1 else 0, 0)
        flat.gradients[...] = rig.array(f"gradient {step}", size, wide=True, mean=spoilt)
        controls = backend.asarray([0.125 * (step + 1), 0.25], rig.wide)
        backend.clip_gradient(flat.gradients, controls, status, max_norm)
        if rule == "adamw":
            backend.adamw(flat, (mean, square), controls, status, (0.9, 0.999), 1e-3, 0.1)
        elif rule == "muon":
            starts = tuple(range(0, size, math.prod(shape)))[::-1]
            stack = Stack(*shape, starts, backend.asarray(starts, np.int64), rig.run.dtype)
            backend.muon(flat, mean, stack, controls, status, 0.95, 0.1)
        else:
            backend.sgd(flat, mean if rule == "momentum" else None, controls, status, 0.9, 0.1)
    rig.keep(values=values, mean=mean, square=square, gradients=flat.gradients)
    rig.keep(operand=values if flat.rounded is None else flat.rounded)
    rig.keep(**{place.name: status[place : place + 1] for place in Status})


def _muon(rig: Rig, count: int, rows: int, columns: int, narrow: bool = False) -> None:
    _update(rig, count * rows * columns, "muon", math.inf, narrow, (rows, columns))


def case(run: Callable[..., Tensor | None], *sizes: Any, **options: Any) -> Case:
    """`sizes` and `options` are the arguments of `run` after the rig. They all go into the case's name."""

    def label(value: object) -> str:
        if isinstance(value, Heads):
            return f"{value.n_heads}/{value.n_kv_heads}x{value.head_dim}" + (f"w{value.window}" if value.window else "")
        return "+".join(map(str, value)) if isinstance(value, tuple) else str(value)

    def run_case(rig: Rig, first_micro_batch: bool = False, **arguments: Any) -> Tensor | None:
        rig.first_micro_batch = first_micro_batch
        return run(rig, **arguments)

    arguments = dict(zip(list(inspect.signature(run).parameters)[1:], sizes, strict=False)) | options
    name = ",".join(f"{key}={label(value)}" for key, value in arguments.items())
    return Case(f"{run.__name__[1:]}:{name}", partial(run_case, **arguments))


def forward_only(*cases: Case) -> list[Case]:
    return [replace(each, differentiable=False) for each in cases]


_EXPERT_SIZES = [(1, 1, 1, 1, 1), (263, 3, 2, 64, 32), (67, 3, 1, 19, 23)]
CASES = [
    *(case(_dense, *sizes) for sizes in [(1, 1, 1), (3, 64, 70), (128, 64, 192), (13, 2311, 43), (2311, 19, 83)]),
    *(case(_dense, *sizes, bias=True) for sizes in [(1, 131, 197), (3, 307, 311), (211, 130, 101)]),
    case(_dense, 67, 37, 5, wide=True),
    case(_dense, 11, 24, 2311),
    case(_dense, 13, 24, 2311, bias=True, first_micro_batch=True),
    case(_lora, 1, 2, rank=2, widths=(2,)),
    case(_lora, 37, 19, rank=3, widths=(5, 67), gap=3),
    case(_lora, 263, 130, rank=24, widths=(134, 22, 22), gap=5),
    case(_lora, 25, 64, rank=70, widths=(64, 64), first_micro_batch=True),
    *(case(_embedding, *sizes) for sizes in [(1, 1, 1), (67, 13, 131)]),
    *(case(run, *sizes) for run in (_some_rows, _add) for sizes in [(1, 1), (37, 131)]),
    *(case(_rms_norm, *sizes) for sizes in [(1, 1), (67, 131), (5, 4099)]),
    case(_rms_norm, 131, 64, branch=False),
    *(case(_swiglu, *sizes) for sizes in [(1, 1), (5, 3072)]),
    *(case(_swiglu, *sizes, scaled=True) for sizes in [(37, 131), (3, 4099)]),
    case(_swiglu, 16, 64, spread=60.0),
    *(case(_activate, 13, 7, name) for name in operands.ACTIVATIONS[:-1]),
    *(case(_activate, 37, 31, name, spread=100.0) for name in ("swish", "softmax")),
    *(case(_row_loss, 1, 1, name) for name in operands.LOSSES[:2]),
    *(case(_row_loss, 13, 7, name, weighted=True) for name in operands.LOSSES),
    *(case(_row_loss, 13, 7, name, spread=100.0) for name in operands.LOSSES[1:]),
    *(case(_dropout, *sizes) for sizes in [(1, 7), (37, 131)]),
    case(_norm_rope, 1, Heads(1, 1, 2), bias=True, norm=True),
    case(_norm_rope, 37, Heads(3, 1, 38), bias=True, norm=True),
    case(_norm_rope, 131, Heads(4, 2, 64), bias=True, norm=False),
    case(_norm_rope, 67, Heads(2, 1, 128), bias=False, norm=True),
    *(case(_attention, 1, seq, Heads(1, 1, head_dim)) for seq, head_dim in [(1, 2), (601, 16), (19, 258)]),
    case(_attention, 2, 37, Heads(4, 2, 32)),
    case(_attention, 1, 67, Heads(3, 1, 48)),
    case(_attention, 1, 128, Heads(2, 2, 64)),
    case(_attention, 1, 131, Heads(2, 1, 128)),
    case(_attention, 2, 19, Heads(2, 1, 22), spread=2.0),
    case(_attention, 1, 263, Heads(1, 1, 32, window=70)),
    case(_attention, 1, 67, Heads(2, 1, 16, window=3)),
    case(_attention, 2, 67, Heads(2, 1, 16), example=3),
    case(_attention, 2, 151, Heads(4, 2, 16, window=40), example=90),
    case(_attention, 2, 331, Heads(1, 1, 16), example=45),
    case(_attention, 1, 331, Heads(1, 1, 16), example=200),
    case(_route, 1, 1, n_experts=1, k=1, renormalise=False),
    case(_route, 3, 37, n_experts=7, k=2),
    case(_route, 3, 131, n_experts=4, k=1, renormalise=False),
    case(_route, 1, 5, n_experts=37, k=3, renormalise=False),
    *(case(_experts, *sizes, combine=x) for x in (False, True) for sizes in _EXPERT_SIZES),
    *(case(_experts, 37, 5, 2, 67, 131, combine=x, empty=(0, 2, 4)) for x in (False, True)),
    *(case(_experts, 5, 13, 3, 131, 19, combine=x, first_micro_batch=True) for x in (False, True)),
    *(case(_vocabulary_loss, *sizes) for sizes in [(1, 1, 2), (5, 8, 50257)]),
    case(_vocabulary_loss, 37, 24, 131, chunks=3),
    case(_vocabulary_loss, 16, 64, 256, spread=3.0),
    case(_vocabulary_loss, 19, 8, 2311, chunks=2, first_micro_batch=True),
]
CASES += forward_only(
    case(_round_into, 1, False),
    case(_round_into, 20011, True),
    *(case(_copies, *sizes) for sizes in [(1, 1), (37, 131)]),
    case(_cached_attention, (0,), Heads(1, 1, 2)),
    case(_cached_attention, (131, 0, 37), Heads(4, 2, 48)),
    case(_cached_attention, (67, 2), Heads(3, 1, 128, window=5)),
    case(_cached_attention, (19,), Heads(17, 1, 160)),
    case(_cached_attention, (419, 3), Heads(2, 1, 22)),
    case(_cached_attention, (331,), Heads(2, 2, 16, window=263)),
    *(case(_new_token, batch, heads) for batch, heads in [(1, Heads(1, 1, 2)), (5, Heads(6, 2, 38))]),
    *(case(_inference, *sizes, int8=x, decoding=True) for x in (False, True) for sizes in [(1, 1, 1), (7, 307, 131)]),
    *(case(_inference, 19, 67, 37, n_experts=3, int8=x, decoding=True) for x in (False, True)),
    case(_inference, 2, 128, 263, int8=True, decoding=True),
    case(_inference, 37, 19, 5, int8=False, decoding=True),
    case(_inference, 37, 131, 67, int8=True, decoding=False),
    case(_inference, 37, 67, 70, int8=True, decoding=False, n_experts=3),
    case(_sample, 1, 1),
    case(_sample, 3, 4099, temperature=0, repetition_penalty=2),
    case(_sample, 5, 4099, min_p=0.02),
    case(_sample, 3, 131, temperature=1e30, top_k=7),
    case(_sample, 3, 307, temperature=2, top_k=100, top_p=0.7, repetition_penalty=1.5),
    case(_route_ties, 67, n_experts=5, k=3),
    *(case(_update, size, rule) for size, rule in [(1, "adamw"), (70001, "adamw"), (4099, "momentum")]),
    case(_update, 131, "adamw", max_norm=math.inf),
    case(_update, 4099, "sgd", max_norm=1000.0),
    case(_update, 4099, "adamw", max_norm=math.inf, narrow=True),
    case(_update, 131, "momentum", narrow=True),
    *(case(_muon, *sizes) for sizes in [(2, 1, 37), (1, 197, 131), (2, 64, 64), (2, 1031, 3)]),
    case(_muon, 3, 37, 67, narrow=True),
)

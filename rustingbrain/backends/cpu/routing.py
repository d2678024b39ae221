"""Which experts each token goes to."""

import numpy as np

from ..operands import FLOAT32, Array, DType, RouterLoss, Routing
from . import memory
from .launch import PoolBackend, kernel, task_rows
from .loss import exponentials
from .simd import at, load, store
from .target import LANES

TASK_TOKENS = 128


@kernel
def _choose(
    task: int, thread: int, logits: Array, renormalise: bool, experts: Array, gates: Array, scratch: Array
) -> None:
    n, k, weights = logits.shape[1], experts.shape[1], at(scratch, thread)
    for token in task_rows(task, TASK_TOKENS, len(logits)):
        total, chosen_total = exponentials(at(logits, token), n, weights)[0], 0.0
        for choice in range(k):
            best = -1
            for expert in range(n):
                if weights[expert] != -1 and (best < 0 or logits[token, expert] > logits[token, best]):
                    best = expert
            experts[token, choice], gates[token, choice] = best, weights[best]
            chosen_total += weights[best]
            weights[best] = -1  # taken
        for choice in range(k):
            gates[token, choice] /= chosen_total if renormalise else total


@kernel
def _sort(
    task: int, thread: int, experts: Array, token_gates: Array, slots: Array, tokens: Array, offsets: Array,
    gates: Array,
) -> None:  # fmt: skip
    """A counting sort, as one task. offsets[e + 1] starts as expert e's first slot and is advanced to its end."""
    for i in range(len(offsets)):
        offsets[i] = 0
    for token in range(len(experts)):
        for choice in range(experts.shape[1]):
            offsets[experts[token, choice] + 1] += 1
    first = 0
    for i in range(1, len(offsets)):
        offsets[i], first = first, first + offsets[i]
    for token in range(len(experts)):
        for choice in range(experts.shape[1]):
            slot = offsets[experts[token, choice] + 1]
            offsets[experts[token, choice] + 1] += 1
            slots[token, choice], tokens[slot], gates[slot] = slot, token, token_gates[token, choice]


@kernel
def _backward(
    task: int, thread: int, dgates: Array, routing: tuple[Array, Array, Array, Array, bool],
    loss: tuple[Array, int, float, float], dlogits: Array, scratch: Array,
) -> None:  # fmt: skip
    """One sequence a task, since the balance loss is by sequence."""
    logits, experts, slots, gates, renormalise = routing
    targets, seq_len, balance, z = loss
    n, k = logits.shape[1], experts.shape[1]
    weights, counts, result = at(scratch, thread, 0), at(scratch, thread, 1), at(scratch, thread, 2)
    for expert in range(n):
        counts[expert] = 0
    assignments = 0
    for token in task_rows(task, seq_len, len(targets)):
        for choice in range(k if targets[token] >= 0 else 0):
            counts[experts[token, choice]] += 1
            assignments += 1
    per_count = balance * n / max(assignments, 1)

    for token in task_rows(task, seq_len, len(logits)):
        total, lse = exponentials(at(logits, token), n, weights)
        mean = mean_count = 0.0
        for choice in range(k):
            mean += gates[slots[token, choice]] * dgates[slots[token, choice]]
        for expert in range(n):
            mean_count += weights[expert] * counts[expert] / total
        real = targets.size > 0 and targets[token] >= 0
        for expert in range(n):
            pull = per_count * (counts[expert] - mean_count) + 2 * z * lse if real else 0
            result[expert] = weights[expert] / total * (pull if renormalise else pull - mean)
        for choice in range(k):
            slot = slots[token, choice]
            result[experts[token, choice]] += gates[slot] * (dgates[slot] - mean if renormalise else dgates[slot])
        for j in range(0, n, LANES):
            store(at(dlogits, token), j, n, load(result, j, n))


def route(backend: PoolBackend, logits: Array, k: int, renormalise: bool) -> Routing:
    n_tokens, n_experts = logits.shape
    experts, slots = backend.empty((n_tokens, k), np.int32), backend.empty((n_tokens, k), np.int32)
    token_gates, gates = backend.empty((n_tokens, k), FLOAT32), backend.empty((n_tokens * k,), FLOAT32)
    tokens, offsets = backend.empty((n_tokens * k,), np.int32), backend.empty((n_experts + 1,), np.int32)
    (scratch,) = memory.scratches(backend.threads, ((n_experts,), FLOAT32))
    _choose(backend.threads, -(-n_tokens // TASK_TOKENS), logits, renormalise, experts, token_gates, scratch)
    _sort(1, 1, experts, token_gates, slots, tokens, offsets, gates)
    return Routing(logits, experts, slots, tokens, offsets, gates, renormalise)


def route_backward(
    backend: PoolBackend, dgates: Array, routing: Routing, loss: RouterLoss | None, dtype: DType
) -> Array:
    n_tokens, n_experts = routing.logits.shape
    loss = loss or RouterLoss(np.empty(0, np.int32), TASK_TOKENS, 0, 0)
    dlogits = backend.empty((n_tokens, n_experts), dtype)
    _backward(
        backend.threads,
        -(-n_tokens // loss.seq_len),
        dgates,
        (routing.logits, routing.experts, routing.slots, routing.gates, routing.renormalise),
        (loss.targets, loss.seq_len, float(loss.balance), float(loss.z)),
        dlogits,
        *memory.scratches(backend.threads, ((3, n_experts), FLOAT32)),
    )
    return dlogits

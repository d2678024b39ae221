"""Which experts each token goes to."""

from typing import TYPE_CHECKING

import numpy as np

from ..operands import Array, DType, RouterLoss, Routing
from .loss import softmax

if TYPE_CHECKING:
    from ..base import Backend


def route(backend: "Backend", logits: Array, k: int, renormalise: bool) -> Routing:
    """Each token's k largest wide logits, ties to the lower index, gated by the softmax over all experts.

    Indices stay in range even for logits that are not finite.
    """
    xp = backend.xp
    n_tokens, n_experts = logits.shape
    experts = xp.argsort(-logits, axis=1, kind="stable")[:, :k].astype(np.int32, order="C")
    gates = softmax(xp, logits)[0][xp.arange(n_tokens)[:, None], experts]
    if renormalise:
        gates /= gates.sum(axis=1, keepdims=True)
    order = xp.argsort(experts.ravel(), kind="stable")
    slots = xp.empty(n_tokens * k, np.int32)
    slots[order] = xp.arange(n_tokens * k, dtype=np.int32)
    offsets = xp.searchsorted(experts.ravel()[order], xp.arange(n_experts + 1, dtype=np.int32))
    tokens, offsets = (order // k).astype(np.int32), offsets.astype(np.int32)
    return Routing(logits, experts, slots.reshape(n_tokens, k), tokens, offsets, gates.ravel()[order], renormalise)


def route_backward(backend: "Backend", dgates: Array, routing: Routing, loss: RouterLoss | None, dtype: DType) -> Array:
    """The gradient of the logits in `dtype`, that of the router's own losses included."""
    xp = backend.xp
    (n_tokens, n_experts), k = routing.logits.shape, routing.experts.shape[1]
    probabilities, lse = softmax(xp, routing.logits)
    chosen = xp.arange(n_tokens)[:, None], routing.experts
    gates, dgates = routing.gates[routing.slots], dgates[routing.slots]

    # Gates are a softmax too: over the chosen experts if renormalised, else over all.
    dlogits = xp.zeros_like(probabilities)
    dlogits[chosen] = gates * dgates
    mean = (gates * dgates).sum(axis=1, keepdims=True)
    if routing.renormalise:
        dlogits[chosen] -= gates * mean
    else:
        dlogits -= probabilities * mean

    if loss is not None:
        real = (loss.targets >= 0).astype(lse.dtype)[:, None]
        assigned = xp.zeros_like(probabilities)
        assigned[chosen] = xp.broadcast_to(real, (n_tokens, k))
        counts = assigned.reshape(-1, loss.seq_len, n_experts).sum(axis=1)
        shares = counts / xp.maximum(counts.sum(axis=1, keepdims=True), 1)
        dprobabilities = loss.balance * n_experts * shares[xp.arange(n_tokens) // loss.seq_len]
        dprobabilities -= (probabilities * dprobabilities).sum(axis=1, keepdims=True)
        dlogits += real * probabilities * (dprobabilities + 2 * loss.z * lse)
    return dlogits.astype(dtype, copy=False)

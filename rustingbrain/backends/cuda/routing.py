"""Which experts each token goes to, by a counting sort that never leaves the device.

A tile is [tokens, experts]. One pass chooses and counts in each tile, one sums the counts of earlier tiles, and the
last gives out slots. No atomic operation takes part, so the order is that of the tokens.
"""

import numpy as np
import triton
import triton.language as tl
from triton.language import constexpr

from ..operands import FLOAT32, Array, DType, RouterLoss, Routing
from .launch import TritonBackend, cdiv, load_float32, my_tile, power_of_two

TILE_ELEMENTS = 1024
SCAN = constexpr(256)


@triton.jit
def _choose(logits, experts, counts, n_tokens, K: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    """counts is [experts, tiles]."""
    token, expert, inside = my_tile(n_tokens, WIDTH, ROWS, BLOCK)
    x = load_float32(logits + token * WIDTH + expert, inside)
    x, free = tl.where(x == x, x, float("-inf")), inside  # NaN ranks last, so that some expert always wins
    for choice in range(K):
        best = tl.max(tl.where(free, x, float("-inf")), 1, keep_dims=True)
        winner = tl.min(tl.where(free & (x == best), expert, BLOCK), 1, keep_dims=True)
        tl.store(experts + token * K + choice, winner, token < n_tokens)
        free &= expert != winner
    count = tl.sum((inside ^ free).to(tl.int32), 0, keep_dims=True)
    tl.store(counts + expert * tl.num_programs(0) + tl.program_id(0), count, expert < WIDTH)


@triton.jit
def _scan(counts, earlier, totals, n_tiles):
    """For one expert: how many tokens it has in the tiles before each, and in all."""
    total = 0
    for start in range(0, n_tiles, SCAN):
        tile = start + tl.arange(0, SCAN)
        at = tl.program_id(0) * n_tiles + tile
        count = tl.load(counts + at, tile < n_tiles, other=0)
        tl.store(earlier + at, total + tl.cumsum(count, 0) - count, tile < n_tiles)
        total += tl.sum(count)
    tl.store(totals + tl.program_id(0), total)


@triton.jit
def _choices(experts, token, expert, present, K, ROWS, BLOCK):
    """Which of its token's K choices each expert is, or -1."""
    choices = tl.full([ROWS, BLOCK], -1, tl.int32)
    for choice in range(K):
        choices = tl.where(expert == tl.load(experts + token * K + choice, present, other=-1), choice, choices)
    return choices


@triton.jit
def _my_tokens(logits, experts, n_tokens, K, WIDTH, ROWS, BLOCK):
    """This program's tile, its `_choices`, and the softmax and logsumexp of its logits."""
    token, expert, inside = my_tile(n_tokens, WIDTH, ROWS, BLOCK)
    choices = _choices(experts, token, expert, token < n_tokens, K, ROWS, BLOCK)
    x = tl.where(expert < WIDTH, load_float32(logits + token * WIDTH + expert, inside), float("-inf"))
    peak = tl.max(x, 1, keep_dims=True)
    weights = tl.exp(x - peak)
    total = tl.sum(weights, 1, keep_dims=True)
    return token, expert, inside, choices, weights / total, peak + tl.log(total)


@triton.jit
def _place(
    logits, experts, earlier, totals, slots, tokens, offsets, gates, n_tokens,
    RENORMALISE: constexpr, K: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr,
):  # fmt: skip
    token, expert, _, choices, gate, _ = _my_tokens(logits, experts, n_tokens, K, WIDTH, ROWS, BLOCK)
    total = tl.load(totals + expert, expert < WIDTH, other=0)
    ends = tl.cumsum(total, 1)
    if tl.program_id(0) == 0:
        tl.store(offsets, 0)
        tl.store(offsets + 1 + expert, ends, expert < WIDTH)
    chosen = choices >= 0
    before = tl.load(earlier + expert * tl.num_programs(0) + tl.program_id(0), expert < WIDTH, other=0)
    slot = ends - total + before + tl.cumsum(chosen.to(tl.int32), 0) - 1
    if RENORMALISE:
        gate /= tl.sum(tl.where(chosen, gate, 0.0), 1, keep_dims=True)
    tl.store(slots + token * K + choices, slot, chosen)
    tl.store(tokens + slot, token.to(tl.int32), chosen)
    tl.store(gates + slot, gate, chosen)


@triton.jit
def _shares(experts, targets, shares, seq_len, K: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    """Each expert's share of the assignments of one sequence's real tokens."""
    sequence, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    assigned = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, seq_len, ROWS):
        position = start + tl.arange(0, ROWS)[:, None]
        token = sequence * seq_len + position
        real = tl.load(targets + token, position < seq_len, other=-1) >= 0
        assigned += tl.where(_choices(experts, token, expert, real, K, ROWS, BLOCK) >= 0, 1.0, 0.0)
    counts = tl.sum(assigned, 0, keep_dims=True)
    tl.store(shares + sequence * WIDTH + expert, counts / tl.maximum(tl.sum(counts), 1.0), expert < WIDTH)


@triton.jit
def _route_backward(
    dgates, logits, experts, slots, gates, dlogits, targets, shares, seq_len, balance, z, n_tokens,
    RENORMALISE: constexpr, K: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr,
):  # fmt: skip
    token, expert, inside, choices, probabilities, lse = _my_tokens(logits, experts, n_tokens, K, WIDTH, ROWS, BLOCK)
    slot = tl.load(slots + token * K + choices, choices >= 0, other=0)
    gate = load_float32(gates + slot, choices >= 0)
    result = gate * load_float32(dgates + slot, choices >= 0)
    # Gates are a softmax too: over the chosen experts if renormalised, else over all.
    result -= (gate if RENORMALISE else probabilities) * tl.sum(result, 1, keep_dims=True)
    if targets is not None:
        dprobabilities = balance * WIDTH * load_float32(shares + token // seq_len * WIDTH + expert, inside)
        dprobabilities -= tl.sum(probabilities * dprobabilities, 1, keep_dims=True)
        real = tl.load(targets + token, token < n_tokens, other=-1) >= 0
        result += tl.where(real, probabilities * (dprobabilities + 2 * z * lse), 0.0)
    tl.store(dlogits + token * WIDTH + expert, result, inside)


@triton.jit
def my_expert(offsets, n_experts, tile, EXPERTS, M):
    """Whose tile of M slots that is, its first slot, and where the expert's end. Past the last tile there are none."""
    each = tl.arange(0, EXPERTS)
    sizes = tl.load(offsets + each + 1, each < n_experts, other=0) - tl.load(offsets + each, each < n_experts, other=0)
    tiles = tl.cdiv(sizes, M)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32))
    first = tl.load(offsets + expert, expert < n_experts, other=0) + (tile - tl.sum(tl.where(passed, tiles, 0))) * M
    return expert, first, tl.load(offsets + expert + 1, expert < n_experts, other=0)


@triton.jit
def indexed(index, slot, present):
    if index is not None:
        slot = tl.load(index + slot, present, other=0)
    return slot.to(tl.int64)


def _tile(n_experts: int, k: int) -> dict[str, int]:
    block = power_of_two(n_experts)
    return dict(K=k, WIDTH=n_experts, ROWS=min(cdiv(TILE_ELEMENTS, block), 128), BLOCK=block, warps=4)


def route(backend: TritonBackend, logits: Array, k: int, renormalise: bool) -> Routing:
    (n_tokens, n_experts), tile = logits.shape, _tile(logits.shape[1], k)
    n_tiles = cdiv(n_tokens, tile["ROWS"])
    experts, slots = (backend.empty((n_tokens, k), np.int32) for _ in range(2))
    counts, earlier = (backend.empty((n_experts, n_tiles), np.int32) for _ in range(2))
    totals, offsets, tokens = (backend.empty((size,), np.int32) for size in (n_experts, n_experts + 1, n_tokens * k))
    gates = backend.empty(tokens.shape, FLOAT32)
    backend.launch_tiles(_choose, logits.shape, logits, experts, counts, **tile)
    backend.launch(_scan, (n_experts,), counts, earlier, totals, n_tiles)
    arrays = logits, experts, earlier, totals, slots, tokens, offsets, gates
    backend.launch_tiles(_place, logits.shape, *arrays, RENORMALISE=renormalise, **tile)
    return Routing(logits, experts, slots, tokens, offsets, gates, renormalise)


def route_backward(
    backend: TritonBackend, dgates: Array, routing: Routing, loss: RouterLoss | None, dtype: DType
) -> Array:
    shape = n_tokens, n_experts = routing.logits.shape
    dlogits, tile = backend.empty(shape, dtype), _tile(n_experts, routing.experts.shape[1])
    terms: tuple = (None,) * 5
    if loss is not None:
        shares = backend.empty((n_tokens // loss.seq_len, n_experts), FLOAT32)
        backend.launch(_shares, (len(shares),), routing.experts, loss.targets, shares, loss.seq_len, **tile)
        terms = loss.targets, shares, loss.seq_len, float(loss.balance), float(loss.z)
    arrays = dgates, routing.logits, routing.experts, routing.slots, routing.gates, dlogits
    backend.launch_tiles(_route_backward, shape, *arrays, *terms, RENORMALISE=routing.renormalise, **tile)
    return dlogits

"""Flash attention: scores exist one tile at a time, in registers, and tiles that the mask hides are never visited.

Queries, keys and values are read where they lie in the fused rows, so a shared key head is never repeated. A program
owns M rows of one head, padded to N columns, and takes K rows of the other side a turn. Scores are kept in units of
log 2, for the hardware's exp2. WINDOW and `reach` are None when every earlier key is seen.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr

from .launch import dot

LOG2_E = constexpr(math.log2(math.e))
SCAN = constexpr(512)
"""Keys whose reach is read at a time."""


@triton.jit
def _rows(head, start, stop, STRIDE, DIM, ROWS, N):
    """Pointers to ROWS rows of a head, and which elements exist. Only the scalar part of the offset needs 64 bits."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, N)[None, :]
    return head + tl.cast(start, tl.int64) * STRIDE + (row * STRIDE + column), (start + row < stop) & (column < DIM)


@triton.jit
def _load(head, start, stop, STRIDE, DIM, ROWS, N):
    pointers, inside = _rows(head, start, stop, STRIDE, DIM, ROWS, N)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def _store(head, values, start, stop, STRIDE, DIM, ROWS, N):
    pointers, inside = _rows(head, start, stop, STRIDE, DIM, ROWS, N)
    tl.store(pointers, values, inside)


@triton.jit
def _last_queries(reach, key, stop):
    """The last query that sees each key."""
    return tl.where(key < stop, key + tl.load(reach + key, key < stop, other=0), -1)


@triton.jit
def _gap(reach, first_query, K):
    """The start and length, in whole tiles, of the first run of keys that no query from `first_query` on sees.

    In a packed sequence that is all between the start that its examples share and the query's own example. The loops
    step over it by arithmetic, since a branch in them would keep their loads from being pipelined.
    """
    low, high = first_query, first_query
    for start in range(0, first_query, SCAN):
        key = start + tl.arange(0, SCAN)
        seen = _last_queries(reach, key, first_query) >= first_query
        low = tl.minimum(low, tl.min(tl.where(seen, first_query, key), 0))
        high = tl.minimum(high, tl.min(tl.where(seen & (key > low), key, first_query), 0))
    low = tl.cdiv(low, K) * K
    return low, tl.maximum(high // K * K - low, 0)


@triton.jit
def _hide(scores, query, key, reach, stop, WINDOW):
    seen = key <= query
    if reach is not None:
        seen &= query <= _last_queries(reach, key, stop)
    if WINDOW is not None:
        seen &= query - key < WINDOW
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def _my_work(seq_len, HEADS, M):
    """Sequence, head and tile. Heads that share keys run together, and so do the tiles of a sequence."""
    n_tiles, rest = tl.cdiv(seq_len, M), tl.program_id(0) // HEADS
    return (rest // n_tiles).to(tl.int64), tl.program_id(0) % HEADS, rest % n_tiles


@triton.jit
def _key_range(first_query, reach, WINDOW, K):
    """The first key that queries from `first_query` on may see, the first that needs a mask, and their `_gap`."""
    gap, skipped = 0, 0
    if reach is not None:
        first, masked = 0, 0
        gap, skipped = _gap(reach, first_query, K)
    elif WINDOW is None:
        first, masked = 0, first_query // K * K
    else:
        first = tl.maximum(first_query - WINDOW + 1, 0) // K * K
        masked = first
    return first, masked, gap, skipped


@triton.jit
def _attend(q, query, keys, values, first_query, stop, reach, STRIDE, DIM, WINDOW, M, N, K):
    """The online softmax of queries at positions `query` [M, 1] over keys below `stop`: results and logsumexp."""
    first, masked, gap, skipped = _key_range(first_query, reach, WINDOW, K)
    # The peak starts finite, because a window can hide a whole tile from a row.
    peak, total, y = tl.full([M], -1e30, tl.float32), tl.zeros([M], tl.float32), tl.zeros([M, N], tl.float32)
    for MASK in tl.static_range(0 if WINDOW is None and reach is None else 1, 2):
        for turn in range(masked if MASK else first, stop - skipped if MASK else masked, K):
            start = turn if reach is None else tl.where(turn < gap, turn, turn + skipped)
            scores = dot(q, tl.trans(_load(keys, start, stop, STRIDE, DIM, K, N)), None)
            if MASK:
                scores = _hide(scores, query, start + tl.arange(0, K)[None, :], reach, stop, WINDOW)
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (LOG2_E * DIM**-0.5))
            weights, fade = tl.exp2(scores * (LOG2_E * DIM**-0.5) - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * fade + tl.sum(weights, 1)
            y = dot(weights.to(q.dtype), _load(values, start, stop, STRIDE, DIM, K, N), y * fade[:, None])
    return y / total[:, None], (peak + tl.log2(total)) / LOG2_E


@triton.jit
def forward(
    qkv,
    y,
    lse,
    reach,
    seq_len,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    DIM: constexpr,
    WINDOW: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
):
    WIDTH: constexpr = (HEADS + 2 * KV_HEADS) * DIM
    sequence, head, tile = _my_work(seq_len, HEADS, M)
    start = (tl.cdiv(seq_len, M) - 1 - tile) * M  # the longest rows first, so that no long one is left to the end
    query, rows = start + tl.arange(0, M), qkv + sequence * seq_len * WIDTH
    q = _load(rows + head * DIM, start, seq_len, WIDTH, DIM, M, N)
    keys, stop = rows + (HEADS + head // (HEADS // KV_HEADS)) * DIM, tl.minimum(start + M, seq_len)
    if reach is not None:
        reach += sequence * seq_len
    values = keys + KV_HEADS * DIM
    result, sums = _attend(q, query[:, None], keys, values, start, stop, reach, WIDTH, DIM, WINDOW, M, N, K)
    _store(y + (sequence * seq_len * HEADS + head) * DIM, result, start, seq_len, HEADS * DIM, DIM, M, N)
    tl.store(lse + (sequence * HEADS + head) * seq_len + query, sums, query < seq_len)


@triton.jit
def cached(
    qkv,
    positions,
    cache,
    y,
    lse,
    capacity,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    DIM: constexpr,
    WINDOW: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
):
    """One token a sequence. The rows of a tile are the query heads that share a key head.

    The grid's second axis cuts the keys into parts, each with its own y and, if there are several, its logsumexp.
    """
    GROUP: constexpr = HEADS // KV_HEADS
    STRIDE: constexpr = 2 * KV_HEADS * DIM
    sequence, kv_head, tile = _my_work(GROUP, KV_HEADS, M)
    stop, part, parts = tl.load(positions + sequence) + 1, tl.program_id(1), tl.num_programs(1)
    seen = stop if WINDOW is None else tl.minimum(stop, WINDOW)
    size = tl.cdiv(seen, parts * K) * K
    count = tl.maximum(tl.minimum(seen - part * size, size), 0)
    q = _load(qkv + (sequence * (HEADS + 2 * KV_HEADS) + kv_head * GROUP) * DIM, tile * M, GROUP, DIM, DIM, M, N)
    keys = cache + (sequence * capacity + stop - seen + part * size) * STRIDE + kv_head * DIM
    last, values = tl.maximum(count - 1, 0), keys + KV_HEADS * DIM
    result, sums = _attend(
        q, tl.full([M, 1], 0, tl.int32) + last, keys, values, last, count, None, STRIDE, DIM, None, M, N, K
    )
    first_head, head = (sequence * parts + part) * HEADS + kv_head * GROUP, tile * M + tl.arange(0, M)
    _store(y + first_head * DIM, tl.where(count > 0, result, 0.0), tile * M, GROUP, DIM, DIM, M, N)
    if lse is not None:
        tl.store(lse + first_head + head, sums, head < GROUP)


@triton.jit
def join(parts, lse, y, n_parts, HEADS: constexpr, DIM: constexpr, PARTS: constexpr, N: constexpr):
    """One head of one sequence, from the parts that `cached` left. An empty part has a logsumexp of minus infinity."""
    head, part, column = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, N)
    at = (head // HEADS * n_parts + part) * HEADS + head % HEADS
    sums = tl.load(lse + at, part < n_parts, other=float("-inf"))
    shares = tl.exp(sums - tl.max(sums))
    results = tl.load(parts + at[:, None] * DIM + column, (part < n_parts)[:, None] & (column < DIM), other=0.0)
    tl.store(y + head * DIM + column, tl.sum(results * shares[:, None], 0) / tl.sum(shares), column < DIM)


@triton.jit
def query_gradient(
    dy,
    qkv,
    y,
    lse,
    means,
    dqkv,
    reach,
    seq_len,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    DIM: constexpr,
    WINDOW: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
):
    """Also writes `means`, shaped as lse: each row's mean gradient of its weights, which the keys' gradient needs."""
    WIDTH: constexpr = (HEADS + 2 * KV_HEADS) * DIM
    sequence, head, tile = _my_work(seq_len, HEADS, M)
    own = (tl.cdiv(seq_len, M) - 1 - tile) * M
    query, rows, y_at = own + tl.arange(0, M), sequence * seq_len * WIDTH, (sequence * seq_len * HEADS + head) * DIM
    q = _load(qkv + rows + head * DIM, own, seq_len, WIDTH, DIM, M, N)
    upstream = _load(dy + y_at, own, seq_len, HEADS * DIM, DIM, M, N)
    mean = tl.sum(upstream.to(tl.float32) * _load(y + y_at, own, seq_len, HEADS * DIM, DIM, M, N).to(tl.float32), 1)
    statistics = (sequence * HEADS + head) * seq_len + query
    tl.store(means + statistics, mean, query < seq_len)
    sums = tl.load(lse + statistics, query < seq_len, other=0.0) * LOG2_E

    keys, stop = qkv + rows + (HEADS + head // (HEADS // KV_HEADS)) * DIM, tl.minimum(own + M, seq_len)
    if reach is not None:
        reach += sequence * seq_len
    first, masked, gap, skipped = _key_range(own, reach, WINDOW, K)
    dq = tl.zeros([M, N], tl.float32)
    for MASK in tl.static_range(0 if WINDOW is None and reach is None else 1, 2):
        for turn in range(masked if MASK else first, stop - skipped if MASK else masked, K):
            start = turn if reach is None else tl.where(turn < gap, turn, turn + skipped)
            k = _load(keys, start, stop, WIDTH, DIM, K, N)
            exponents = dot(q, tl.trans(k), None) * (LOG2_E * DIM**-0.5) - sums[:, None]
            if MASK:
                exponents = _hide(exponents, query[:, None], start + tl.arange(0, K)[None, :], reach, stop, WINDOW)
            dweights = dot(upstream, tl.trans(_load(keys + KV_HEADS * DIM, start, stop, WIDTH, DIM, K, N)), None)
            dq = dot((tl.exp2(exponents) * (dweights - mean[:, None])).to(k.dtype), k, dq)
    _store(dqkv + rows + head * DIM, dq * DIM**-0.5, own, seq_len, WIDTH, DIM, M, N)


@triton.jit
def key_value_gradient(
    dy,
    qkv,
    lse,
    means,
    dqkv,
    reach,
    seq_len,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    DIM: constexpr,
    WINDOW: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
):
    """Scores are held transposed, [keys, queries]. A program sums over all heads of its group, so needs no atomics.

    Queries past the end load as zeros, and so do their gradients: they add nothing, and need no mask.
    """
    WIDTH: constexpr = (HEADS + 2 * KV_HEADS) * DIM
    GROUP: constexpr = HEADS // KV_HEADS
    sequence, kv_head, tile = _my_work(seq_len, KV_HEADS, M)
    own, rows = tile * M, sequence * seq_len * WIDTH
    k_at, v_at = rows + (HEADS + kv_head) * DIM, rows + (HEADS + KV_HEADS + kv_head) * DIM
    k, v = _load(qkv + k_at, own, seq_len, WIDTH, DIM, M, N), _load(qkv + v_at, own, seq_len, WIDTH, DIM, M, N)
    dk, dv = tl.zeros([M, N], tl.float32), tl.zeros([M, N], tl.float32)
    stop = seq_len if WINDOW is None else tl.minimum(own + M + WINDOW - 1, seq_len)
    if reach is not None:
        reach += sequence * seq_len
        stop = tl.minimum(tl.max(_last_queries(reach, own + tl.arange(0, M), seq_len), 0) + 1, seq_len)
    # One loop over tiles and heads, masked or not: a second would not leave registers for the two results.
    for turn in range(tl.cdiv(stop - own, K) * GROUP):
        start, head = own + turn // GROUP * K, kv_head * GROUP + turn % GROUP
        query, statistics = start + tl.arange(0, K), (sequence * HEADS + head) * seq_len
        q = _load(qkv + rows + head * DIM, start, seq_len, WIDTH, DIM, K, N)
        upstream = _load(dy + (sequence * seq_len * HEADS + head) * DIM, start, seq_len, HEADS * DIM, DIM, K, N)
        sums = tl.load(lse + statistics + query, query < seq_len, other=0.0) * LOG2_E
        mean = tl.load(means + statistics + query, query < seq_len, other=0.0)
        exponents = dot(k, tl.trans(q), None) * (LOG2_E * DIM**-0.5) - sums[None, :]
        if WINDOW is not None or reach is not None or start < own + M:
            exponents = _hide(exponents, query[None, :], own + tl.arange(0, M)[:, None], reach, seq_len, WINDOW)
        weights = tl.exp2(exponents)
        dv = dot(weights.to(q.dtype), upstream, dv)
        dk = dot((weights * (dot(v, tl.trans(upstream), None) - mean[None, :])).to(q.dtype), q, dk)
    _store(dqkv + k_at, dk * DIM**-0.5, own, seq_len, WIDTH, DIM, M, N)
    _store(dqkv + v_at, dv, own, seq_len, WIDTH, DIM, M, N)

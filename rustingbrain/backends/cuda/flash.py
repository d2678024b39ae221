"""Flash attention: scores exist one tile at a time, in registers, and tiles that the mask hides are never visited.

Queries, keys and values are read where they lie in the fused rows, so a shared key head is never repeated. A program
owns M rows of one head, padded to N columns, and takes K rows of the other side a turn. Scores are kept in units of
log 2, for the hardware's exp2. HEADS is the layer's `Heads`. `reach` is None unless the sequences are packed.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr

from .launch import dot, load_float32, my_tile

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
def _my_work(n_rows, N_HEADS, M):
    """Sequence, head and tile. Heads that share keys run together, and so do the tiles of a sequence."""
    n_tiles, rest = tl.cdiv(n_rows, M), tl.program_id(0) // N_HEADS
    return (rest // n_tiles).to(tl.int64), tl.program_id(0) % N_HEADS, rest % n_tiles


@triton.jit
def _my_queries(qkv, seq_len, HEADS, M, N):
    """Sequence, head, the first query's position, the queries, and a pointer to the keys that they see."""
    sequence, head, tile = _my_work(seq_len, HEADS.n_heads, M)
    first = (tl.cdiv(seq_len, M) - 1 - tile) * M  # the longest rows first, so that no long one is left to the end
    rows = qkv + sequence * seq_len * HEADS.width
    q = _load(rows + head * HEADS.head_dim, first, seq_len, HEADS.width, HEADS.head_dim, M, N)
    return sequence, head, first, q, rows + (HEADS.n_heads + head // HEADS.group) * HEADS.head_dim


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
def forward(qkv, y, lse, reach, seq_len, HEADS: constexpr, M: constexpr, N: constexpr, K: constexpr):
    DIM: constexpr = HEADS.head_dim
    sequence, head, first, q, keys = _my_queries(qkv, seq_len, HEADS, M, N)
    query, stop = first + tl.arange(0, M), tl.minimum(first + M, seq_len)
    if reach is not None:
        reach += sequence * seq_len
    values = keys + HEADS.kv_width
    result, sums = _attend(q, query[:, None], keys, values, first, stop, reach, HEADS.width, DIM, HEADS.window, M, N, K)
    _store(y + (sequence * seq_len * HEADS.n_heads + head) * DIM, result, first, seq_len, HEADS.q_width, DIM, M, N)
    tl.store(lse + (sequence * HEADS.n_heads + head) * seq_len + query, sums, query < seq_len)


@triton.jit
def cached(qkv, positions, cache, y, lse, capacity, HEADS: constexpr, M: constexpr, N: constexpr, K: constexpr):
    """One token a sequence. The rows of a tile are the query heads that share a key head.

    The grid's second axis cuts the keys into parts, each with its own y and, if there are several, its logsumexp.
    """
    DIM: constexpr = HEADS.head_dim
    GROUP: constexpr = HEADS.group
    STRIDE: constexpr = 2 * HEADS.kv_width
    sequence, kv_head, tile = _my_work(GROUP, HEADS.n_kv_heads, M)
    stop, part, parts = tl.load(positions + sequence) + 1, tl.program_id(1), tl.num_programs(1)
    seen = stop if HEADS.window is None else tl.minimum(stop, HEADS.window)
    size = tl.cdiv(seen, parts * K) * K
    count = tl.maximum(tl.minimum(seen - part * size, size), 0)
    q = _load(qkv + sequence * HEADS.width + kv_head * GROUP * DIM, tile * M, GROUP, DIM, DIM, M, N)
    keys = cache + (sequence * capacity + stop - seen + part * size) * STRIDE + kv_head * DIM
    last, values = tl.maximum(count - 1, 0), keys + HEADS.kv_width
    result, sums = _attend(
        q, tl.full([M, 1], 0, tl.int32) + last, keys, values, last, count, None, STRIDE, DIM, None, M, N, K
    )
    first_head, head = (sequence * parts + part) * HEADS.n_heads + kv_head * GROUP, tile * M + tl.arange(0, M)
    _store(y + first_head * DIM, tl.where(count > 0, result, 0.0), tile * M, GROUP, DIM, DIM, M, N)
    if lse is not None:
        tl.store(lse + first_head + head, sums, head < GROUP)


@triton.jit
def join(parts, lse, y, n_parts, HEADS: constexpr, PARTS: constexpr, N: constexpr):
    """One head of one sequence, from the parts that `cached` left. An empty part has a logsumexp of minus infinity."""
    DIM: constexpr = HEADS.head_dim
    head, part, column = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, N)
    at = (head // HEADS.n_heads * n_parts + part) * HEADS.n_heads + head % HEADS.n_heads
    sums = tl.load(lse + at, part < n_parts, other=float("-inf"))
    shares = tl.exp(sums - tl.max(sums))
    results = tl.load(parts + at[:, None] * DIM + column, (part < n_parts)[:, None] & (column < DIM), other=0.0)
    tl.store(y + head * DIM + column, tl.sum(results * shares[:, None], 0) / tl.sum(shares), column < DIM)


@triton.jit
def query_gradient(
    dy, qkv, y, lse, means, dqkv, reach, seq_len, HEADS: constexpr, M: constexpr, N: constexpr, K: constexpr
):
    """Also writes `means`, shaped as lse: each row's mean gradient of its weights, which the keys' gradient needs."""
    DIM: constexpr = HEADS.head_dim
    WIDTH: constexpr = HEADS.width
    sequence, head, own, q, keys = _my_queries(qkv, seq_len, HEADS, M, N)
    query, stop = own + tl.arange(0, M), tl.minimum(own + M, seq_len)
    y_at = (sequence * seq_len * HEADS.n_heads + head) * DIM
    upstream = _load(dy + y_at, own, seq_len, HEADS.q_width, DIM, M, N)
    mean = tl.sum(upstream.to(tl.float32) * _load(y + y_at, own, seq_len, HEADS.q_width, DIM, M, N).to(tl.float32), 1)
    statistics = (sequence * HEADS.n_heads + head) * seq_len + query
    tl.store(means + statistics, mean, query < seq_len)
    sums = tl.load(lse + statistics, query < seq_len, other=0.0) * LOG2_E

    if reach is not None:
        reach += sequence * seq_len
    first, masked, gap, skipped = _key_range(own, reach, HEADS.window, K)
    dq = tl.zeros([M, N], tl.float32)
    for MASK in tl.static_range(0 if HEADS.window is None and reach is None else 1, 2):
        for turn in range(masked if MASK else first, stop - skipped if MASK else masked, K):
            start = turn if reach is None else tl.where(turn < gap, turn, turn + skipped)
            k = _load(keys, start, stop, WIDTH, DIM, K, N)
            exponents = dot(q, tl.trans(k), None) * (LOG2_E * DIM**-0.5) - sums[:, None]
            if MASK:
                key = start + tl.arange(0, K)[None, :]
                exponents = _hide(exponents, query[:, None], key, reach, stop, HEADS.window)
            dweights = dot(upstream, tl.trans(_load(keys + HEADS.kv_width, start, stop, WIDTH, DIM, K, N)), None)
            dq = dot((tl.exp2(exponents) * (dweights - mean[:, None])).to(k.dtype), k, dq)
    _store(dqkv + sequence * seq_len * WIDTH + head * DIM, dq * DIM**-0.5, own, seq_len, WIDTH, DIM, M, N)


@triton.jit
def key_value_gradient(
    dy, qkv, lse, means, dqkv, by_head, reach, seq_len, HEADS: constexpr, M: constexpr, N: constexpr, K: constexpr
):
    """Scores are held transposed, [keys, queries]. No two programs write the same element, so none needs atomics.

    Without `by_head`, a program sums over all the query heads of its group and writes to dqkv. With it, each query head
    has its own programs, which write to by_head [rows, 2, n_heads, head_dim] for `sum_groups`.
    Queries past the end load as zeros, and so do their gradients: they add nothing, and need no mask.
    """
    DIM: constexpr = HEADS.head_dim
    WIDTH: constexpr = HEADS.width
    WINDOW: constexpr = HEADS.window
    MY_HEADS: constexpr = HEADS.group if by_head is None else 1
    if by_head is None:
        sequence, kv_head, tile = _my_work(seq_len, HEADS.n_kv_heads, M)
        first_head = kv_head * HEADS.group
    else:
        # The first keys are seen by the most queries, so the first tiles of all sequences start first.
        sequence, first_head, _ = _my_work(1, HEADS.n_heads, M)
        kv_head, tile = first_head // HEADS.group, tl.program_id(1)
    own, rows = tile * M, sequence * seq_len * WIDTH
    k_at, v_at = rows + (HEADS.n_heads + kv_head) * DIM, rows + (HEADS.n_heads + HEADS.n_kv_heads + kv_head) * DIM
    k, v = _load(qkv + k_at, own, seq_len, WIDTH, DIM, M, N), _load(qkv + v_at, own, seq_len, WIDTH, DIM, M, N)
    dk, dv = tl.zeros([M, N], tl.float32), tl.zeros([M, N], tl.float32)
    stop = seq_len if WINDOW is None else tl.minimum(own + M + WINDOW - 1, seq_len)
    if reach is not None:
        reach += sequence * seq_len
        stop = tl.minimum(tl.max(_last_queries(reach, own + tl.arange(0, M), seq_len), 0) + 1, seq_len)
    # One loop over tiles and heads, masked or not: a second would not leave registers for the two results.
    for turn in range(tl.cdiv(stop - own, K) * MY_HEADS):
        start, head = own + turn // MY_HEADS * K, first_head + turn % MY_HEADS
        query, statistics = start + tl.arange(0, K), (sequence * HEADS.n_heads + head) * seq_len
        q = _load(qkv + rows + head * DIM, start, seq_len, WIDTH, DIM, K, N)
        dy_at = (sequence * seq_len * HEADS.n_heads + head) * DIM
        upstream = _load(dy + dy_at, start, seq_len, HEADS.q_width, DIM, K, N)
        sums = tl.load(lse + statistics + query, query < seq_len, other=0.0) * LOG2_E
        mean = tl.load(means + statistics + query, query < seq_len, other=0.0)
        exponents = dot(k, tl.trans(q), None) * (LOG2_E * DIM**-0.5) - sums[None, :]
        if WINDOW is not None or reach is not None or start < own + M:
            exponents = _hide(exponents, query[None, :], own + tl.arange(0, M)[:, None], reach, seq_len, WINDOW)
        weights = tl.exp2(exponents)
        dv = dot(weights.to(q.dtype), upstream, dv)
        dk = dot((weights * (dot(v, tl.trans(upstream), None) - mean[None, :])).to(q.dtype), q, dk)

    STRIDE: constexpr = WIDTH if by_head is None else 2 * HEADS.q_width
    if by_head is None:
        dk_at, dv_at = dqkv + k_at, dqkv + v_at
    else:
        dk_at = by_head + sequence * seq_len * STRIDE + first_head * DIM
        dv_at = dk_at + HEADS.q_width
    _store(dk_at, dk * DIM**-0.5, own, seq_len, STRIDE, DIM, M, N)
    _store(dv_at, dv, own, seq_len, STRIDE, DIM, M, N)


@triton.jit
def sum_groups(by_head, dqkv, n_rows, HEADS: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr):
    """The WIDTH key and value columns of dqkv: each head's is the sum over the query heads that share it."""
    DIM: constexpr = HEADS.head_dim
    GROUP: constexpr = HEADS.group
    row, column, inside = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    first = by_head + row * (2 * HEADS.q_width) + (column // DIM * GROUP * DIM + column % DIM)
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for member in tl.static_range(GROUP):
        total += load_float32(first + member * DIM, inside)
    tl.store(dqkv + row * HEADS.width + HEADS.q_width + column, total, inside)

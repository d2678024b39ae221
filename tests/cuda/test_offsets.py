"""Arrays past 2 ** 31 elements. The first, middle and last programs run, and an offset that wraps is a fault."""

from dataclasses import replace

import numpy as np
import pytest

from rustingbrain.backends.operands import BFLOAT16, FLOAT32, Flat, Heads, Routing, Stack, Status, Weight
from rustingbrain.backends.signatures import trusted

from .choosers import Nth

WIDTH, SEQ_LEN = 1024, 128
ROWS = 2**31 // WIDTH + SEQ_LEN
HEADS = Heads(8, 8, 128)


def rows(b, width=WIDTH, dtype=BFLOAT16):
    return b.empty((ROWS, width), dtype)


def last_rows(b):
    return b.asarray(np.full(ROWS, ROWS - 1), np.int32)


def elementwise(b):
    x, gain = rows(b), b.empty((WIDTH,), FLOAT32)
    b.add(x, x)
    b.dropout(x, 0.5, b.asarray([1], np.int32), 1, 0)
    b.swiglu_backward(b.swiglu(rows(b, 2 * WIDTH)), rows(b, 2 * WIDTH), None)
    b.rms_norm(x, x, gain, 1.0)
    b.cross_entropy(x, b.asarray(np.zeros(ROWS), np.int32), b.empty((ROWS,), FLOAT32), True)
    b.device.card = replace(b.device.card, multiprocessors=ROWS)  # one tile a program
    b.rms_norm_backward(x, x, x, b.empty((ROWS,), FLOAT32), gain, gain)


def embedding(b):
    table = rows(b, dtype=FLOAT32)
    b.embedding_backward(b.embedding(last_rows(b), Weight(table), BFLOAT16), last_rows(b), table)


def attention(b):
    qkv, positions = rows(b, HEADS.width), b.empty((ROWS,), np.int32)
    b.rope(qkv, positions, b.empty((1, HEADS.head_dim), FLOAT32), HEADS)
    y, lse = b.attention(qkv, HEADS, SEQ_LEN)
    b.attention_backward(y, qkv, y, lse, HEADS, SEQ_LEN)
    cache = b.empty((ROWS, 1, 2 * HEADS.kv_width), BFLOAT16)
    b.store_kv(qkv, positions, cache, HEADS)
    b.cached_attention(qkv, positions, cache, HEADS)


def experts(b):
    """The last of 2,049 experts has the last 128 slots, which read the last tokens."""
    shape = 2**31 // WIDTH**2 + 1, WIDTH, WIDTH
    weight, offsets = Weight(b.empty(shape, FLOAT32), b.empty(shape, BFLOAT16)), [0] * shape[0] + [SEQ_LEN]
    tokens = last_rows(b)[:SEQ_LEN]
    routing = Routing(None, None, None, tokens, b.asarray(offsets, np.int32), None, True)
    b.expert_combine_backward(rows(b), rows(b)[:SEQ_LEN], weight, routing, weight.value)


def update(b):
    values, status = b.empty((ROWS * WIDTH,), FLOAT32), b.empty((len(Status),), FLOAT32)
    flat = Flat(values, values, b.empty(values.shape, BFLOAT16), values.size - 1)
    b.adamw(flat, (values, values), status, status, (0.9, 0.9), 1.0, 0.0)
    starts = 0, values.size - SEQ_LEN * WIDTH
    b.muon(
        flat, flat.rounded, Stack(SEQ_LEN, WIDTH, starts, b.asarray(starts, np.int64), BFLOAT16), status, status, 0, 0
    )


@pytest.mark.parametrize("work", [elementwise, embedding, attention, experts, update])
def test_offsets_do_not_overflow(simulate, work):
    backend = simulate(sparse=True)
    backend.tuner = Nth(0)
    backend.gpu.launches.clear()
    with backend.active(), trusted:  # some operands are stand-ins
        work(backend)
    assert backend.gpu.launches and all(launch.bytes_moved for launch in backend.gpu.launches)

"""How soon a loss is reached on Tiny Shakespeare, whose path is --shakespeare: our defaults beside PyTorch's AdamW."""

import time
from pathlib import Path

import numpy as np
import pytest
import torch

import rustingbrain as rb
from rustingbrain.data.batches import Batches, windows

from . import peer

CONFIG = rb.LmConfig(vocab_size=65, d_model=128, n_layers=4, n_heads=4, n_kv_heads=2, d_ff=384, max_seq_len=64)
BATCH_SIZE, SEQ_LEN, VAL_FRACTION, TARGET = 12, 64, 0.1, 1.67
OUR_STEPS, PEER_STEPS = 1000, 2000
"""Budgets that end near TARGET. A schedule decays over its budget, so a longer run passes that loss later."""
PEER_RATE, PEER_WARMUP = 0.3 / CONFIG.d_model, 0.15
"""With cosine decay: our own defaults for AdamW."""


@pytest.fixture
def text(request):
    if not (path := request.config.getoption("shakespeare")):
        pytest.skip("give the text's path with --shakespeare")
    return Path(path)


def ours(text, steps):
    """Validation loss and seconds, for all of `fit`."""
    lm, start = rb.TransformerLm(CONFIG, "cpu"), time.perf_counter()
    options = dict(batch_size=BATCH_SIZE, seq_len=SEQ_LEN, tokenizer="char", val_fraction=VAL_FRACTION)
    return lm.fit(text, steps, progress=False, **options).val_loss, time.perf_counter() - start


def theirs(text, steps, mode):
    """The same from the same first weights, for the steps alone, less the first, which compiles."""
    tokens = np.unique(np.frombuffer(text.read_bytes(), np.uint8), return_inverse=True)[1]
    training, validation = np.split(tokens, [round(len(tokens) * (1 - VAL_FRACTION))])
    lm = rb.TransformerLm(CONFIG, "cpu")
    trainer = peer.Trainer(CONFIG, "cpu", lm.precision, mode, PEER_RATE)
    trainer.model.load_state_dict({name: torch.from_numpy(value) for name, value in lm.state_dict().items()})
    schedule = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, rb.WarmupCosine(steps, int(PEER_WARMUP * steps)))
    batches, ends = Batches(training, BATCH_SIZE, SEQ_LEN, [0, 0]), []
    for batch in [[ids.astype(np.int64) for ids in batches(step)] for step in range(steps)]:
        trainer.step(*batch)
        schedule.step()
        ends.append(time.perf_counter())
    lm.load_state_dict({name: value.numpy() for name, value in trainer.model.state_dict().items()})
    return rb.Trainer(lm).evaluate(*windows(validation, SEQ_LEN)), ends[-1] - ends[0]


def test_time_to_a_loss(benchmark, record, text):
    ours(text, 3)  # our kernels compile once an installation
    mode = min(("eager", "compiled"), key=lambda mode: theirs(text, 60, mode)[1])
    loss, before = ours(text, OUR_STEPS)
    their_loss, their_seconds = theirs(text, PEER_STEPS, mode)
    seconds = (before + benchmark.pedantic(ours, (text, OUR_STEPS))[1]) / 2  # on both sides: the machine drifts
    table = f"time to a validation loss of {TARGET}"
    record(table, contender="rustingbrain", steps=OUR_STEPS, loss=f"{loss:.3f}", seconds=seconds)
    record(table, contender=f"PyTorch, {mode}", steps=PEER_STEPS, loss=f"{their_loss:.3f}", seconds=their_seconds)
    assert loss <= TARGET


def test_loss_after_2000_steps(benchmark, record, text):
    loss, seconds = benchmark.pedantic(ours, (text, 2000))
    record("2,000 steps", loss=f"{loss:.3f}", seconds=seconds)

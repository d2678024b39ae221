"""A race to a loss on Tiny Shakespeare: our defaults beside PyTorch's AdamW."""

import time

import numpy as np

import rustingbrain as rb
from rustingbrain.data.batches import Batches, windows

from .worker import OURS

CONFIG = rb.LmConfig(vocab_size=65, d_model=128, n_layers=4, n_heads=4, n_kv_heads=2, d_ff=384, max_seq_len=64)
BATCH_SIZE, SEQ_LEN, VAL_FRACTION, TARGET = 12, 64, 0.1, 1.67
OUR_STEPS, PEER_STEPS = 1000, 2000
"""Budgets that end near TARGET. A schedule decays over its budget, so a longer run passes that loss later."""
PEER_RATE, PEER_WARMUP = 0.3 / CONFIG.d_model, 0.15
"""With cosine decay: our own defaults for AdamW."""


def ours(text, steps, device="cpu"):
    """Validation loss and seconds, for all of `fit`."""
    lm, start = rb.TransformerLm(CONFIG, device), time.perf_counter()
    options = dict(batch_size=BATCH_SIZE, seq_len=SEQ_LEN, tokenizer="char", val_fraction=VAL_FRACTION)
    return lm.fit(text, steps, progress=False, **options).val_loss, time.perf_counter() - start


def theirs(text, steps, mode, device="cpu"):
    """The same from the same first weights, for the steps alone, less the first, which compiles."""
    import torch

    from . import peer

    tokens = np.unique(np.frombuffer(text.read_bytes(), np.uint8), return_inverse=True)[1]
    training, validation = np.split(tokens, [round(len(tokens) * (1 - VAL_FRACTION))])
    lm = rb.TransformerLm(CONFIG, device)
    trainer = peer.Trainer(CONFIG, device, lm.precision, mode, PEER_RATE)
    trainer.model.load_state_dict({name: torch.from_numpy(value) for name, value in lm.state_dict().items()})
    schedule = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, rb.WarmupCosine(steps, int(PEER_WARMUP * steps)))
    batches, ends = Batches(training, BATCH_SIZE, SEQ_LEN, [0, 0]), []
    for batch in [[ids.astype(np.int64) for ids in batches(step)] for step in range(steps)]:
        loss = trainer.step(*batch)
        schedule.step()
        if len(ends) in (0, steps - 1):
            float(loss)  # waits for a GPU
        ends.append(time.perf_counter())
    lm.load_state_dict({name: value.cpu().numpy() for name, value in trainer.model.state_dict().items()})
    return rb.Trainer(lm).evaluate(*windows(validation, SEQ_LEN)), ends[-1] - ends[0]


class Racer:
    """For a Worker."""

    def run(self, text, mode, device, scale):
        if mode == OURS:
            ours(text, 3, device)  # our kernels compile once an installation
        steps = round(scale * (OUR_STEPS if mode == OURS else PEER_STEPS))
        loss, seconds = ours(text, steps, device) if mode == OURS else theirs(text, steps, mode, device)
        return {"steps": steps, "loss": loss, "seconds": seconds}

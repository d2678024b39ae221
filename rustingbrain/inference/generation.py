"""Continues prompts, token by token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..backends.operands import Sampling
from ..models.transformer import Transformer
from .decoder import start_decoding

SHARE_STEPS = 1 << 24
"""A random share is a whole number of these, so that it stays below 1 in float32."""
SHRINK_AFTER = 8
"""Finished sequences leave the batch once they are half of it and this many steps remain, since that records anew."""


@dataclass(eq=False)
class Continuation:
    context: list[int]
    """The prompt at first. It grows, and when it outgrows max_seq_len only the later half of that stays."""
    rng: np.random.Generator
    finished: bool = False
    """Set it to draw no more tokens for this one."""


def generate(
    model: Transformer, batch: Sequence[Continuation], max_new_tokens: int, sampling: Sampling, allowed: np.ndarray
) -> Iterator[tuple[Continuation, int]]:
    """Each new token, which is one of the ids `allowed`, with the sequence that it continues."""
    if not max_new_tokens:
        return
    backend = model.backend
    limit = model.config.max_seq_len
    rows = sorted(batch, key=lambda row: -len(row.context))
    capacity = max(min(limit, len(rows[0].context) + max_new_tokens), 2)
    with backend.active():
        decoder = start_decoding(model, [row.context for row in rows], capacity, sampling, allowed)
    for remaining in range(max_new_tokens, 0, -1):
        if not (going := [i for i, row in enumerate(rows) if not row.finished]):
            return
        with backend.active():  # never across a yield, where the caller may do anything
            if 2 * len(going) <= len(rows) and remaining >= SHRINK_AFTER:
                rows = [rows[i] for i in going]
                decoder.keep(going, max(len(row.context) for row in rows))
            for i, row in enumerate(rows):
                if len(row.context) > limit:
                    row.context = row.context[-max(limit // 2, 1) :]
                    decoder.prefill(i, [row.context])
            shares = [int(row.rng.random() * SHARE_STEPS) / SHARE_STEPS for row in rows]
            tokens = decoder.step([row.context[-1] for row in rows], [len(row.context) - 1 for row in rows], shares)
        for row, token in zip(rows, tokens, strict=True):
            if not row.finished:
                row.context.append(token)
                yield row, token

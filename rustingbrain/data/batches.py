"""Cuts a stream of tokens into windows."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..backends.operands import IGNORED

type Batch = tuple[Any, np.ndarray]
"""Inputs, as an array or Packed, and targets."""

_BLOCK = 1024
"""How many windows' start positions are computed at a time."""
_ROUNDS = 8
_PREFETCH_TOKENS = 1 << 18


def shuffled(indices: np.ndarray, n: int, keys: np.ndarray) -> np.ndarray:
    """permutation[indices], for the permutation of range(n) that `keys` (uint64) select, without storing it.

    A Feistel network permutes the numbers below a power of four. Those that land at n or above go through it again.
    """
    half = max(2, ((n - 1).bit_length() + 1) // 2)
    positions = indices.astype(np.uint64)
    outside = np.arange(len(indices))
    while outside.size:
        left, right = np.divmod(positions[outside], 1 << half)
        for key in keys:
            mixed = (right + key) * 0xBF58476D1CE4E5B9
            left, right = right, left ^ (((mixed ^ (mixed >> 31)) * 0x94D049BB133111EB) >> (64 - half))
        positions[outside] = (left << half) | right
        outside = outside[positions[outside] >= n]
    return positions.astype(np.int64)


class Batches:
    """Training batches that depend only on seed and step. An epoch visits its windows once each, in a random order."""

    def __init__(self, tokens: np.ndarray, batch_size: int, seq_len: int, seed: list[int]) -> None:
        if len(tokens) <= seq_len:
            raise ValueError(
                f"The text is too short: its training part has {len(tokens)} tokens, and one sequence takes "
                f"{seq_len + 1}. Give more text or a smaller --seq-len (seq_len= in Python)."
            )
        self.tokens, self.batch_size, self.seq_len, self._seed = tokens, batch_size, seq_len, seed
        # Leaving up to one window's room lets each epoch cut the text at other places.
        self._per_epoch = max(1, len(tokens) // seq_len - 1)
        self._windows = sliding_window_view(tokens, seq_len + 1)
        self._starts = lru_cache(maxsize=2)(self._shuffled_starts)

    def _shuffled_starts(self, epoch: int, block: int) -> np.ndarray:
        rng = np.random.default_rng([*self._seed, epoch])
        shift = rng.integers(len(self.tokens) - self._per_epoch * self.seq_len)
        indices = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, self._per_epoch))
        keys = rng.integers(1 << 64, size=_ROUNDS, dtype=np.uint64)
        if self._per_epoch <= _BLOCK:
            return shift + rng.permutation(indices) * self.seq_len
        return shift + shuffled(indices, self._per_epoch, keys) * self.seq_len

    def rows(self, step: int, n_steps: int) -> np.ndarray:
        """int32 [n_steps, batch_size, seq_len + 1]: the sequences of `step` and the steps after it."""
        row, stop = step * self.batch_size, (step + n_steps) * self.batch_size
        starts = []
        while row < stop:
            epoch, index = divmod(row, self._per_epoch)
            block, offset = divmod(index, _BLOCK)
            starts.append(self._starts(epoch, block)[offset : offset + stop - row])
            row += len(starts[-1])
        return self._windows[np.concatenate(starts)].astype(np.int32).reshape(n_steps, self.batch_size, -1)

    def __call__(self, step: int) -> Batch:
        return _shifted(self.rows(step, 1)[0])


def _shifted(ids: np.ndarray) -> Batch:
    return ids[:, :-1], ids[:, 1:]


@contextmanager
def prefetched(batches: Batches) -> Iterator[Callable[[int], Batch]]:
    """Yields a function like `batches` that reads the coming steps in a thread, so that no step waits for the disk.

    Small steps are read hundreds at a time: waking a thread for each would take a core from the kernels.
    """
    n_steps = max(1, min(_PREFETCH_TOKENS, len(batches.tokens)) // (batches.batch_size * batches.seq_len))
    groups: dict[int, Future[np.ndarray]] = {}
    reader = ThreadPoolExecutor(1, "rustingbrain-prefetch")

    def batch(step: int) -> Batch:
        nonlocal groups
        group, index = divmod(step, n_steps)
        groups = {g: groups.get(g) or reader.submit(batches.rows, g * n_steps, n_steps) for g in (group, group + 1)}
        return _shifted(groups[group].result()[index])

    try:
        yield batch
    finally:
        reader.shutdown(cancel_futures=True)


def windows(tokens: np.ndarray, seq_len: int) -> Batch:
    """Inputs and targets that predict every token but the first exactly once. The last window is padded."""
    return sample_windows(tokens, seq_len, max(len(tokens), 1) + seq_len)


def sample_windows(tokens: np.ndarray, seq_len: int, max_tokens: int) -> Batch:
    """Evenly spaced `windows` of about max_tokens in all, or every one if they are fewer. It reads only those."""
    n = max(len(tokens) - 1, 0)
    seq_len = max(min(seq_len, n), 1)
    padded = math.ceil(n / seq_len) * seq_len
    stride = max(1, math.ceil(padded / max_tokens))
    positions = np.arange(0, n, stride * seq_len)[:, None] + np.arange(seq_len + 1)
    ids = tokens[np.minimum(positions, n)].astype(np.int32)
    real = positions[:, 1:] <= n
    return np.where(real, ids[:, :-1], 0), np.where(real, ids[:, 1:], IGNORED)

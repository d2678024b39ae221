"""Cuts a stream of tokens into windows."""

from functools import lru_cache

import numpy as np

from ..backends.operands import IGNORED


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
        self._starts = lru_cache(maxsize=2)(self._shuffled_starts)

    def _shuffled_starts(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([*self._seed, epoch])
        shift = rng.integers(len(self.tokens) - self._per_epoch * self.seq_len)
        return shift + rng.permutation(self._per_epoch) * self.seq_len

    def __call__(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        places = (divmod(step * self.batch_size + row, self._per_epoch) for row in range(self.batch_size))
        starts = np.array([self._starts(epoch)[index] for epoch, index in places])
        ids = self.tokens[starts[:, None] + np.arange(self.seq_len + 1)]
        return ids[:, :-1], ids[:, 1:]


def windows(tokens: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets that predict every token but the first exactly once. The last window is padded."""
    n = max(len(tokens) - 1, 0)
    seq_len = max(min(seq_len, n), 1)
    padding = 0, -n % seq_len
    inputs, targets = np.pad(tokens[:n], padding), np.pad(tokens[1:], padding, constant_values=IGNORED)
    return inputs.reshape(-1, seq_len), targets.reshape(-1, seq_len)


def spread_sample(batch: tuple[np.ndarray, np.ndarray], most_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced windows of about most_tokens in all, or every window if they are fewer."""
    inputs, targets = batch
    stride = -(-inputs.size // most_tokens)
    return np.ascontiguousarray(inputs[::stride]), np.ascontiguousarray(targets[::stride])

"""Packs examples of any length into batches of one shape, with almost no padding.

The examples in a sequence do not attend to each other, so each has the loss that it would have alone. A prefix that
all of them have, such as a system prompt, is stored once at the start of the sequence, where all attend to it.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

import numpy as np

from ...backends.operands import IGNORED
from ...models.packed import Packed
from .reader import Example

ROW_TOKENS = 1024
"""A step of more tokens than this has several sequences, so that it can be cut into micro-batches."""
MULTIPLE = 8
"""The sequence length and the number of scored tokens are multiples of this, which cuBLAS wants."""
SPARE_TARGETS = 1.15
"""A sequence has room for so many times the mean number of targets."""
CANDIDATES = 64
"""How far to look ahead for examples that fill a sequence."""


def _common_prefix_length(examples: Sequence[Example]) -> int:
    """How many tokens all begin with, before any of them has a target."""
    prefix = examples[0].inputs
    for example in examples:
        first_target = np.argmax(example.targets != IGNORED)
        prefix = prefix[:first_target]
        differences = np.flatnonzero(prefix != example.inputs[: len(prefix)])
        if len(differences):
            prefix = prefix[: differences[0]]
    return len(prefix)


def _rounded_up(n: float) -> int:
    return math.ceil(n / MULTIPLE) * MULTIPLE


class PackedBatches:
    """Batches of about `batch_size` examples that depend only on seed and step. An epoch has every example once."""

    def __init__(
        self,
        examples: Sequence[Example],
        batch_size: int,
        max_seq_len: int,
        window: int | None,
        seed: int,
        n_shares: int = 1,
        share_start: bool = True,
    ) -> None:
        """The sequences of a step divide evenly among `n_shares` processes."""
        self.examples, self._seed = examples, seed
        sizes = np.array([(len(x.inputs), np.count_nonzero(x.targets != IGNORED)) for x in examples])
        longest, max_targets = sizes.max(axis=0).tolist()
        # A window counts an example's own tokens, which a shared prefix would put far apart.
        self._window = window if window and window < longest else None
        self.shared = _common_prefix_length(examples) if share_start and not self._window else 0
        self._sizes = sizes - (self.shared, 0)
        mean_tokens, mean_targets = self._sizes.mean(axis=0).tolist()

        wanted = min(batch_size, len(examples)) * mean_tokens
        room = min(max(2 * longest, ROW_TOKENS), max_seq_len) - self.shared
        self.n_rows = math.ceil(wanted / room / n_shares) * n_shares
        self.seq_len = min(_rounded_up(max(longest, self.shared + wanted / self.n_rows)), max_seq_len)
        usual = (self.seq_len - self.shared) * mean_targets / mean_tokens
        self.n_scored = min(_rounded_up(max(max_targets, SPARE_TARGETS * usual)), self.seq_len)

        self._rows = lru_cache(maxsize=2)(self._packed_epoch)
        self._first_steps = [0]

    def steps(self, epochs: int) -> int:
        """How many steps the first so many epochs take."""
        while len(self._first_steps) <= epochs:
            n_rows = len(self._rows(len(self._first_steps) - 1))
            self._first_steps.append(self._first_steps[-1] + math.ceil(n_rows / self.n_rows))
        return self._first_steps[epochs]

    def members(self, step: int) -> list[list[int]]:
        """The examples in each sequence of a step. The last step of an epoch may have empty ones."""
        while self._first_steps[-1] <= step:
            self.steps(len(self._first_steps))
        epoch = int(np.searchsorted(self._first_steps, step, side="right")) - 1
        start = (step - self._first_steps[epoch]) * self.n_rows
        rows = self._rows(epoch)[start : start + self.n_rows]
        return rows + [[]] * (self.n_rows - len(rows))

    def __call__(self, step: int) -> tuple[Packed, np.ndarray]:
        return self._batch(self.members(step))

    def sample(self, max_tokens: int) -> tuple[Packed, np.ndarray]:
        """Always the same examples, in about so many tokens, or all of them."""
        return self._batch(self._rows(0)[: max(1, max_tokens // self.seq_len)])

    def _packed_epoch(self, epoch: int) -> list[list[int]]:
        coming = iter(np.random.default_rng([self._seed, epoch]).permutation(len(self.examples)).tolist())
        rows: list[list[int]] = []
        waiting: list[int] = []
        n_candidates = CANDIDATES + int(self.seq_len / self._sizes[:, 0].mean())
        while waiting := waiting + list(islice(coming, n_candidates - len(waiting))):
            taken = self._fill_sequence(self._sizes[waiting])
            rows.append(np.compress(taken, waiting).tolist())
            waiting = np.compress(~taken, waiting).tolist()
        return rows

    def _fill_sequence(self, sizes: np.ndarray) -> np.ndarray:
        """A mask of the candidates to pack: first fit, and then the one swap that adds most tokens."""
        taken = np.zeros(len(sizes), bool)
        free_tokens = self.seq_len - self.shared
        free_targets = self.n_scored
        for i, (n_tokens, n_targets) in enumerate(sizes.tolist()):
            if n_tokens <= free_tokens and n_targets <= free_targets:
                taken[i] = True
                free_tokens -= n_tokens
                free_targets -= n_targets
        inside = np.flatnonzero(taken)[1:]  # the first has waited longest, and stays
        outside = np.flatnonzero(~taken)
        more = sizes[outside] - sizes[inside][:, None]  # [inside, outside, 2]
        gains = np.where((more <= (free_tokens, free_targets)).all(axis=2), more[..., 0], 0)
        if gains.max(initial=0) > 0:
            leaving, joining = np.unravel_index(gains.argmax(), gains.shape)
            taken[inside[leaving]], taken[outside[joining]] = False, True
        return taken

    def _batch(self, rows: list[list[int]]) -> tuple[Packed, np.ndarray]:
        ids, positions, reach, targets = np.zeros((4, len(rows), self.seq_len), np.int32)
        targets[...] = IGNORED
        shared = self.shared
        for row, members in enumerate(rows):
            stop = shared
            for member in members:
                example = self.examples[member]
                own_positions = np.arange(shared, len(example.inputs))
                span = slice(stop, stop + len(own_positions))
                ids[row, span] = example.inputs[shared:]
                targets[row, span] = example.targets[shared:]
                positions[row, span] = own_positions
                reach[row, span] = own_positions[-1] - own_positions
                stop = span.stop
            ids[row, :shared] = self.examples[0].inputs[:shared]
            positions[row, :shared] = np.arange(shared)
            reach[row, :shared] = stop - 1 - np.arange(shared)
        if self._window:
            np.minimum(reach, self._window - 1, out=reach)
        return Packed(ids, positions, reach, self.n_scored), targets

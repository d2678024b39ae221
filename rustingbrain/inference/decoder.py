"""A batch of sequences in a key/value cache: one pass prefills it, and each step adds a token to all."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..backends.operands import BANNED, SEEN, Array, Sampling, accumulation_dtype
from ..models import miniature
from ..models.transformer import Transformer
from ..nn import Pass, Positions
from ..nn.attention import KvCache
from .custom_layers import cache_is_exact, only_kernels

PADDING = 0.25
"""Prompts are prefilled together while padding them to one length adds at most this share,"""
FREE_ROWS = 64
"""or this many rows, which cost less than another pass over the weights."""


class Decoder:
    """Sequences come longest first, so that those of like length are neighbours. Use it inside `backend.active()`."""

    def __init__(
        self,
        model: Transformer,
        prompts: Sequence[Sequence[int]],
        capacity: int,
        sampling: Sampling,
        allowed: np.ndarray,
    ) -> None:
        self._model = model
        self._sampling = sampling
        self._only_kernels = only_kernels(model)
        self._prepare(KvCache(len(prompts), capacity), _first_marks(model, prompts, allowed))
        for rows in _groups([len(prompt) for prompt in prompts], model.backend.micro_batch_tokens):
            self.prefill(rows.start, prompts[rows])

    def _prepare(self, cache: KvCache, marks: Array) -> None:
        model = self._model
        self._cache = cache
        self._marks = marks
        self._tokens = model.backend.zeros((cache.batch,), np.int32)
        step = partial(_step, model, cache, model.rope_table(cache.capacity), marks, self._sampling, self._tokens)
        self._step = model.backend.decoding(step, self._only_kernels)

    def prefill(self, first: int, contexts: Sequence[Sequence[int]]) -> None:
        """Start the sequences from `first` on anew. Each context's last token is left for the next step.

        Padding follows each context, so none of its tokens sees any, and new tokens overwrite it in the cache.
        """
        if (longest := max(map(len, contexts))) == 1:
            return
        model = self._model
        ids = np.zeros((len(contexts), max(longest - 1, 2)), np.int32)  # one row would be a step
        for row, context in zip(ids, contexts, strict=True):
            row[: len(context) - 1] = context[:-1]
        cache = replace(self._cache, rows=slice(first, first + len(ids)))
        on_device = model.backend.asarray(ids)
        positions = model.positions(on_device, cache=cache)
        model.backend.transient(lambda: model.hidden(Pass(model.backend, model.dtype), on_device.ravel(), positions))

    def step(self, ids: Sequence[int], positions: Sequence[int], shares: Sequence[float]) -> list[int]:
        """The token that follows each id at its position, drawn by a random share from 0 to below 1."""
        self._step(
            np.array(ids, np.int32),
            np.array(positions, np.int32),
            np.array(shares, accumulation_dtype(self._model.dtype)),
        )
        return _read_tokens(self._model, self._tokens)

    def keep(self, rows: Sequence[int], length: int) -> None:
        """Go on with only these sequences, in rising order, of which none is longer than `length`."""
        layers = self._cache.layers
        for array in (self._marks, *(stored[:, :length] for stored in layers.values())):
            for new, old in enumerate(rows):
                if new != old:
                    array[new] = array[old]
        layers = {layer: stored[: len(rows)] for layer, stored in layers.items()}
        self._prepare(KvCache(len(rows), self._cache.capacity, layers), self._marks[: len(rows)])


class UncachedDecoder:
    """The same for a model that the cache does not suit. Each step is a whole pass over each sequence."""

    def __init__(
        self, model: Transformer, prompts: Sequence[Sequence[int]], sampling: Sampling, allowed: np.ndarray
    ) -> None:
        self._model = model
        self._sampling = sampling
        self._contexts = [list(prompt) for prompt in prompts]
        marks = _first_marks(model, prompts, allowed)
        self._marks = [marks[row : row + 1] for row in range(len(prompts))]

    def prefill(self, first: int, contexts: Sequence[Sequence[int]]) -> None:
        self._contexts[first : first + len(contexts)] = map(list, contexts)

    def step(self, ids: Sequence[int], positions: Sequence[int], shares: Sequence[float]) -> list[int]:
        model, backend = self._model, self._model.backend
        tokens = backend.zeros((len(ids),), np.int32)
        for row, context in enumerate(self._contexts):
            context[positions[row] :] = [ids[row]]
            on_device = backend.asarray([context], np.int32)
            hidden = model.hidden(Pass(backend, model.dtype), on_device.ravel(), model.positions(on_device))
            logits = model.head_logits(hidden.data[-1:])
            share = backend.asarray([shares[row]], accumulation_dtype(model.dtype))
            backend.sample(logits, self._marks[row], share, self._sampling, tokens[row : row + 1])
        return _read_tokens(model, tokens)

    def keep(self, rows: Sequence[int], length: int) -> None:
        self._contexts = [self._contexts[row] for row in rows]
        self._marks = [self._marks[row] for row in rows]


def start_decoding(
    model: Transformer, prompts: Sequence[Sequence[int]], capacity: int, sampling: Sampling, allowed: np.ndarray
) -> Decoder | UncachedDecoder:
    cuts = sampling.top_k is not None, sampling.top_p < 1, sampling.min_p > 0, sampling.sharpness == math.inf
    miniature.rehearse(model, f"decoding {cuts}", partial(_rehearse, sampling))
    if only_kernels(model) or cache_is_exact(model, capacity):
        return Decoder(model, prompts, capacity, sampling, allowed)
    return UncachedDecoder(model, prompts, sampling, allowed)


def _rehearse(sampling: Sampling, small: Transformer) -> None:
    """A prefill and a step, once in a short cache and once in one that is long enough to be split."""
    config = small.config
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(2, min(40, config.max_seq_len))).tolist()
    # With few ids to draw from, rounding is unlikely to move a share into the next token.
    allowed = np.arange(0, config.vocab_size, config.vocab_size // 100 + 1)
    last = len(prompts[0]) - 1
    for capacity in sorted({max(last + 1, 2), min(512, max(config.max_seq_len, 2))}):
        decoder = Decoder(small, prompts, capacity, sampling, allowed)
        decoder.step([prompt[-1] for prompt in prompts], [last, last // 2], [0.3, 0.8])


def _first_marks(model: Transformer, prompts: Sequence[Sequence[int]], allowed: np.ndarray) -> Array:
    marks = np.full((len(prompts), model.config.vocab_size), BANNED, np.int8)
    marks[:, allowed] = 0
    for row, prompt in zip(marks, prompts, strict=True):
        row[prompt] = np.maximum(row[prompt], SEEN)
    return model.backend.asarray(marks)


def _read_tokens(model: Transformer, on_device: Array) -> list[int]:
    tokens = model.backend.to_numpy(on_device).tolist()
    if min(tokens) < 0:
        raise ValueError("The model's logits are not finite: its training diverged, or its weights are damaged.")
    return tokens


def _step(
    model: Transformer,
    cache: KvCache,
    rope_table: Array,
    marks: Array,
    sampling: Sampling,
    tokens: Array,
    ids: Array,
    places: Array,
    shares: Array,
) -> None:
    """All that the device does for a token. What changes from one step to the next arrives from `ids` on."""
    hidden = model.hidden(Pass(model.backend, model.dtype), ids, Positions(1, places, rope_table, cache=cache))
    model.backend.sample(model.head_logits(hidden.data), marks, shares, sampling, tokens)


def _groups(lengths: list[int], max_rows: int) -> Iterator[slice]:
    """Cut falling lengths into the runs that are prefilled together."""
    start = 0
    for stop in range(1, len(lengths) + 1):
        real = sum(lengths[start : stop + 1])
        padded = lengths[start] * (stop + 1 - start)
        if stop == len(lengths) or padded > min(max_rows, real + max(PADDING * real, FREE_ROWS)):
            yield slice(start, stop)
            start = stop

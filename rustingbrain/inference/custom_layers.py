"""Finds out which of decoding's two shortcuts suit a model with layers of the user's own: replay, and the cache."""

import math

import numpy as np

from ..backends.operands import BFLOAT16
from ..backends.overrides import runs, undeclared_methods
from ..models.transformer import Transformer
from ..nn import Module, Pass, Positions
from ..nn.attention import KvCache

PROBED_STEPS = 8
"""More than one, because a layer may work on chunks of tokens, and treat a chunk's first as if it stood alone."""


def only_kernels(model: Transformer) -> bool:
    """Whether a step does nothing but call kernels on each token, which layers declare by `replayable = True`."""
    parts = [value for name, value in vars(model).items() if name != "block"]
    return runs(model, Transformer.hidden) and _replayable(parts)


def _replayable(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_replayable, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_replayable, value))
    if not isinstance(value, Module):
        return not callable(value)
    # Of a subclass's methods, the constructor has run already. Sublayers are callable, and answer for themselves.
    methods = undeclared_methods(value, "replayable") - {"__init__"} - vars(value).keys()
    return not methods and _replayable(vars(value))


def cache_is_exact(model: Transformer, length: int) -> bool:
    """Whether cached steps give what one whole pass gives, at the end of a random sequence of that length.

    They do not if a layer mixes tokens outside `nn.Attention`, or counts rows instead of reading `positions`.
    """
    backend = model.backend
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=length, dtype=np.int32)
    first = length - PROBED_STEPS
    if first < 2:  # a pass of one row would be a step, not a prefill
        first = 0

    def hidden(start: int, stop: int, cache: KvCache | None) -> np.ndarray:
        indices = backend.asarray(np.arange(start, stop), np.int32)
        positions = Positions(stop - start, indices, model.rope_table(length), cache=cache)
        y = model.hidden(Pass(backend, model.dtype), backend.asarray(ids[start:stop]), positions)
        return backend.to_numpy(y.data[-PROBED_STEPS - 1 :]).astype(np.float32)

    wanted = hidden(0, length, None)[first - length :]
    cache = KvCache(1, length)
    try:
        if first:
            hidden(0, first, cache)
        found = np.concatenate([hidden(i, i + 1, cache) for i in range(first, length)])
    except Exception:  # the whole pass has run, so it is a single row that the layer cannot bear
        return False
    # The two round differently, and the difference grows as a random walk through the layers.
    tolerance = 5e-3 if model.dtype == BFLOAT16 else 1e-5
    tolerance *= math.sqrt(2 + len(model.layers))
    return bool(np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted))

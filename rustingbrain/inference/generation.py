"""Continues prompts with a key/value cache: one pass over the prompts, then one row a sequence for each token."""

import numpy as np

from ..models.transformer import Transformer
from ..nn import Pass, Positions, Tensor, ops
from ..nn.attention import KvCache
from .sampling import Sampling


def generate(
    model: Transformer,
    prompts: list[list[int]],
    rngs: list[np.random.Generator],
    max_new_tokens: int,
    sampling: Sampling,
    allowed: np.ndarray,
    end_id: int | None,
) -> list[list[int]]:
    """The new ids for each prompt, drawn from the ids `allowed`, up to and without the end token.

    A sequence that outgrows max_seq_len goes on from the later half of its context.
    """
    limit, contexts = model.config.max_seq_len, [list(prompt) for prompt in prompts]
    outputs: list[list[int]] = [[] for _ in prompts]
    capacity = min(limit, max(map(len, prompts)) + max_new_tokens)
    active, cache = list(range(len(prompts))), None
    with model.backend.active():
        for _ in range(max_new_tokens):
            if any(len(context) > limit for context in contexts):
                contexts, cache = [c[-max(limit // 2, 1) :] if len(c) > limit else c for c in contexts], None
            if cache is None:
                cache = KvCache(capacity)
                hidden = _read_prompts(model, contexts, cache)
            else:
                hidden = _read_last_tokens(model, contexts, cache)
            logits = model.backend.to_numpy(ops.dense(hidden, model.head.weight, wide=True).data)
            if len(allowed) < logits.shape[1]:
                logits = logits[:, allowed]
            for row in list(active):
                token = int(allowed[sampling.pick(logits[row], rngs[row])])
                if token == end_id:
                    active.remove(row)
                else:
                    contexts[row].append(token)
                    outputs[row].append(token)
            if not active:
                break
    return outputs


def _read_prompts(model: Transformer, contexts: list[list[int]], cache: KvCache) -> Tensor:
    """Padding follows each prompt, so no prompt sees it, and new tokens overwrite it in the cache."""
    backend, longest = model.backend, max(map(len, contexts))
    ids = backend.asarray([context + [0] * (longest - len(context)) for context in contexts], np.int32)
    hidden = model.hidden(Pass(backend, model.dtype), ids.ravel(), model.positions(ids, cache=cache))
    last = backend.asarray([row * longest + len(context) - 1 for row, context in enumerate(contexts)], np.int32)
    return Tensor(hidden.data[last], hidden.run)


def _read_last_tokens(model: Transformer, contexts: list[list[int]], cache: KvCache) -> Tensor:
    backend = model.backend
    ids = backend.asarray([context[-1] for context in contexts], np.int32)
    places = backend.asarray([len(context) - 1 for context in contexts], np.int32)
    positions = Positions(1, places, model.rope_table(cache.capacity), cache=cache)
    return model.hidden(Pass(backend, model.dtype), ids, positions)

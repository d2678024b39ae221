"""Trainable rows for a few tokens of a frozen embedding or head, as PEFT's `trainable_token_indices`."""

from collections.abc import Sequence

import numpy as np

from ..backends import Backend
from ..backends.operands import Array
from .module import Module, Parameter
from .tensor import Tensor


class TokenRows(Module):
    """`rows` take the place of the table's own rows for `tokens`. The table itself is never written."""

    def __init__(self, backend: Backend, table: Parameter, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)
        self.rows = Parameter((len(tokens), table.shape[1]), quantizable=False, hidden=False)
        slots = np.full(table.shape[0], -1, np.int32)
        slots[self.tokens] = range(len(tokens))
        self._slots = backend.asarray(slots)
        self.columns = backend.asarray(self.tokens, np.int32)

    def embed(self, ids: Array, frozen: Tensor) -> Tensor:
        """`frozen` is what the table gives for the ids."""
        run, xp = frozen.run, frozen.run.backend.xp
        slots = self._slots.take(ids)
        replaced, slots = (slots >= 0)[:, None], xp.maximum(slots, 0)

        def chosen(own: Array, other: Array) -> Array:
            return xp.where(replaced, own, other).astype(run.dtype, copy=False)  # CuPy promotes bfloat16 to float32

        def backward(dy: Array) -> tuple[Array]:
            zeros = xp.zeros_like(dy)
            if run.learns(self.rows):
                run.backend.embedding_backward(chosen(dy, zeros), slots, run.gradient(self.rows))
            return (chosen(zeros, dy),)

        y = chosen(run.backend.embedding(slots, self.rows.weight, run.dtype), frozen.data)
        return run.record(backward, [frozen], y)[0]

    def logits(self, backend: Backend, x: Array, head: Parameter, wide: bool) -> Array:
        logits = backend.dense(x, head.weight, None, wide)
        logits[:, self.columns] = backend.dense(x, self.rows.weight, None, wide)
        return logits

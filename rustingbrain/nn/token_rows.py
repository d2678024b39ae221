"""Trainable rows for a few tokens of a frozen embedding or head, as PEFT's `trainable_token_indices`."""

from collections.abc import Sequence

import numpy as np

from ..backends import Backend
from ..backends.operands import Array
from .module import Module, Parameter
from .tape import Tensor


class TokenRows(Module):
    """`rows` take the place of the table's own rows for `tokens`. The table itself is never written."""

    def __init__(self, backend: Backend, table: Parameter, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)
        self.rows = Parameter((len(tokens), table.shape[1]), quantizable=False, hidden=False)
        slots = np.full(table.shape[0], -1, np.int32)
        slots[self.tokens] = range(len(tokens))
        self._slots = backend.asarray(slots)
        self._columns = backend.asarray(self.tokens, np.int32)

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
        logits[:, self._columns] = backend.dense(x, self.rows.weight, None, wide)
        return logits

    def vocabulary_loss(self, x: Tensor, head: Parameter, targets: Array, losses: Array) -> None:
        """As `ops.vocabulary_loss`, a chunk of rows at a time."""
        run, backend = x.run, x.run.backend
        dx = x.node.gradient = backend.empty(x.shape, x.data.dtype) if run.training else None
        size = max(1, backend.logits_bytes // (head.shape[0] * x.data.dtype.itemsize))
        for start in range(0, len(targets), size):
            chunk = slice(start, start + size)
            logits = self.logits(backend, x.data[chunk], head, wide=False)
            backend.cross_entropy(logits, targets[chunk], losses[chunk], run.training)
            if dx is None:
                continue
            own = logits.take(self._columns, 1)
            logits[:, self._columns] = backend.xp.zeros_like(own)
            through_table, through_rows = (backend.empty(dx[chunk].shape, dx.dtype) for _ in range(2))
            backend.dense_backward(logits, x.data[chunk], head.weight, run.gradient(head), None, through_table)
            backend.dense_backward(own, x.data[chunk], self.rows.weight, run.gradient(self.rows), None, through_rows)
            dx[chunk] = backend.add(through_table, through_rows)

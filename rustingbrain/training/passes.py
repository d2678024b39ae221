"""A step's forward and backward passes, one a micro-batch, which leave the summed gradient in the storage."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from ..backends.operands import Array
from ..nn import Pass
from ..nn.float8 import Float8State
from ..nn.paging import Pager
from .flat_buffers import FlatStorage
from .sharding import PagedStorage

LossFunction = Callable[..., None]
"""loss(run, *batch, losses), as `Model.loss`."""


@dataclass(frozen=True)
class Passes:
    storage: FlatStorage
    paged: PagedStorage | None
    exchange: Pager | None
    """For the last pass, if the storage is not paged."""
    float8: Float8State | None
    loss: LossFunction
    losses: Array
    rounds: list[slice | None]
    """Each pass's rows. None is a pass whose result is dropped, made because the other processes make one."""
    recompute: int

    def __call__(self, dropout_key: Array, *batch: Array) -> None:
        if not (self.float8 or self.paged):  # a small Network's step would notice two empty contexts
            self._run_all(dropout_key, batch)
            return
        with self.float8.step() if self.float8 else nullcontext(), self.paged.passes() if self.paged else nullcontext():
            self._run_all(dropout_key, batch)
        if self.paged:
            self.paged.zero_unused()

    def _run_all(self, dropout_key: Array, batch: tuple[Array, ...]) -> None:
        storage, paged, model = self.storage, self.paged, self.storage.model
        gradients, unwritten = (paged or storage).gradients, set(storage.stale)
        for rows in self.rounds:
            run = Pass(model.backend, model.dtype, gradients, dropout_key, recompute=self.recompute)
            run.unwritten, run.float8 = unwritten, self.float8
            run.pager = paged or (self.exchange if rows is self.rounds[-1] else None)
            if rows:
                self._run(run, rows, batch)
            else:
                self._run_idle(run, batch)
        for parameter in unwritten:  # no pass used it
            storage.gradients[parameter].fill(0)

    def _run(self, run: Pass, rows: slice, batch: tuple[Array, ...]) -> None:
        n = len(batch[0])
        each = len(self.losses) // n
        run.first_row = rows.start * each
        if rows.stop - rows.start == n:
            self.loss(run, *batch, self.losses)
        else:
            self.loss(run, *(array[rows] for array in batch), self.losses[rows.start * each : rows.stop * each])
        run.backward()

    def _run_idle(self, run: Pass, batch: tuple[Array, ...]) -> None:
        """On the first row. The paged gradients are zeroed as they are handed back, and the flat ones put back."""
        assert self.paged
        backend, flat = run.backend, self.storage.flat.gradients
        before, unwritten = backend.empty(flat.shape, flat.dtype), set(run.unwritten)
        backend.copy(flat, before)
        self.paged.idle = True
        losses = backend.empty((len(self.losses) // len(batch[0]),), self.losses.dtype)
        self.loss(run, *(array[:1] for array in batch), losses)
        run.backward()
        backend.copy(before, flat)
        run.unwritten |= unwritten

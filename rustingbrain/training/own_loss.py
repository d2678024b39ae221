"""A loss that the user wrote, behind the three methods through which a Trainer otherwise asks the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.operands import BFLOAT16, Array, accumulation_dtype
from ..nn import Model, Pass, Tensor
from ..nn.paging import Pager


@dataclass(frozen=True)
class OwnLoss:
    model: Model
    function: Callable[..., Tensor]
    """From the model and a micro-batch's arrays to one loss a row."""

    def check_batch(self, *arrays: Any) -> tuple[np.ndarray, ...]:
        """Floats get the accumulation type, and integers become int32."""
        batch = [np.asarray(x) for x in arrays]
        if not batch or any(not x.ndim or not x.size or len(x) != len(batch[0]) for x in batch):
            raise ValueError(
                f"A batch is arrays with the same number of rows, and none empty, not {[x.shape for x in batch]}."
            )
        for i, x in enumerate(batch):
            if x.dtype.kind == "f" or x.dtype == BFLOAT16:
                batch[i] = x.astype(accumulation_dtype(self.model.dtype), copy=False)
            elif x.dtype.kind in "iu" and np.array_equal(narrow := x.astype(np.int32), x):
                batch[i] = narrow
            elif x.dtype.kind != "b":
                raise ValueError(f"Array {i} of the batch must hold floats, booleans or integers that fit 32 bits.")
        return tuple(map(np.ascontiguousarray, batch))

    def count(self, array: np.ndarray) -> tuple[int, int]:
        return len(array), len(array)

    def loss(self, run: Pass, *batch_and_losses: Array) -> None:
        *batch, losses = batch_and_losses
        run.model, run.n_rows, xp = self.model, len(losses), run.backend.xp
        with run:
            y = self.function(self.model, *batch)
        if not isinstance(y, Tensor) or y.shape != losses.shape:
            found = f"shape {y.shape}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise ValueError(
                f"A loss must return a Tensor with one value a row, here of shape {losses.shape}, not {found}. "
                "The step takes their mean itself, so that micro-batches do not change it."
            )
        if run.training and y.constant:
            raise ValueError("The loss does not depend on any trainable parameter of the model that it is given.")
        factor = xp.ones(losses.shape, losses.dtype)
        for in_range in run.all_in_range:
            factor = xp.where(in_range, factor, losses.dtype.type(np.nan))
        losses[...] = run.backend.widen(y.data) * factor
        y.node.gradient = factor.astype(y.dtype, copy=False)

    def total(self, batch: tuple[np.ndarray, ...], size: int, pager: Pager | None) -> float:
        """The summed loss of a checked batch, `size` rows at a time."""
        parts = (tuple(x[start : start + size] for x in batch) for start in range(0, len(batch[0]), size))
        return sum(self._sum(Pass(self.model.backend, self.model.dtype, pager=pager), part) for part in parts)

    def count_tokens(self, batch: tuple[np.ndarray, ...]) -> int:
        """That the loss sends through the model, which does not run."""
        run = Pass(self.model.backend, self.model.dtype, only_shapes=True)
        self._sum(run, batch)
        return run.n_tokens

    def _sum(self, run: Pass, batch: tuple[np.ndarray, ...]) -> float:
        with run.backend.active():
            losses = run.backend.empty((len(batch[0]),), accumulation_dtype(run.dtype))
            self.loss(run, *map(run.backend.asarray, batch), losses)
            return float(run.backend.to_numpy(losses).sum(dtype=np.float64))

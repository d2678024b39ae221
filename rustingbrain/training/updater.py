"""From each process's gradient to new weights on all of them. A process keeps moments only for its own spans."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from ..backends import Backend
from ..backends.operands import BFLOAT16, Array, DType, Flat, Stack, Status, accumulation_dtype
from ..checks import one_of
from ..nn import Model, Parameter
from .distributed import World
from .flat_buffers import Layout
from .optimizers import Muon, Optimizer, Shard

Read = Callable[[str, tuple[int, ...]], np.ndarray]
"""Gives the stored tensor of that name and shape."""


def moment_dtype(moments: str, dtype: DType) -> DType:
    """A model in float64 keeps its "float32" moments in float64."""
    return BFLOAT16 if one_of("moments", moments, ("float32", "bfloat16")) == "bfloat16" else accumulation_dtype(dtype)


def optimizer_bytes(
    parameters: Iterable[Parameter] | Mapping[str, Parameter],
    optimizer: Optimizer,
    moments: str,
    dtype: DType,
    world_size: int = 1,
    backend: Backend | None = None,
) -> int:
    """The moments and, given a backend, the update's scratch on it, in the process that needs the most."""
    listed = parameters.values() if isinstance(parameters, Mapping) else parameters
    needs, itemsize = [0] * world_size, moment_dtype(moments, dtype).itemsize
    for span in Layout(listed, isinstance(optimizer, Muon), world_size).spans:
        size, stacks = span.stop - span.start, {(len(starts), *shape) for shape, starts in span.stacks()}
        needs[span.owner] += size * itemsize * len(optimizer.moments(bool(stacks)))
        needs[span.owner] += backend.update_bytes(size, stacks, dtype) if backend else 0
    return max(needs)


class Updater:
    """Made and used with the backend active."""

    def __init__(
        self, model: Model, layout: Layout, flat: Flat, optimizer: Optimizer, moments: str, world: World
    ) -> None:
        self._backend, self._layout, self._flat, self._world = model.backend, layout, flat, world
        self._names = {name: parameter for name, parameter in model.parameters().items() if parameter in layout.starts}
        self._moment_names = [optimizer.moments(bool(span.matrices)) for span in layout.spans]
        backend, wide, self._kept = model.backend, accumulation_dtype(model.dtype), moment_dtype(moments, model.dtype)
        self._shards = {
            i: Shard(
                flat.part(span.start, span.stop),
                [backend.zeros((span.stop - span.start,), self._kept) for _ in self._moment_names[i]],
                [Stack(*shape, tuple(at), backend.asarray(at, np.int64), model.dtype) for shape, at in span.stacks()],
            )
            for i, span in enumerate(layout.spans)
            if span.owner == world.rank
        }
        """By their span's place in the layout."""
        self.status = backend.zeros((len(Status),), wide)
        self._link = world.connect(backend)
        self.n_slots = len(layout.spans) if self._link else 0
        """How many numbers after a step's losses the processes need to tell each other their gradients' norms."""
        if self._link:
            self._unscaled, self._span_status = backend.asarray([0, 1], wide), backend.zeros((len(Status),), wide)
            parts = [(span.owner, flat.part(span.start, span.stop)) for span in layout.spans]
            self._values = [(owner, part.values) for owner, part in parts]
            self._gradients = [(owner, part.gradients) for owner, part in parts]
            self._others = [part for owner, part in parts if owner != world.rank]
            self._link.copy_from_owners([(0, flat.values)])  # all start from the same weights
            _round(backend, flat)

    def __call__(self, optimizer: Optimizer, clip_norm: float | None, controls: Array, tally: Array) -> None:
        """tally holds this process's losses, with zeros for the others', and then the slots. It comes back whole."""
        backend, link, gradient = self._backend, self._link, self._flat.gradients
        if link:
            link.sum_for_owners(self._gradients)
            gradient = tally[-self.n_slots :]  # the norm of the spans' norms is that of the whole
            for slot, shard in self._shards.items():
                backend.clip_gradient(shard.flat.gradients, self._unscaled, self._span_status, math.inf)
                backend.copy(self._span_status[Status.NORM : Status.NORM + 1], gradient[slot : slot + 1])
            link.sum_for_all(tally)
        backend.clip_gradient(gradient, controls, self.status, clip_norm or math.inf)
        for shard in self._shards.values():
            optimizer.update(backend, shard, controls, self.status)
        if link:
            link.copy_from_owners(self._values)
            self._flat.accumulated.fill(0)  # ours too: a skipped update may leave them, if another span was the bad one
            for part in self._others:
                _round(backend, part)

    def sum_gradients(self) -> None:
        """Gives every process the whole gradient, which an update does not need."""
        if self._link:
            self._link.sum_for_all(self._flat.gradients)

    def _tensors(self) -> Iterator[tuple[str, tuple[int, ...], list[tuple[slice, Array]]]]:
        """Each moment of each parameter: its name, its shape, and which of its elements lie here, and where."""
        spans = self._layout.spans
        for name, parameter in self._names.items():
            start = self._layout.starts[parameter]
            stop = start + parameter.size
            crossed = [i for i, span in enumerate(spans) if span.start < stop and start < span.stop]
            for j, moment in enumerate(self._moment_names[crossed[0]]):
                pieces = []
                for i in self._shards.keys() & crossed:
                    first, last = max(start, spans[i].start), min(stop, spans[i].stop)
                    here = self._shards[i].moments[j][first - spans[i].start : last - spans[i].start]
                    pieces.append((slice(first - start, last - start), here))
                yield f"{moment}.{name}", parameter.shape, pieces

    def moment_layout(self) -> dict[str, tuple[tuple[int, ...], DType]]:
        return {name: (shape, self._kept) for name, shape, _ in self._tensors()}

    def moments(self) -> Iterator[tuple[str, np.ndarray]]:
        """Whole, on rank 0. The others send their pieces, and yield nothing."""
        for name, shape, pieces in self._tensors():
            # In order of rank, which is their order in the buffer.
            gathered = self._world.gather([self._backend.to_numpy(piece) for _, piece in pieces])
            if found := [piece for theirs in gathered for piece in theirs]:
                yield name, (found[0] if len(found) == 1 else np.concatenate(found)).reshape(shape)

    def load_moments(self, read: Read) -> None:
        for name, shape, pieces in self._tensors():
            if pieces:
                whole = read(name, shape).reshape(-1)
                for elements, piece in pieces:
                    piece[...] = self._backend.borrow(whole[elements], piece.dtype)


def _round(backend: Backend, flat: Flat) -> None:
    if flat.rounded is not None:
        backend.copy(flat.values, flat.rounded)

"""From each process's gradient to new weights on all of them. A process keeps moments only for its own spans."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ..backends.collectives import Collectives
from ..backends.operands import BFLOAT16, Array, DType, Flat, Stack, Status, accumulation_dtype
from ..checks import one_of
from ..nn import Model, Parameter
from .distributed import World
from .flat_buffers import Layout, Span
from .optimizers import Optimizer, Shard
from .overlap import GradientExchange
from .sharding import PagedStorage

Read = Callable[[str, tuple[int, ...]], np.ndarray]
"""Gives the stored tensor of that name and shape."""


def moment_dtype(moments: str | None, state: str, dtype: DType) -> DType:
    """By default that of the `state`. A model in float64 keeps its "float32" moments in float64."""
    name = one_of("moments", state if moments is None else moments, ("float32", "bfloat16"))
    return BFLOAT16 if name == "bfloat16" else accumulation_dtype(dtype)


class Updater:
    """Made and used with the backend active."""

    def __init__(
        self,
        model: Model,
        layout: Layout,
        flat: Flat,
        paged: PagedStorage | None,
        optimizer: Optimizer,
        kept: DType,
        world: World,
        link: Collectives | None,
        status: Array,
    ) -> None:
        """`kept` is the type of the moments."""
        backend, wide = model.backend, accumulation_dtype(model.dtype)
        self._backend, self._flat, self._paged, self._world, self._link = backend, flat, paged, world, link
        self._moment_names, self._kept, self.status = optimizer.moments, kept, status
        layouts = [layout, *(unit.layout for unit in (paged.units if paged else ()))]
        self._layouts = {parameter: each for each in layouts for parameter in each.starts}
        self._names = {name: parameter for name, parameter in model.parameters().items() if parameter in self._layouts}

        def shard(span: Span, part: Flat) -> Shard:
            moments = [backend.zeros((span.stop - span.start,), kept) for _ in optimizer.moments(bool(span.matrices))]
            stacks = [
                Stack(*shape, tuple(at), backend.asarray(at, np.int64), model.dtype) for shape, at in span.stacks()
            ]
            return Shard(part, moments, stacks)

        own = [span for span in layout.spans if span.owner == world.rank]
        self._flat_shards = {span: shard(span, flat.part(span.start, span.stop)) for span in own}
        self._paged_shards = {key: shard(key[1], paged.flat(*key)) for key in paged.values} if paged else {}
        self._shards = {(layout, span): each for span, each in self._flat_shards.items()}
        self._shards |= {(unit.layout, span): each for (unit, span), each in self._paged_shards.items()}

        self.n_slots = world.size if link or paged else 0
        """How many numbers after a step's losses the processes need to tell each other their gradients' norms."""
        self._unscaled, self._span_status = backend.asarray([0, 1], wide), backend.zeros((len(Status),), wide)
        self._norms = backend.zeros((max(len(self._shards), 1),), wide)
        self.exchange = GradientExchange(model, layout, flat.gradients, link) if link else None
        if link:
            parts = [(span.owner, flat.part(span.start, span.stop)) for span in layout.spans]
            self._values = [(owner, part.values) for owner, part in parts]
            self._others = [part for owner, part in parts if owner != world.rank]
            link.copy_from_owners([(0, flat.values)])  # all start from the same weights
            self._round(flat)

    def __call__(self, optimizer: Optimizer, clip_norm: float | None, controls: Array, tally: Array) -> None:
        """tally holds this process's losses, with zeros for the others', and then the slots. It comes back whole."""
        backend, link, paged, gradient = self._backend, self._link, self._paged, self._flat.gradients
        if self.n_slots:
            if self.exchange:
                self.exchange.finish()
            gradient = tally[-self.n_slots :]  # the norm of the processes' norms is that of the whole
            self._own_norm(gradient[self._world.rank :][:1])
            if link:
                link.sum_for_all(tally)
        backend.clip_gradient(gradient, controls, self.status, clip_norm or math.inf)
        for shard in self._flat_shards.values():
            optimizer.update(backend, shard, controls, self.status)
        if paged:
            for key, shard in self._paged_shards.items():
                paged.widen(*key, shard.flat, values=True)
                optimizer.update(backend, shard, controls, self.status)
                paged.narrow_back(*key, shard.flat)
            paged.share_weights()
        if self.n_slots:
            self._flat.accumulated.fill(0)  # ours too: a skipped update may leave them, if another span was the bad one
        if link:
            link.copy_from_owners(self._values)
            for part in self._others:
                self._round(part)

    def _own_norm(self, out: Array) -> None:
        def norm(gradients: Array, out: Array) -> None:
            self._backend.clip_gradient(gradients, self._unscaled, self._span_status, math.inf)
            self._backend.copy(self._span_status[Status.NORM : Status.NORM + 1], out)

        for i, shard in enumerate(self._flat_shards.values()):
            norm(shard.flat.gradients, self._norms[i : i + 1])
        for i, (key, shard) in enumerate(self._paged_shards.items(), len(self._flat_shards)):
            assert self._paged
            self._paged.widen(*key, shard.flat, values=False)
            norm(shard.flat.gradients, self._norms[i : i + 1])
        norm(self._norms, out)

    def _round(self, flat: Flat) -> None:
        if flat.rounded is not None:
            self._backend.copy(flat.values, flat.rounded)

    def _tensors(self) -> Iterator[tuple[str, Parameter, list[tuple[int, slice, Array | None]]]]:
        """Each moment of each parameter, by pieces: their owner, their elements, and the array if it is here."""
        for name, parameter in self._names.items():
            layout = self._layouts[parameter]
            crossings = list(layout.crossings(parameter))
            for j, moment in enumerate(self._moment_names(bool(crossings[0][0].matrices))):
                pieces = []
                for span, of_parameter, of_span in crossings:
                    shard = self._shards.get((layout, span))
                    pieces.append((span.owner, of_parameter, shard.moments[j][of_span] if shard else None))
                yield f"{moment}.{name}", parameter, pieces

    def moment_layout(self) -> dict[str, tuple[tuple[int, ...], DType]]:
        return {name: (parameter.shape, self._kept) for name, parameter, _ in self._tensors()}

    def moment_pieces(self) -> Iterator[tuple[str, np.ndarray]]:
        """Flat and in order, on rank 0. The others send theirs, and yield nothing."""
        for name, _, pieces in self._tensors():
            for owner, _, piece in pieces:
                if found := self._world.gather(None if piece is None else self._backend.to_numpy(piece)):
                    yield name, found[owner]  # type: ignore[misc]

    def load_moments(self, read: Read) -> None:
        for name, parameter, pieces in self._tensors():
            if own := [(elements, piece) for _, elements, piece in pieces if piece is not None]:
                whole = read(name, parameter.shape).reshape(-1)
                for elements, piece in own:
                    piece[...] = self._backend.borrow(whole[elements], piece.dtype)

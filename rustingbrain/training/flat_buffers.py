"""All trainable parameters end to end: where each one lies, which process updates it, and the buffers themselves."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ..backends.operands import Array, Flat, Weight, accumulation_dtype
from ..nn import Model, Parameter

ALIGNMENT = 64
"""Each parameter starts at a multiple of this many elements, which suits every vector unit and cuBLAS."""

STACK_ELEMENTS = 1 << 24
"""Muon takes about so many at a time, which fills a GPU and bounds the scratch."""


class Matrix(NamedTuple):
    start: int
    rows: int
    columns: int


class Span(NamedTuple):
    """A stretch of the flat buffers that one process updates by one rule."""

    owner: int
    start: int
    stop: int
    matrices: tuple[Matrix, ...] = ()
    """If it is Muon's, those that fill it."""

    def stacks(self) -> Iterator[tuple[tuple[int, int], list[int]]]:
        """Equal matrices that go together: their shape, and their starts within this span."""
        by_shape = defaultdict(list)
        for start, rows, columns in self.matrices:
            by_shape[rows, columns].append(start - self.start)
        for shape, starts in by_shape.items():
            n_stacks = -(-len(starts) // max(1, STACK_ELEMENTS // math.prod(shape)))
            size = -(-len(starts) // n_stacks)
            yield from ((shape, starts[first : first + size]) for first in range(0, len(starts), size))


class Layout:
    """Muon's matrices come first, then the other matrices, then gains and biases, however many processes there are."""

    def __init__(self, parameters: Iterable[Parameter], muon: bool, n_processes: int) -> None:
        def orthogonalised(parameter: Parameter) -> bool:
            return muon and parameter.is_matrix and parameter.hidden

        self.starts: dict[Parameter, int] = {}
        self.size = self.n_decayed = n_hidden = 0
        trainable, matrices = [parameter for parameter in parameters if parameter.trainable], []
        for parameter in sorted(trainable, key=lambda p: (not p.is_matrix, not orthogonalised(p))):
            self.starts[parameter] = self.size
            self.size += -(-parameter.size // ALIGNMENT) * ALIGNMENT
            if parameter.is_matrix:
                self.n_decayed = self.size
            if orthogonalised(parameter):
                matrices += _matrices(parameter, self.starts[parameter])
                n_hidden = self.size
        self.size = max(self.size, ALIGNMENT)  # no buffer is empty
        blocks = (self.size - n_hidden) // ALIGNMENT
        cuts = [n_hidden + blocks * rank // n_processes * ALIGNMENT for rank in range(n_processes + 1)]
        self.spans = [
            *_share_out(matrices, n_hidden, n_processes),
            *(Span(rank, start, stop) for rank, (start, stop) in enumerate(pairwise(cuts)) if stop > start),
        ]

    def crossings(self, parameter: Parameter) -> Iterator[tuple[Span, slice, slice]]:
        """Each span that has some of the parameter's elements, and where those lie in the parameter and in the span."""
        start = self.starts[parameter]
        for span in self.spans:
            first, last = max(start, span.start), min(start + parameter.size, span.stop)
            if first < last:
                yield span, slice(first - start, last - start), slice(first - span.start, last - span.start)


def _matrices(parameter: Parameter, start: int) -> list[Matrix]:
    *stacked, rows, columns = parameter.shape
    parts = parameter.parts or (rows,)
    if sum(parts) != rows or min(parts) < 1:
        raise ValueError(f"The parts {parts} must add up to the {rows} rows of a parameter shaped {parameter.shape}.")
    heights = list(parts) * math.prod(stacked)
    tops = accumulate(heights, initial=0)
    return [Matrix(start + top * columns, height, columns) for top, height in zip(tops, heights, strict=False)]


def _share_out(matrices: list[Matrix], stop: int, n_processes: int) -> list[Span]:
    """Whole matrices, for about equal work in Newton-Schulz."""
    sides = (sorted(matrix[1:]) for matrix in matrices)
    work = np.array([short * short * (3 * long + short) for short, long in sides], float)
    owners = ((np.cumsum(work) - work / 2) * n_processes // work.sum()).astype(int).tolist()
    shares = defaultdict(list)
    for owner, matrix in zip(owners, matrices, strict=True):
        shares[owner].append(matrix)
    cuts = pairwise([*(share[0].start for share in shares.values()), stop])
    return [Span(owner, *cut, tuple(share)) for (owner, share), cut in zip(shares.items(), cuts, strict=True)]


class FlatStorage:
    """Moves a model's trainable parameters into the buffers."""

    def __init__(self, model: Model, layout: Layout) -> None:
        self.model, self._starts = model, layout.starts
        values, gradients = (model.backend.zeros((layout.size,), accumulation_dtype(model.dtype)) for _ in range(2))
        rounded, overwritten = model.backend.rounded(values, model.dtype), model.backend.overwrites_gradients
        self.flat = Flat(values, gradients, rounded, layout.n_decayed, overwritten=overwritten)
        self.gradients = {parameter: self._view(gradients, parameter) for parameter in self._starts}
        self.stale = [parameter for parameter in self._starts if overwritten and parameter.is_matrix]
        """The parameters whose gradients an update leaves as they are."""
        self._token = object()
        self.attach()

    def _view(self, buffer: Array, parameter: Parameter) -> Array:
        start = self._starts[parameter]
        return buffer[start : start + parameter.size].reshape(parameter.shape)

    def attach(self) -> bool:
        """Make the parameters views of these buffers, and say if they lay elsewhere, as with another trainer."""
        if self.model.storage is self._token:
            return False
        flat = self.flat
        for parameter in self._starts:
            value = self._view(flat.values, parameter)
            value[...] = parameter.value
            narrow = flat.rounded is not None and parameter.is_matrix
            parameter.weight = Weight(value, self._view(flat.rounded, parameter) if narrow else None)
        if flat.rounded is not None:
            flat.rounded[...] = flat.values
        self.model.storage = self._token
        return True

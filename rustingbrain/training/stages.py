"""How the matrices of a transformer's stages lie in memory, when each stage has buffers of its own. No arrays yet."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ..backends import Backend
from ..backends.operands import BFLOAT16, FLOAT32, DType
from ..models.transformer import Layers
from ..nn import Module, Parameter
from .flat_buffers import ALIGNMENT, STACK_ELEMENTS, Layout, Matrix, Span

MAX_PIECES = 64
"""Of one of AdamW's spans, so that a model of an absurd size is planned, and refused, at once."""


@dataclass(eq=False)
class Unit:
    """The trainable matrices of a block, of the embedding or of the head, end to end."""

    layout: Layout
    first: int
    """Where its elements start among all units'."""

    @property
    def size(self) -> int:
        return self.layout.size


def can_be_narrow(backend: Backend, dtype: DType) -> bool:
    """Whether a model that computes in `dtype` there can have 16-bit state."""
    return dtype == BFLOAT16 or (dtype == FLOAT32 and backend.widens_weights)


def stage_matrices(model: Layers) -> list[tuple[Parameter, ...]]:
    """By stage, the trainable matrices that it alone uses. A tied head has the embedding's."""
    modules: list[Module] = [model.embedding, *model.layers, *([] if model.head is model.embedding else [model.head])]
    found = [tuple(module.parameters().values()) for module in modules]
    users = Counter(parameter for parameters in found for parameter in parameters)
    stages = [tuple(p for p in parameters if p.trainable and p.is_matrix and users[p] == 1) for parameters in found]
    return [*stages, stages[0]] if model.head is model.embedding else stages


def stage_units(model: Layers, muon: bool, n_processes: int) -> list[Unit | None]:
    """By stage. Spans are small enough to widen one at a time, and their owners rotate, since Muon's are uneven."""
    units: dict[tuple[Parameter, ...], Unit] = {}
    stages, first = stage_matrices(model), 0
    for turn, matrices in enumerate(dict.fromkeys(filter(None, stages))):
        layout = Layout(matrices, muon, n_processes)
        pieces = (piece for span in layout.spans for piece in _pieces(span))
        layout.spans = [piece._replace(owner=(piece.owner + turn) % n_processes) for piece in pieces]
        units[matrices] = Unit(layout, first)
        first += layout.size
    return [units.get(matrices) for matrices in stages]


def _pieces(span: Span) -> Iterator[Span]:
    start = span.start
    group: list[Matrix] = []
    for matrix in span.matrices:
        if group and matrix.start + matrix.rows * matrix.columns - start > STACK_ELEMENTS:
            yield Span(span.owner, start, matrix.start, tuple(group))
            start, group = matrix.start, []
        group.append(matrix)
    if group:
        yield Span(span.owner, start, span.stop, tuple(group))
        return
    size = STACK_ELEMENTS * -(-(span.stop - span.start) // (MAX_PIECES * STACK_ELEMENTS))
    for start in range(span.start, span.stop, size):
        yield Span(span.owner, start, min(start + size, span.stop))


def distinct(stages: list[Unit | None]) -> list[Unit]:
    return list(dict.fromkeys(filter(None, stages)))


def buffer_sizes(stages: list[Unit | None], narrow: bool, sharded: bool, exchanges: bool) -> tuple[int, int]:
    """In elements: of the buffer that stages are gathered in, and of the wide one that their gradients are made in.

    With exchanges, each holds two blocks, so that one travels while the other is computed with. A 16-bit update also
    widens a span's weights and gradients in the second.
    """
    largest = max(unit.size for unit in distinct(stages))
    two = max(largest, 2 * max((unit.size for unit in stages[1:-1] if unit), default=0))
    span = max(span.stop - span.start for unit in distinct(stages) for span in unit.layout.spans)
    return two if sharded else 0, max(two if exchanges else largest, 2 * (span + -span % ALIGNMENT) if narrow else 0)

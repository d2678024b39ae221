"""Sums the flat gradient over the processes, each block's as soon as its last backward has ended."""

from collections.abc import Callable, Iterable

from ..backends.collectives import Collectives, Owned
from ..backends.operands import Array
from ..models.transformer import Layers
from ..nn import Model, Parameter, Pass
from ..nn.paging import Pager
from .flat_buffers import Layout
from .stages import stage_matrices


class GradientExchange(Pager):
    """As the pager of a step's last pass, it starts each stage's exchange while the earlier stages compute.

    A process that makes no such pass starts them all in `finish`, in the same order.
    """

    def __init__(self, model: Model, layout: Layout, gradients: Array, link: Collectives) -> None:
        self._link = link
        stages = stage_matrices(model) if isinstance(model, Layers) else [()]
        # The embedding's gradient is complete only at the end, and so is a tied head's.
        early = {
            stage: matrices
            for stage, matrices in enumerate(stages)
            if matrices and matrices != stages[0] and matrices[0] in layout.starts
        }
        rest = layout.starts.keys() - {parameter for matrices in early.values() for parameter in matrices}
        groups = [*reversed(early.items()), (-1, tuple(rest))]
        self._groups = [(stage, group, _owned(layout, gradients, group)) for stage, group in groups if group]
        self._waits: list[Callable[[], None]] = []

    def hand_back(self, run: Pass, stage: int) -> None:
        for due, parameters, owned in self._groups[len(self._waits) :]:
            if due >= stage:
                for parameter in parameters:
                    run.gradient(parameter)  # which zeroes it, if no kernel has written it
                self._waits.append(self._link.start(self._link.sum_for_owners, owned))

    def finish(self) -> None:
        started, self._waits = self._waits, []
        started += [self._link.start(self._link.sum_for_owners, owned) for *_, owned in self._groups[len(started) :]]
        for wait in started:
            wait()

    def abandon(self) -> None:
        """After a pass that failed."""
        self._waits = []


def _owned(layout: Layout, gradients: Array, parameters: Iterable[Parameter]) -> Owned:
    """Their stretches of the gradient, with neighbours of one owner joined."""
    stretches: list[list[int]] = []
    for parameter in sorted(parameters, key=layout.starts.__getitem__):
        for span, _, of_span in layout.crossings(parameter):
            start, stop = span.start + of_span.start, span.start + of_span.stop
            if stretches and stretches[-1][0] == span.owner and stretches[-1][2] == start:
                stretches[-1][2] = stop
            else:
                stretches.append([span.owner, start, stop])
    return [(owner, gradients[start:stop]) for owner, start, stop in stretches]

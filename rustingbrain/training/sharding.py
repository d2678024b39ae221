"""Storage for a model whose float32 weights and gradients do not fit: sharded, in 16 bits, or both.

A process keeps gradients, and when sharded also weights, only for its own spans. Kernels never see those. A stage's
weights are gathered into a buffer before it runs. Its gradient is made in a wide buffer, summed for the owners, and
added to what they keep. Gains and biases are few, and stay in the Trainer's flat buffers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ..backends.collectives import Collectives
from ..backends.operands import BFLOAT16, Array, Flat, Weight, accumulation_dtype
from ..models.transformer import Transformer
from ..nn import Parameter, Pass
from ..nn.paging import AbsentWeight, Pager
from .distributed import World
from .flat_buffers import ALIGNMENT, Span
from .stages import Unit, buffer_sizes, distinct

SALT = 0x9E3779B1
"""Each rounding of an element in a step takes its noise from another place in the hash, so far from the last."""


@dataclass
class _Slot:
    unit: Unit
    array: Array
    finish: Callable[[], None] | None = None
    """Ends the exchange that is under way on the array."""

    def settle(self) -> None:
        finish, self.finish = self.finish, None
        if finish:
            finish()


@dataclass
class _Buffer:
    """Holds a unit at each of its ends, or one that is too large to share it."""

    array: Array
    leave: Callable[[Unit], None] = lambda unit: None
    slots: dict[int, _Slot] = field(default_factory=dict)
    """By end, the older first."""

    def find(self, unit: Unit) -> _Slot | None:
        return next((slot for slot in self.slots.values() if slot.unit is unit), None)

    def place(self, unit: Unit, beside: Unit | None = None) -> _Slot:
        """At the end that `beside` does not have, or else at the one that was not filled last."""
        kept = [end for end, slot in self.slots.items() if slot.unit is beside] or list(self.slots)[-1:] or [1]
        end = 1 - kept[0]
        for other, slot in list(self.slots.items()):
            if other == end or slot.unit.size + unit.size > len(self.array):
                self._empty(other)
        self.slots[end] = _Slot(unit, self.array[-unit.size :] if end else self.array[: unit.size])
        return self.slots[end]

    def _empty(self, end: int) -> None:
        slot = self.slots.pop(end)
        slot.settle()
        self.leave(slot.unit)

    def clear(self, wait: bool) -> None:
        for end, slot in list(self.slots.items()):
            slot.finish = slot.finish if wait else None
            self._empty(end)


class PagedStorage(Pager):
    """Made and used with the backend active. Every process makes the same calls."""

    def __init__(
        self,
        model: Transformer,
        stages: list[Unit | None],
        narrow: bool,
        sharded: bool,
        world: World,
        link: Collectives | None,
        status: Array,
    ) -> None:
        self._model, self._stages, self._world, self._link, self._status = model, stages, world, link, status
        self.units, self.narrow, self.moves_weights = distinct(stages), narrow, sharded
        backend, wide = model.backend, accumulation_dtype(model.dtype)
        self._backend, self._dtype = backend, BFLOAT16 if narrow else wide
        self._homes = {parameter: unit for unit in self.units for parameter in unit.layout.starts}
        self._whole = {} if sharded else {unit: backend.zeros((unit.size,), self._dtype) for unit in self.units}
        self.values: dict[tuple[Unit, Span], Array] = {}
        self.sums: dict[tuple[Unit, Span], Array] = {}
        """The weights and the gradients of this process's spans."""
        self._weights = {parameter: self._weight(parameter) for parameter in self._homes}
        for unit in self.units:
            for span in unit.layout.spans:
                if span.owner == world.rank:
                    shape = (span.stop - span.start,)
                    own = backend.zeros(shape, self._dtype) if sharded else self._whole[unit][span.start : span.stop]
                    self.values[unit, span] = own
        self.attach()
        backend.footprint.release()  # where the weights lay before
        self.sums = {key: backend.zeros(values.shape, self._dtype) for key, values in self.values.items()}
        n_gathered, n_wide = buffer_sizes(stages, narrow, sharded, link is not None)
        travelling = BFLOAT16 if narrow else model.dtype
        self._gathered = _Buffer(backend.zeros((max(n_gathered, 1),), travelling), self._point_away)
        self._wide = _Buffer(backend.zeros((n_wide,), wide))
        self.gradients: dict[Parameter, Array] = dict.fromkeys(self._homes)
        """What passes add to. A parameter has an array only during its stage's backward."""
        self.idle = False
        """Set for a pass that a process makes only to keep step with the others."""
        self._n_added: dict[Unit, int] = {}
        self._serving = False

    # Whole parameters

    def _weight(self, parameter: Parameter) -> Weight:
        if self.moves_weights:
            return AbsentWeight(parameter.shape, partial(self._read, parameter), partial(self._write, parameter))
        value = self._view(self._whole[self._homes[parameter]], parameter)
        return Weight(value, value)

    def _view(self, array: Array, parameter: Parameter) -> Array:
        start = self._homes[parameter].layout.starts[parameter]
        return array[start : start + parameter.size].reshape(parameter.shape)

    def attach(self) -> None:
        """Take over the weights that lie elsewhere, one parameter at a time."""
        for parameter, weight in self._weights.items():
            if parameter.weight is not weight:
                if self.moves_weights:
                    self._write(parameter, self._backend.to_numpy(parameter.weight.value))
                else:
                    weight.value[...] = parameter.weight.value
                parameter.weight = weight
        self._model.shards = self if self.moves_weights else None
        self._model.writes = not (self.moves_weights and self._world.rank)
        self._model.has_absent_weights |= self.moves_weights
        self.share_weights()

    def _write(self, parameter: Parameter, host: np.ndarray) -> None:
        unit, elements = self._homes[parameter], host.reshape(-1)
        for span, of_parameter, of_span in unit.layout.crossings(parameter):
            if span.owner == self._world.rank:
                self.values[unit, span][of_span] = self._backend.borrow(elements[of_parameter], self._dtype)

    def _read(self, parameter: Parameter) -> Array:
        if self._serving:
            self._world.broadcast(list(self._homes).index(parameter))
        return self._backend.borrow(self.assembled(parameter, self.values, for_all=not self._serving))

    def assembled(self, parameter: Parameter, pieces: dict[tuple[Unit, Span], Array], for_all: bool) -> np.ndarray:
        """From `values` or `sums`, on the host: of every process, or only of the first."""
        unit, world = self._homes[parameter], self._world
        whole = np.empty(parameter.size, self._dtype)
        for span, of_parameter, of_span in unit.layout.crossings(parameter):
            own = self._backend.to_numpy(pieces[unit, span][of_span]) if span.owner == world.rank else None
            if found := world.gather_all(own) if for_all else world.gather(own):
                whole[of_parameter] = found[span.owner]
        return whole.reshape(parameter.shape)

    @contextmanager
    def served(self) -> Iterator[bool]:
        """Inside it the first process may read any weights on its own, and gets True. The others first send them."""
        if self._serving:
            yield True
        elif self._world.rank:
            parameters = list(self._homes)
            while (asked := self._world.broadcast(None)) is not None:
                self.assembled(parameters[asked], self.values, for_all=False)
            yield False
        else:
            self._serving = True
            try:
                yield True
            finally:
                self._serving = False
                self._world.broadcast(None)

    # Passes

    @contextmanager
    def passes(self) -> Iterator[None]:
        """Around the passes of one step or evaluation. No exchange is under way before or after it."""
        self._n_added, finished = {}, False
        try:
            yield
            finished = True
        finally:
            self._wide.clear(wait=finished)
            self._gathered.clear(wait=finished)
            self.gradients.update(dict.fromkeys(self._homes))
            self.idle = False

    def fetch(self, stage: int) -> None:
        self._fetch(self._stages[stage], self._stages[stage + 1] if stage + 1 < len(self._stages) else None)

    def _fetch(self, unit: Unit | None, upcoming: Unit | None) -> None:
        if not (self.moves_weights and unit):
            return
        slot = self._gathered.find(unit) or self._start_gather(unit, None)
        if upcoming and not self._gathered.find(upcoming) and unit.size + upcoming.size <= len(self._gathered.array):
            self._start_gather(upcoming, beside=unit)
        slot.settle()
        for parameter in unit.layout.starts:
            value = self._view(slot.array, parameter)
            parameter.weight = Weight(value, value if value.dtype == BFLOAT16 else None)

    def _start_gather(self, unit: Unit, beside: Unit | None) -> _Slot:
        assert self._link
        slot = self._gathered.place(unit, beside)
        for span in unit.layout.spans:
            if span.owner == self._world.rank:
                self._backend.copy(self.values[unit, span], slot.array[span.start : span.stop])
        slot.finish = self._link.start(self._link.copy_from_owners, _owned(unit, slot.array))
        return slot

    def _point_away(self, unit: Unit) -> None:
        for parameter in unit.layout.starts:
            parameter.weight = self._weights[parameter]

    def open_gradient(self, run: Pass, stage: int) -> None:
        if not (unit := self._stages[stage]):
            return
        if stage:  # an embedding's backward reads no weights
            self._fetch(unit, self._stages[stage - 1] if stage > 1 else None)
        array = self._wide.place(unit).array
        for parameter, start in unit.layout.starts.items():
            self.gradients[parameter] = self._view(array, parameter)
            run.unwritten.add(parameter)
            if padding := -parameter.size % ALIGNMENT:
                array[start + parameter.size :][:padding].fill(0)

    def hand_back(self, run: Pass, stage: int) -> None:
        if not (unit := self._stages[stage]):
            return
        slot = list(self._wide.slots.values())[-1]
        for parameter in unit.layout.starts:
            run.gradient(parameter)  # which zeroes it, if no kernel has written it
            self.gradients[parameter] = None
        if self.idle:
            slot.array.fill(0)
        wait = self._link.start(self._link.sum_for_owners, _owned(unit, slot.array)) if self._link else None
        slot.finish = partial(self._add, unit, slot.array, wait)
        if not wait:
            slot.settle()

    def _add(self, unit: Unit, gradient: Array, wait: Callable[[], None] | None) -> None:
        if wait:
            wait()
        backend, n_added = self._backend, self._n_added.get(unit, 0)
        self._n_added[unit] = n_added + 1
        for span in unit.layout.spans:
            if span.owner != self._world.rank:
                continue
            fresh, total = gradient[span.start : span.stop], self.sums[unit, span]
            if self.narrow:
                backend.round_into(fresh, total, self._status, _noise(unit, span, 2 + n_added), n_added > 0)
            elif n_added:
                backend.add_to(total, fresh)
            else:
                backend.copy(fresh, total)

    def zero_unused(self) -> None:
        """After a step's passes, the gradients of the stages that none of them reached."""
        for (unit, _), total in self.sums.items():
            if unit not in self._n_added:
                total.fill(0)

    # The update

    def flat(self, unit: Unit, span: Span) -> Flat:
        """What the optimiser works on. With 16-bit state it is scratch, which `widen` and `narrow_back` go through."""
        values, gradients, size = self.values[unit, span], self.sums[unit, span], span.stop - span.start
        if self.narrow:
            second = size + -size % ALIGNMENT
            values, gradients = self._wide.array[:size], self._wide.array[second : second + size]
        return Flat(values, gradients, None, size, unit.first + span.start, overwritten=True)

    def widen(self, unit: Unit, span: Span, flat: Flat, values: bool) -> None:
        if self.narrow:
            self._backend.copy(self.sums[unit, span], flat.gradients)
            if values:
                self._backend.copy(self.values[unit, span], flat.values)

    def narrow_back(self, unit: Unit, span: Span, flat: Flat) -> None:
        if self.narrow:
            self._backend.round_into(flat.values, self.values[unit, span], self._status, _noise(unit, span, 1), False)

    def share_weights(self) -> None:
        """After an update, where each process holds all of them."""
        if self._link and self._whole:
            self._link.copy_from_owners([part for unit, whole in self._whole.items() for part in _owned(unit, whole)])


def _owned(unit: Unit, array: Array) -> list[tuple[int, Array]]:
    return [(span.owner, array[span.start : span.stop]) for span in unit.layout.spans]


def _noise(unit: Unit, span: Span, use: int) -> int:
    return (unit.first + span.start + use * SALT) % 2**32

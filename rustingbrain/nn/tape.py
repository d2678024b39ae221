"""Reverse-mode differentiation: operations record their backward, and the tape plays the records in reverse.

A record holds only the arrays that its backward reads, and never a Tensor, so an activation is freed as soon as the
last record that needs it has run.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..backends import Backend
from ..backends.operands import Array, DType, Float8, Routing, Scale
from ..backends.overrides import overwrites

if TYPE_CHECKING:
    from .float8 import Float8State

Backward = Callable[..., Sequence[Array | None]]
"""From the gradient of each output (None if it went unused) to the gradient of each input."""


@dataclass(eq=False, slots=True)
class Node:
    """Where a tensor's gradient collects."""

    gradient: Array | None = None


@dataclass(eq=False, slots=True)
class Pass:
    """One run of a model over one micro-batch."""

    backend: Backend
    dtype: DType
    gradients: Mapping[Any, Array] | None = None
    """Each trainable parameter's gradient, which the backward adds to. Without it nothing is recorded."""
    dropout_key: Array | None = None
    first_row: int = 0
    """This micro-batch's place in the whole batch, so that dropout does not depend on the split."""
    dropout_sites: int = 0
    recompute: int = 0
    """So many of the model's blocks keep only their inputs, and run again in the backward."""
    routings: list[Routing] | None = None
    """Given a list, each layer of experts adds its choices to it."""
    unwritten: set[Any] = field(default_factory=set)
    """The matrices whose gradients still hold what the last step left. The passes of a step share this set."""
    float8: "Float8State | None" = None
    _records: list[tuple[Backward, list[Node | None], list[Node]]] = field(default_factory=list)

    @property
    def training(self) -> bool:
        return self.gradients is not None

    def learns(self, *parameters: Any) -> bool:
        """Whether any of them gets a gradient."""
        return self.gradients is not None and not self.gradients.keys().isdisjoint(parameters)

    def gradient(self, parameter: Any) -> Array | None:
        """For a backward kernel to add to, or None if the parameter is frozen."""
        gradient = self.gradients.get(parameter) if self.gradients else None
        if gradient is not None and parameter in self.unwritten:
            self.unwritten.remove(parameter)
            gradient.fill(0)
        return gradient

    def overwriting(self, kernel: Callable[..., Any], *matrices: Any) -> Callable[..., Any]:
        """The backward kernel, set to write these matrices' gradients if it can and nothing has been added to them.

        Call it before `gradient`, which would zero them.
        """
        if not (self.unwritten and self.unwritten.issuperset(matrices) and overwrites(kernel)):
            return kernel
        self.unwritten.difference_update(matrices)
        return partial(kernel, overwrite=True)

    def record(self, backward: Backward, inputs: Sequence["Tensor | None"], *outputs: Array) -> list["Tensor"]:
        """Wrap an operation's outputs and, in training, remember its backward."""
        tensors = [Tensor(output, self) for output in outputs]
        self.remember(backward, inputs, tensors)
        return tensors

    def remember(self, backward: Backward, inputs: Sequence["Tensor | None"], outputs: Sequence["Tensor"]) -> None:
        if self.gradients is not None:
            self._records.append((backward, [x.node if x else None for x in inputs], [y.node for y in outputs]))

    def recomputed(self, function: Callable[..., Sequence["Tensor"]], *arguments: Any) -> list["Tensor"]:
        """function(*arguments), recorded as one operation whose backward runs it again, with the same dropout."""
        start, inputs = replace(self, _records=[]), [x if isinstance(x, Tensor) else None for x in arguments]
        kept = [Tensor(x.data, start, constant=x.constant) if isinstance(x, Tensor) else x for x in arguments]

        def call(run: Pass) -> tuple[list[Any], Sequence[Tensor]]:
            tensors = [replace(x, run=run) if isinstance(x, Tensor) else x for x in kept]
            return tensors, function(*tensors)

        def backward(*arrived: Array | None) -> list[Array | None]:
            tensors, outputs = call(start)
            for output, gradient in zip(outputs, arrived, strict=True):
                self._collect(output.node, gradient)
            del outputs
            start.backward()
            return [x.node.gradient if isinstance(x, Tensor) else None for x in tensors]

        unrecorded = replace(start, gradients=None)
        outputs = call(unrecorded)[1]
        self.dropout_sites = unrecorded.dropout_sites
        return self.record(backward, inputs, *(y.data for y in outputs))

    def backward(self) -> None:
        """Play the tape, once the loss has given its input a gradient."""
        while self._records:
            self._play(*self._records.pop())

    def _play(self, backward: Backward, inputs: list[Node | None], outputs: list[Node]) -> None:
        arrived = [node.gradient for node in outputs]
        if arrived[0] is None and all(gradient is None for gradient in arrived):
            return
        for node, gradient in zip(inputs, backward(*arrived), strict=True):
            self._collect(node, gradient)

    def _collect(self, node: Node | None, gradient: Array | None) -> None:
        if node is None or gradient is None:
            return
        if node.gradient is None:
            node.gradient = gradient
        else:
            node.gradient = self.backend.add(self._addable(node.gradient), self._addable(gradient))

    def _addable(self, gradient: Array) -> Array:
        return self.backend.from_float8(gradient, self.dtype) if isinstance(gradient, Float8) else gradient


@dataclass(eq=False, slots=True)
class Tensor:
    """Activations [rows, width] in a pass."""

    data: Array
    run: Pass
    node: Node = field(default_factory=Node)
    constant: bool = False
    """Nobody wants its gradient."""
    remake: Callable[[], Array] | None = None
    """Gives `data` again in one cheap pass, from arrays that the tape holds anyway."""
    gradient_scale: Scale | None = None
    """If it is given, the gradient may arrive as a Float8 with this scale."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def kept(self) -> Callable[[], Array]:
        """What a record holds to have `data` in its backward."""
        data = self.data
        if self.remake and self.run.backend.footprint.remakes(data.shape, data.dtype):
            return self.remake
        return lambda: data

    def __add__(self, other: "Tensor") -> "Tensor":
        if self.data.shape != other.data.shape:
            raise ValueError(f"Tensors of shapes {self.data.shape} and {other.data.shape} cannot be added.")
        return self.run.record(lambda dy: (dy, dy), [self, other], self.run.backend.add(self.data, other.data))[0]

"""Reverse-mode differentiation: operations record their backward, and the tape plays the records in reverse.

A record holds only the arrays that its backward reads, and never a Tensor, so an activation is freed as soon as the
last record that needs it has run.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..backends import Backend
from ..backends.operands import Array, DType, Float8, Routing
from ..backends.overrides import overwrites
from ..backends.signatures import trusted
from .paging import Pager
from .tensor import Node, Tensor, contiguous, current_pass, fuses

if TYPE_CHECKING:
    from .float8 import Float8State

Backward = Callable[..., Sequence[Array | None]]
"""From the gradient of each output (None if it went unused) to the gradient of each input."""


@dataclass(eq=False, slots=True)
class Pass:
    """One run of a model over one micro-batch. Inside `with run:` it is the `current_pass`."""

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
    packed: Any = None
    """The `Positions`, if several examples share a sequence."""
    pager: Pager | None = None
    model: object = None
    """In a user's loss, the model that is being trained. Any other that the loss calls is a constant."""
    n_rows: int = 1
    """Of the arrays that the loss is given."""
    only_shapes: bool = False
    """Language models give zeros without running, so that the tokens can be counted."""
    n_tokens: int = 0
    """That the loss has sent through that model."""
    stand_ins: dict[Any, Array] = field(default_factory=dict)
    """The gradients of the parameters that stand for tensors."""
    all_in_range: list[Array] = field(default_factory=list)
    """A boolean on the GPU for each array of indices that a user's code has passed."""
    _outer: Any = None
    _records: list[tuple[Backward, list[Node | None], list[Node]]] = field(default_factory=list)

    def __enter__(self) -> None:
        self._outer = current_pass.set(self), self._outer

    def __exit__(self, *_: object) -> None:
        token, self._outer = self._outer
        current_pass.reset(token)

    @property
    def training(self) -> bool:
        return self.gradients is not None

    def learns(self, *parameters: Any) -> bool:
        """Whether any of them gets a gradient."""
        if self.gradients is None:
            return False
        return not (self.gradients.keys().isdisjoint(parameters) and self.stand_ins.keys().isdisjoint(parameters))

    def gradient(self, parameter: Any) -> Array | None:
        """For a backward kernel to add to, or None if the parameter is frozen."""
        gradient = self.gradients.get(parameter) if self.gradients else None
        if gradient is None:
            if self.pager and self.gradients and parameter in self.gradients:
                raise ValueError("With shard or 16-bit state, a block's matrix can be used only inside that block.")
            return self.stand_ins.get(parameter)
        if parameter in self.unwritten:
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

    def record(
        self, backward: Backward, inputs: Sequence[Tensor | None], *outputs: Array, learns: bool = True
    ) -> list[Tensor]:
        """Wrap an operation's outputs and, in training, remember its backward.

        They are constants if the operation `learns` nothing and neither does anything before it.
        """
        tensors = [Tensor(output, self, Node()) for output in outputs]
        if self.gradients is None:
            return tensors
        if learns or [x for x in inputs if x and not x.constant]:
            self.remember(backward, inputs, tensors)
        else:
            for tensor in tensors:
                tensor.constant = True
        return tensors

    def remember(self, backward: Backward, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
        if self.gradients is not None:
            self._records.append((backward, [x.node if x else None for x in inputs], [y.node for y in outputs]))

    def stage[Result](self, stage: int, function: Callable[..., Result], *arguments: Any) -> Result:
        """function(*arguments), as the stage of this number: the pager hears of its forward and of its backward."""
        if not (pager := self.pager):
            return function(*arguments)
        self._in_backward(partial(pager.hand_back, self, stage))
        pager.fetch(stage)
        result = function(*arguments)
        self._in_backward(partial(pager.open_gradient, self, stage))
        return result

    def _in_backward(self, action: Callable[[], Any]) -> None:
        if self.training:
            self._records.append((lambda _: action() or (), [], [Node(gradient=True)]))

    def recomputed(self, function: Callable[..., Sequence[Tensor]], *arguments: Any) -> list[Tensor]:
        """function(*arguments), recorded as one operation whose backward runs it again, with the same dropout."""
        start, inputs = replace(self, _records=[]), [x if isinstance(x, Tensor) else None for x in arguments]
        kept = [Tensor(x.data, start, constant=x.constant) if isinstance(x, Tensor) else x for x in arguments]

        def call(run: Pass) -> tuple[list[Any], Sequence[Tensor]]:
            tensors = [replace(x, run=run) if isinstance(x, Tensor) else x for x in kept]
            with run:
                return tensors, function(*tensors)

        def backward(*arrived: Array | None) -> list[Array | None]:
            tensors, outputs = call(start)
            for output, gradient in zip(filter(None, outputs), arrived, strict=True):
                self._collect(output.node, gradient)
            del outputs
            start.backward()
            return [x.node.gradient if isinstance(x, Tensor) else None for x in tensors]

        unrecorded = replace(start, gradients=None)
        outputs = call(unrecorded)[1]
        self.dropout_sites = unrecorded.dropout_sites
        recorded = iter(self.record(backward, inputs, *(y.data for y in outputs if y)))
        return [y and next(recorded) for y in outputs]  # a block may hand on no branch

    def backward(self) -> None:
        """Play the tape, once the loss has given its input a gradient."""
        with trusted:  # a backward's operands follow from its forward's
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
            return
        a, b = self._addable(node.gradient), self._addable(gradient)
        if fuses(a, b):
            node.gradient = self.backend.add(a, b)
        else:
            node.gradient = contiguous(self.backend.widen(a) + self.backend.widen(b), a.dtype)

    def _addable(self, gradient: Array) -> Array:
        return self.backend.from_float8(gradient, self.dtype) if isinstance(gradient, Float8) else gradient

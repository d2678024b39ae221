"""Low-rank adapters (LoRA): a frozen Dense layer plus a thin product that trains in its place."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..backends.operands import BFLOAT16, Array, Lora, accumulation_dtype
from ..backends.portable.update import rounded_randomly
from .module import Model, Module, Parameter
from .paging import AbsentWeight
from .tape import Pass
from .tensor import Tensor
from .token_rows import TokenRows


class Adapter(Module):
    """Adds scale * x @ A.T @ B.T to each of some spans (first column, width) of a Dense layer's output.

    Every span has its own A and B, as the projections in a fused matrix do in PEFT. `a` stacks the As, and `b` has the
    transposed Bs side by side.
    """

    replayable = True

    def __init__(self, n_in: int, spans: Sequence[tuple[int, int]], rank: int, scale: float) -> None:
        self.spans, self.scale = tuple(spans), float(scale)
        # PEFT draws A uniformly within 1 / sqrt(n_in), which has this deviation. B starts at zero.
        std, n = 1 / math.sqrt(3 * n_in), len(spans)
        self.a = Parameter((n * rank, n_in), std=std, quantizable=False, parts=(rank,) * n)
        # Muon takes fused matrices apart by rows only, so several Bs side by side stay with AdamW.
        self.b = Parameter((rank, sum(width for _, width in spans)), quantizable=False, hidden=n == 1)

    @property
    def operands(self) -> Lora:
        return Lora(self.a.weight, self.b.weight, self.spans, self.scale)

    def add_to(self, run: Pass, x: Array, y: Array) -> Callable[[Array, Array, Array | None], None]:
        """Adds to the layer's output. Returns the backward, which takes dy and x, and adds to dx."""
        hidden = run.backend.lora(x, self.operands, y)

        def backward(dy: Array, x: Array, dx: Array | None) -> None:
            kernel = run.overwriting(run.backend.lora_backward, self.a, self.b)
            kernel(dy, x, hidden, self.operands, _gradient(run, self.a), _gradient(run, self.b), dx)

        return backward


class ExpertAdapter(Module):
    """Adds scale * x @ a[e].T @ b[e].T to what expert e's matrix gives. `ops.moe` applies it."""

    def __init__(self, shape: tuple[int, ...], rank: int, scale: float) -> None:
        n_experts, n_out, n_in = shape
        self.scale = float(scale)
        self.a = Parameter((n_experts, rank, n_in), std=1 / math.sqrt(3 * n_in), quantizable=False)
        self.b = Parameter((n_experts, n_out, rank), quantizable=False)

    def scaled(self, hidden: Tensor) -> Tensor:
        """This is not a kernel, which is why the class is not `replayable`."""
        return hidden * self.scale


Addition = Adapter | ExpertAdapter | TokenRows


def _gradient(run: Pass, parameter: Parameter) -> Array:
    """Where its gradient collects, to be dropped if it is frozen."""
    gradient = run.gradient(parameter)
    return run.backend.zeros(parameter.shape, parameter.value.dtype) if gradient is None else gradient


def additions(model: Module) -> dict[str, Addition]:
    """What an adapter adds to the model, by the name of the weight that each part adapts."""
    found: dict[str, Addition] = {**model.find(Adapter), **model.find(TokenRows)}
    by_weight = {name.rpartition(".")[0] + ".weight": addition for name, addition in found.items()}
    return by_weight | {name.replace(".adapters.", "."): each for name, each in model.find(ExpertAdapter).items()}


def base_parameters(model: Module) -> dict[str, Parameter]:
    """The model's parameters without those of its adapters."""
    added = {parameter for addition in additions(model).values() for parameter in addition.parameters().values()}
    return {name: parameter for name, parameter in model.parameters().items() if parameter not in added}


def merged_weight(model: Model, parameter: Parameter, adapter: Addition | None) -> np.ndarray:
    """A host copy. With an adapter it is wide, since rounding to 16 bits would drop much of a small change."""
    value = parameter.weight.value
    is_a_copy = isinstance(parameter.weight, AbsentWeight) and isinstance(value, np.ndarray)
    weight = value if is_a_copy else model.backend.to_numpy(value)
    if adapter is None:
        return weight
    weight = weight.astype(accumulation_dtype(model.dtype), copy=False)
    if isinstance(adapter, TokenRows):
        weight[adapter.tokens] = model.backend.to_numpy(adapter.rows.value)
        return weight
    a, b = (model.backend.to_numpy(matrix.value) for matrix in (adapter.a, adapter.b))
    if isinstance(adapter, ExpertAdapter):
        return weight + adapter.scale * b @ a
    for ranks, columns, outputs in adapter.operands.pieces():
        weight[outputs] += (adapter.scale * b[:, columns].T) @ a[ranks]
    return weight


def merged_weights(model: Model) -> Iterator[tuple[str, np.ndarray]]:
    """By name and one at a time, the weights of a model without adapters that computes the same."""
    found = additions(model)
    for name, parameter in base_parameters(model).items():
        yield name, merged_weight(model, parameter, found.get(name))


def dithered(weight: np.ndarray) -> np.ndarray:
    """Merged weights in bfloat16, each rounded up or down by a fixed hash so that it is right on average.

    A base model's weights are usually exact in bfloat16, and an adapter changes most of them by less than half of a
    step. Rounding to the nearest would therefore undo much of the adapter.
    """
    bits = rounded_randomly(np, weight.ravel(), np.zeros(1), first=0, shift=0)
    return bits.view(BFLOAT16).reshape(weight.shape)

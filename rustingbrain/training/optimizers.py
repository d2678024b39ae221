"""Optimisers are settings; the Trainer holds their state. Weight decay is decoupled, and spares gains and biases."""

from dataclasses import dataclass
from typing import Any

from ..backends import Backend
from ..backends.operands import Array, Flat, Stack
from ..backends.portable.update import follow_rule
from ..checks import number


@dataclass(frozen=True)
class Shard:
    """What one process updates by one rule."""

    flat: Flat
    moments: list[Array]
    stacks: list[Stack]
    """If it is Muon's, the matrices that fill it."""


class Optimizer:
    """For a rule of your own, write a frozen dataclass with `lr`, `moments` and `direction`.

    The Trainer supplies clipping, the schedule, `weight_decay` and checkpoints, and skips a step that is not finite.
    """

    lr: float
    weight_decay: float = 0.0

    def moments(self, orthogonalised: bool) -> tuple[str, ...]:
        """The names of the buffers that it keeps for a parameter. They start at zero."""
        return ()

    def direction(self, xp: Any, gradient: Array, updates: Array, *moments: Array) -> tuple[Array, ...]:
        """What to subtract from the weights, before the learning rate, and then each moment's new value.

        The arrays are flat, and span several parameters. `updates` counts from 1. `xp` is NumPy or CuPy.
        """
        raise NotImplementedError(f"{type(self).__name__} must have a method direction.")

    def update(self, backend: Backend, shard: Shard, controls: Array, status: Array) -> None:
        """One step on a shard. The rate is in `controls`, and the outcome of clipping in `status`."""
        follow_rule(backend, shard.flat, shard.moments, controls, status, self.direction, self.weight_decay)


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent, with optional momentum."""

    lr: float = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        number("lr", self.lr, zero=True)
        number("momentum", self.momentum, zero=True, below=1)
        number("weight_decay", self.weight_decay, zero=True)

    def moments(self, orthogonalised: bool) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def update(self, backend: Backend, shard: Shard, controls: Array, status: Array) -> None:
        velocity = shard.moments[0] if shard.moments else None
        backend.sgd(shard.flat, velocity, controls, status, self.momentum, self.weight_decay)


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, with its paper's defaults."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        number("lr", self.lr, zero=True)
        number("eps", self.eps)
        number("weight_decay", self.weight_decay, zero=True)
        if len(self.betas) != 2:
            raise ValueError(f"betas must be two numbers, not {self.betas!r}.")
        for beta in self.betas:
            number("betas", beta, zero=True, below=1)

    def moments(self, orthogonalised: bool) -> tuple[str, ...]:
        return "mean", "square"

    def update(self, backend: Backend, shard: Shard, controls: Array, status: Array) -> None:
        mean, square = shard.moments
        backend.adamw(shard.flat, (mean, square), controls, status, self.betas, self.eps, self.weight_decay)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with weight decay, and the defaults usual for language models."""

    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.1


@dataclass(frozen=True)
class Muon(AdamW):
    """Orthogonalised Nesterov momentum for hidden matrices, and AdamW for the rest, at one learning rate."""

    momentum: float = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        number("momentum", self.momentum, zero=True, below=1)

    def moments(self, orthogonalised: bool) -> tuple[str, ...]:
        return ("momentum",) if orthogonalised else super().moments(orthogonalised)

    def update(self, backend: Backend, shard: Shard, controls: Array, status: Array) -> None:
        for stack in shard.stacks:
            backend.muon(shard.flat, shard.moments[0], stack, controls, status, self.momentum, self.weight_decay)
        if not shard.stacks:
            super().update(backend, shard, controls, status)

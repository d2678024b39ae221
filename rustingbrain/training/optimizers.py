"""Optimisers are settings; the Trainer holds their state. Weight decay is decoupled, and spares gains and biases."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ..backends import Backend
from ..backends.operands import Array, Flat
from ..checks import number


class Optimizer(ABC):
    lr: float

    @property
    @abstractmethod
    def n_moments(self) -> int:
        """How many buffers the size of the parameters it keeps."""

    @abstractmethod
    def update(self, backend: Backend, flat: Flat, moments: list[Array], controls: Array, status: Array) -> None: ...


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

    @property
    def n_moments(self) -> int:
        return int(self.momentum > 0)

    def update(self, backend: Backend, flat: Flat, moments: list[Array], controls: Array, status: Array) -> None:
        backend.sgd(flat, moments[0] if moments else None, controls, status, self.momentum, self.weight_decay)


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

    @property
    def n_moments(self) -> int:
        return 2

    def update(self, backend: Backend, flat: Flat, moments: list[Array], controls: Array, status: Array) -> None:
        backend.adamw(flat, (moments[0], moments[1]), controls, status, self.betas, self.eps, self.weight_decay)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with weight decay, and the defaults usual for language models."""

    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.1

"""A stack of dense layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from .. import nn
from ..backends import Backend
from ..backends.operands import ACTIVATIONS, LOSSES, Array, accumulation_dtype
from ..backends.signatures import trusted
from ..checks import number, one_of, whole_number
from ..nn import Pass, Tensor, ops
from ..nn.module import WeightSource
from ..nn.tensor import current_pass, lift
from .arrays import check_inputs, check_targets, in_fitted_order
from .config import MAX_LAYERS, MAX_SIZE

TINY_PARAMETERS = 30_000
"""Up to here the CPU runs a network on NumPy alone, which compiles nothing and is as fast."""
PREDICT_ROWS = 2048

NATURAL_LOSSES = {"sigmoid": "binary_cross_entropy", "softmax": "cross_entropy"}


@dataclass(frozen=True)
class NetworkConfig:
    sizes: tuple[int, ...]
    activations: tuple[str, ...]
    """One a layer, the output's included."""
    loss: str
    dropout: float

    @classmethod
    def checked(
        cls, sizes: Sequence[int], activation: str | Sequence[str], output: str, loss: str | None, dropout: float
    ) -> "NetworkConfig":
        if np.ndim(sizes) != 1 or not 2 <= len(sizes) <= MAX_LAYERS:
            raise ValueError(
                f"sizes must list the inputs, any hidden layers and the outputs, as in [4, 16, 3], not {sizes!r}."
            )
        sizes = tuple(whole_number("Each of sizes", size, most=MAX_SIZE) for size in sizes)
        hidden = [activation] * (len(sizes) - 2) if isinstance(activation, str) else list(activation)
        if len(hidden) != len(sizes) - 2:
            raise ValueError(
                f"activation lists {len(hidden)} names for {len(sizes) - 2} hidden layers; the last layer's is output=."
            )
        activations = (
            *(one_of("activation", name, ACTIVATIONS) for name in hidden),
            one_of("output", output, ACTIVATIONS),
        )
        loss = one_of("loss", loss or NATURAL_LOSSES.get(output, "mse"), LOSSES)
        if loss != "mse" and output != "linear" and NATURAL_LOSSES.get(output) != loss:
            natural = next(name for name, its_loss in NATURAL_LOSSES.items() if its_loss == loss)
            raise ValueError(f"The loss {loss} needs output={natural!r}, or 'linear' for logits, not {output!r}.")
        if sizes[-1] == 1 and (output == "softmax" or loss == "cross_entropy"):
            raise ValueError(
                "A softmax over one output is always 1; for two classes use output='sigmoid', or two outputs."
            )
        return cls(sizes, activations, loss, number("dropout", dropout, zero=True, below=1))

    def arguments(self) -> dict[str, Any]:
        """What `checked`, or a Network, would take to arrive at this."""
        *hidden, output = self.activations
        return dict(sizes=self.sizes, activation=hidden, output=output, loss=self.loss, dropout=self.dropout)

    @property
    def gives_classes(self) -> bool:
        """Whether targets may be class indices."""
        return self.loss != "mse" or self.activations[-1] in NATURAL_LOSSES


@dataclass(frozen=True)
class LayerTrace:
    z: np.ndarray
    """[rows, units], before the activation."""
    activation: np.ndarray
    delta: np.ndarray
    """The gradient of the mean loss by z."""
    weight_gradient: np.ndarray
    bias_gradient: np.ndarray


@dataclass(frozen=True)
class Trace:
    loss: float
    layers: list[LayerTrace]


def is_tiny(sizes: Sequence[int]) -> bool:
    return sum((n_in + 1) * n_out for n_in, n_out in pairwise(sizes)) <= TINY_PARAMETERS


def _initial_std(n_in: int, n_out: int, activation: str) -> float:
    """He's where the activation passes about half of its input, and Glorot's otherwise."""
    return math.sqrt(2 / n_in if activation in ("relu", "swish") else 2 / (n_in + n_out))


class DenseStack(nn.Model):
    input_names: list[str] | None = None
    """The columns of x, if it was fitted on a DataFrame. Later DataFrames are matched to them by name."""
    target_names: list[str] | None = None
    """Likewise for y."""

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str | Sequence[str] = "relu",
        output: str = "linear",
        *,
        loss: str | None = None,
        dropout: float = 0.0,
        backend: str | Backend = "auto",
        precision: str = "auto",
        seed: int = 0,
        threads: int | None = None,
        weights: WeightSource | None = None,
    ) -> None:
        config = self.config = NetworkConfig.checked(sizes, activation, output, loss, dropout)
        shapes = zip(pairwise(config.sizes), config.activations, strict=True)
        self.layers = [nn.Dense(*pair, bias=True, std=_initial_std(*pair, name)) for pair, name in shapes]
        self.layers[-1].weight.hidden = False
        if precision == "float8":
            raise ValueError('precision="float8" is for language models; a Network takes "float32" or "bfloat16".')
        tiny = is_tiny(config.sizes)
        super().__init__(backend, "float32" if precision == "auto" else precision, seed, threads, weights, tiny)
        self._wide = accumulation_dtype(self.dtype)

    def check_batch(self, inputs: Any, targets: Any) -> tuple[np.ndarray, np.ndarray]:
        targets = in_fitted_order("y", targets, self.target_names)
        inputs = check_inputs(in_fitted_order("x", inputs, self.input_names), self.config.sizes[0], self._wide)
        config = self.config
        return inputs, check_targets(
            targets, (len(inputs), config.sizes[-1]), config.gives_classes, config.loss, self._wide
        )

    def loss(self, run: Pass, inputs: Array, targets: Array, losses: Array, weights: Array | None = None) -> None:
        self._forward(run, inputs, targets, losses, weights)

    def _forward(self, run: Pass, inputs: Array, targets: Array, losses: Array, weights: Array | None) -> list[Tensor]:
        """Through to the loss. Returns each layer's z."""
        config = self.config
        zs = self._layers(Tensor(run.backend.cast(inputs, self.dtype), run, constant=True))
        # The other losses work from logits, which is stable.
        x = ops.activate(zs[-1], config.activations[-1]) if config.loss == "mse" else zs[-1]
        ops.row_loss(config.loss, x, targets, weights, losses)
        return zs

    def _layers(self, x: Tensor) -> list[Tensor]:
        zs = [self.layers[0](x)]
        for layer, name in zip(self.layers[1:], self.config.activations, strict=False):
            zs.append(layer(ops.dropout(ops.activate(zs[-1], name), self.config.dropout)))
        return zs

    def predict(self, x: Any) -> Any:
        """The output layer's values, NumPy [rows, outputs]. Inside a loss that trains it, they are a Tensor."""
        if (run := current_pass.get()) and run.model is self:
            return ops.activate(self._layers(lift(run, x))[-1], self.config.activations[-1])
        x = in_fitted_order("x", x, self.input_names)
        x, backend = check_inputs(x, self.config.sizes[0], self._wide, 0), self.backend
        if not 0 < len(x) <= PREDICT_ROWS:
            parts = [self.predict(x[start : start + PREDICT_ROWS]) for start in range(0, len(x), PREDICT_ROWS)]
            return np.concatenate([np.empty((0, self.config.sizes[-1]), self._wide), *parts])
        with backend.active(), trusted:
            x = backend.borrow(x, self.dtype)
            # Straight on the kernels: for one row, tensors would take longer than the arithmetic.
            for weight, bias, name in self._kernel_calls:
                x = backend.activate(backend.dense(x, weight.weight, bias.weight.value), name)
            return backend.hand_over(x)

    @cached_property
    def _kernel_calls(self) -> list[tuple[Any, Any, str]]:
        return [
            (layer.weight, layer.bias, name) for layer, name in zip(self.layers, self.config.activations, strict=True)
        ]

    def _losses_and_outputs(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's loss and what `predict` gives for it, from one forward pass over a checked batch."""
        backend = self.backend
        outputs = []
        with backend.active():
            losses = backend.empty((len(x),), self._wide)
            for start in range(0, len(x), PREDICT_ROWS):
                rows = slice(start, start + PREDICT_ROWS)
                run = Pass(backend, self.dtype)
                z = self._forward(run, backend.borrow(x[rows]), backend.borrow(y[rows]), losses[rows], None)[-1]
                outputs.append(backend.hand_over(backend.activate(z.data, self.config.activations[-1])))
            return backend.to_numpy(losses), np.concatenate(outputs)

    def trace(self, x: Any, y: Any) -> Trace:
        """One forward and backward pass laid open, without dropout and without an update."""
        x, y = self.check_batch(x, y)
        backend = self.backend
        with backend.active():
            gradients = {
                parameter: backend.zeros(parameter.shape, self._wide) for parameter in self.parameters().values()
            }
            run, losses = Pass(backend, self.dtype, gradients), backend.empty((len(x),), self._wide)
            zs = self._forward(run, backend.asarray(x), backend.asarray(y), losses, None)
            run.backward()
            layers = []
            for layer, name, z in zip(self.layers, self.config.activations, zs, strict=True):
                arrays = (
                    z.data,
                    backend.activate(z.data, name),
                    z.node.gradient,
                    *map(run.gradient, (layer.weight, layer.bias)),
                )
                before, after, *sums = (backend.to_numpy(array).astype(self._wide) for array in arrays)
                layers.append(LayerTrace(before, after, *(total / len(x) for total in sums)))
            return Trace(float(backend.to_numpy(losses).mean(dtype=np.float64)), layers)

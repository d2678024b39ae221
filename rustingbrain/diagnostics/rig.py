"""Feeds a kernel case the same numbers on any backend, and collects what comes out."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..backends import Backend
from ..backends.operands import BFLOAT16, Array, DType, Weight, accumulation_dtype
from ..nn import Parameter, Pass, Tensor


class Rig:
    """Inputs are seeded by name and exact in bfloat16, so that every precision starts from the same values.

    `nudges` are added to the inputs of those names, for finite differences.
    """

    def __init__(self, backend: Backend, dtype: DType, nudges: Mapping[str, np.ndarray] | None = None) -> None:
        self.backend, self.wide, self._nudges = backend, accumulation_dtype(dtype), nudges or {}
        self._gradients: dict[Parameter, Array] = {}
        self._inputs: dict[str, Tensor | Parameter] = {}
        self._earlier: dict[str, np.ndarray] = {}
        self.first_micro_batch = False
        self.run = Pass(backend, dtype, self._gradients)
        self.rng = np.random.default_rng(0)
        self.results: dict[str, np.ndarray] = {}
        self.extra_loss = 0.0
        """What the case adds to the objective besides its output."""

    def _draw(self, name: str, shape: tuple[int, ...], mean: Any = 0.0, std: float = 1.0) -> np.ndarray:
        values = mean + std * np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
        return values.astype(BFLOAT16).astype(np.float64) + self._nudges.get(name, 0)

    def array(self, name: str, *shape: int, wide: bool = False, mean: Any = 0.0, std: float = 1.0) -> Array:
        return self.backend.asarray(self._draw(name, shape, mean, std), self.wide if wide else self.run.dtype)

    def indices(self, values: Any) -> Array:
        return self.backend.asarray(values, np.int32)

    def tensor(self, name: str, *shape: int, **options: Any) -> Tensor:
        tensor = self._inputs[name] = Tensor(self.array(name, *shape, **options), self.run)
        return tensor

    def parameter(self, name: str, *shape: int) -> Parameter:
        """Its gradient starts above zero, to show that kernels add to it, or as NaN, to show that they overwrite it."""
        parameter = self._inputs[name] = Parameter(shape)
        value = self.array(name, *shape, wide=True)
        parameter.weight = Weight(value, self.backend.rounded(value, self.run.dtype) if parameter.is_matrix else None)
        earlier = self._earlier[name] = self._draw(f"earlier {name}", shape, std=0.01)
        if self.first_micro_batch and parameter.is_matrix:
            self.run.unwritten.add(parameter)
            self._earlier[name] = np.zeros(shape)
            earlier = np.full(shape, np.nan)
        self._gradients[parameter] = self.backend.asarray(earlier, self.wide)
        return parameter

    def keep(self, **arrays: Array) -> None:
        for name, array in arrays.items():
            host = self.backend.to_numpy(array)
            self.results[name] = host if host.dtype.kind == "i" else host.astype(np.float64)

    def finish(self, output: Tensor | None) -> float:
        """Play the backward of a random weighted sum of the output, keep each gradient, and return that objective."""
        objective = self.extra_loss
        if output is not None:
            self.keep(output=output.data)
            shape = output.data.shape
            objective += (self.results["output"] * self._draw("upstream", shape)).sum()
            output.node.gradient = self.array("upstream", *shape, wide=len(shape) == 1)
        self.run.backward()
        for name, x in self._inputs.items():
            self.keep(**{f"d{name}": x.node.gradient if isinstance(x, Tensor) else self._gradients[x]})
            if isinstance(x, Parameter):
                self.results[f"d{name}"] -= self._earlier[name]
        return float(objective)

    @property
    def gradients(self) -> dict[str, np.ndarray]:
        return {name: self.results[f"d{name}"] for name in self._inputs}

"""Parameters, the modules that hold them, and the model that puts them on a device."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ..backends import Backend, choose_backend, choose_dtype
from ..backends.operands import BFLOAT16, Array, Int8Weight, Weight, accumulation_dtype
from ..checks import whole_number
from .paging import AbsentWeight
from .read_only import read_only
from .tape import Pass
from .tensor import Operand, Tensor

WeightSource = Callable[[str, tuple[int, ...]], np.ndarray]
"""Gives the stored parameter of that name and shape, in place of a random start.

A model in bfloat16 keeps a matrix that arrives in bfloat16 as it is, until a Trainer makes it trainable.
"""


@dataclass(eq=False)
class Parameter(Operand):
    """Numbers to learn, which start at normal(mean, std). They get memory when their model is built.

    Inside a block or a loss it takes part in arithmetic, and in `ops`, as a Tensor does.
    """

    shape: tuple[int, ...]
    mean: float = 0.0
    std: float = 0.0
    trainable: bool = True
    quantizable: bool = True
    """False keeps a matrix exact in a quantized model."""
    hidden: bool = True
    """False leaves a matrix to AdamW under Muon, as suits embeddings, output layers and routers."""
    parts: tuple[int, ...] = ()
    """The rows of each of the matrices that are fused in this one, which Muon orthogonalises separately."""
    weight: Weight = field(init=False, repr=False)

    @property
    def value(self) -> Array:
        """To read. `load_state_dict` writes it, and also the copies that a backend derives from a matrix."""
        value = self.weight.value
        return read_only(value) if self.is_matrix and isinstance(value, np.ndarray) else value

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        """Matrices decay and are multiplied in the model's precision; gains and biases stay wide."""
        return len(self.shape) > 1

    def as_tensor(self, run: Pass) -> Tensor:
        def backward(dy: Array) -> tuple[()]:
            run.backend.add_to(run.gradient(self), dy)
            return ()

        value = self.weight.value.astype(
            accumulation_dtype(run.dtype), copy=bool(run.pager and run.pager.moves_weights)
        )
        return run.record(backward, [], value, learns=run.learns(self))[0]

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        if not self.std:
            return np.full(self.shape, self.mean, np.float32)
        values = rng.standard_normal(self.shape, np.float32)
        values *= self.std
        values += self.mean
        return values


def _random_start(parameters: dict[str, Parameter], seed: int) -> WeightSource:
    """The values that one generator gives when all parameters draw from it in turn, read in any order."""
    drawing = [name for name, parameter in parameters.items() if parameter.std]
    states = [np.random.default_rng(seed).bit_generator.state]

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        rng = np.random.default_rng(seed)
        if not parameters[name].std:
            return parameters[name].draw(rng)
        turn = drawing.index(name)
        for i in range(min(turn, len(states) - 1), turn + 1):
            rng.bit_generator.state = states[i]
            values = parameters[drawing[i]].draw(rng)
            states[i + 1 : i + 2] = [rng.bit_generator.state]
        return values

    return draw


def _walk[Found](name: str, value: object, kind: type[Found]) -> Iterator[tuple[str, Found]]:
    if isinstance(value, kind):
        yield name, value
    elif isinstance(value, Module | dict | list | tuple):
        members = vars(value) if isinstance(value, Module) else value
        for key, member in members.items() if isinstance(members, dict) else enumerate(members):
            yield from _walk(f"{name}.{key}" if name else str(key), member, kind)


class Module:
    """Anything with parameters. They are found in its attributes, through modules, lists and dicts."""

    replayable = True
    """A layer's class sets it to promise that its methods only call kernels and other layers, on each token alone.

    The CPU can then replay a decoding step without its Python. A subclass's own methods are not covered.
    """

    def parameters(self) -> dict[str, Parameter]:
        """By dotted name. A shared parameter appears once, under its first name."""
        return self.find(Parameter)

    def find[Found](self, kind: type[Found]) -> dict[str, Found]:
        """The same for its layers of one kind."""
        names: dict[Found, str] = {}
        for name, found in _walk("", self, kind):
            names.setdefault(found, name)
        return {name: found for found, name in names.items()}

    @property
    def n_parameters(self) -> int:
        """Shared weights count once."""
        return sum(parameter.size for parameter in self.parameters().values())


class Model(Module):
    """A module on a backend, which a Trainer can train. A subclass creates its layers, then calls this __init__."""

    has_absent_weights = False
    shards: Any = None
    """The Trainer's storage, while the weights are sharded over its processes."""
    writes = True
    """False in all processes but the first, once the model has been sharded."""

    def __init__(
        self,
        backend: str | Backend = "auto",
        precision: str = "auto",
        seed: int = 0,
        threads: int | None = None,
        weights: WeightSource | None = None,
        tiny: bool = False,
        quantize: str | None = None,
        lazy: bool = False,
    ) -> None:
        """With `lazy`, a matrix is drawn or read only when it is needed, so that a Trainer can keep a share of it."""
        if quantize not in (None, "int8"):
            raise ValueError(f'quantize must be "int8" or None, not {quantize!r}.')
        self.quantize = quantize
        self.seed = whole_number("seed", seed, least=0)
        self.backend, self.backend_reason = choose_backend(backend, threads, tiny)
        self.asked = dict(backend=backend, threads=threads)
        self.dtype = choose_dtype(self.backend, precision)
        self.float8 = precision == "float8"
        self.storage: object = None
        """Stands for the trainer whose flat buffer the parameters now lie in."""
        source, self.has_absent_weights = weights or _random_start(self.parameters(), self.seed), lazy

        def placed(name: str, parameter: Parameter) -> Weight:
            with self.backend.active():
                return self._placed(parameter, source(name, parameter.shape))

        for name, parameter in self.parameters().items():
            if lazy and parameter.is_matrix:
                parameter.weight = AbsentWeight(
                    parameter.shape, partial(lambda *key: placed(*key).value, name, parameter)
                )
            else:
                parameter.weight = placed(name, parameter)

    def gather_weights(self) -> None:
        """Has this process hold every weight, as a pass outside a Trainer needs. If sharded, all processes call it."""
        with self.backend.active():
            for parameter in self.parameters().values():
                if isinstance(parameter.weight, AbsentWeight):
                    parameter.weight = self._placed(parameter, self.backend.to_numpy(parameter.weight.value))
                    self.storage = None
        self.has_absent_weights, self.shards = False, None

    def read_by_first_process(self) -> AbstractContextManager[bool]:
        """Around code that reads weights, which is to run only where this gives True. See `PagedStorage.served`."""
        return self.shards.served() if self.shards else nullcontext(self.writes)

    def replace_weight(self, parameter: Parameter, host: np.ndarray) -> None:
        """Of a sharded matrix, only this process's share is kept."""
        if isinstance(parameter.weight, AbsentWeight) and parameter.weight.write:
            parameter.weight.write(host)
        else:  # a trainer's recorded step holds the old address, and must notice
            parameter.weight, self.storage = self._placed(parameter, host), None

    def check_trainable(self) -> None:
        if late := [name for name, parameter in self.parameters().items() if not hasattr(parameter, "weight")]:
            raise ValueError(f"{late[0]} was added after the model was built. Make it part of a block.")
        if any(p.trainable and isinstance(p.weight, Int8Weight) for p in self.parameters().values()):
            self.refuse_if_quantized("trained, except through an adapter")

    def _placed(self, parameter: Parameter, host: np.ndarray) -> Weight:
        if parameter.is_matrix and parameter.quantizable and self.quantize:
            return self.backend.quantized(host, self.dtype)
        if parameter.is_matrix and host.dtype == self.dtype == BFLOAT16:
            value = self.backend.asarray(host)
            return Weight(value, value)
        value = self.backend.asarray(host, accumulation_dtype(self.dtype))
        return Weight(value, self.backend.rounded(value, self.dtype) if parameter.is_matrix else None)

    def refuse_if_quantized(self, action: str) -> None:
        """`action` is a participle, such as "trained"."""
        if self.quantize:
            raise ValueError(f"A model with quantize={self.quantize!r} cannot be {action}. Load it without quantize.")

    @property
    def precision(self) -> str:
        """Of activations and matrix operands, such as "bfloat16" or "float32"; never auto."""
        return "float8" if self.float8 else self.dtype.name

    @property
    def where(self) -> str:
        """Which backend it runs on, and why."""
        return f"Backend {self.backend.name} ({self.backend_reason}), {self.precision}: {self.backend.describe()}"

    def state_dict(self) -> dict[str, np.ndarray]:
        """A wide copy of every parameter, by name."""
        with self.backend.active():
            copies = ((name, self.backend.to_numpy(parameter.value)) for name, parameter in self.parameters().items())
            return {name: copy.astype(accumulation_dtype(self.dtype), copy=False) for name, copy in copies}

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        """Overwrite every parameter. Nothing changes unless all names and shapes fit."""
        self.refuse_if_quantized("given other weights")
        parameters = self.parameters()
        if odd := sorted(parameters.keys() ^ weights.keys()):
            problem = "lack" if odd[0] in parameters else "have the unknown name"
            raise ValueError(f"The weights {problem} {odd[0]!r} ({len(odd)} names differ from the model's).")
        arrays = {name: np.asarray(weights[name], accumulation_dtype(self.dtype)) for name in parameters}
        for name, parameter in parameters.items():
            if arrays[name].shape != parameter.shape:
                raise ValueError(f"{name} has shape {arrays[name].shape}, but the model needs {parameter.shape}.")
        with self.backend.active():
            for name, parameter in parameters.items():
                weight, array = parameter.weight, arrays[name]
                absent = isinstance(weight, AbsentWeight)
                if absent or (weight.value.dtype == BFLOAT16 and not np.array_equal(array.astype(BFLOAT16), array)):
                    self.replace_weight(parameter, array)
                    continue
                weight.value[...] = self.backend.asarray(array, weight.value.dtype)
                if weight.rounded is not None and weight.rounded is not weight.value:
                    weight.rounded[...] = weight.value
                weight.layouts.clear()
        if self.float8:  # a trainer's scales are those of the old weights
            self.storage = None

    def check_batch(self, inputs: Any, targets: Any) -> tuple[np.ndarray, np.ndarray]:
        """The batch as host arrays in the types that `loss` takes, or a ValueError."""
        raise NotImplementedError

    def count(self, targets: np.ndarray) -> tuple[int, int]:
        """How many losses a checked batch has, and how many of them are real: by default one a row."""
        return len(targets), len(targets)

    def loss(self, run: Pass, inputs: Array, targets: Array, losses: Array) -> None:
        """Write each target's loss to the flat `losses`, and in training start the gradient of their sum."""
        raise NotImplementedError

"""The gradient of a function of arrays, and its check against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends import Backend
from ..backends.operands import FLOAT64
from .calls import brought, is_float, placement, returned
from .tape import Pass
from .tensor import Tensor, lift

N_DIRECTIONS, STEP = 3, 1e-6


def value_and_grad(function: Callable[..., Any], backend: str | Backend | None = None) -> Callable[..., Any]:
    """`value, gradients = value_and_grad(f)(x, w)`, for an f that returns a scalar.

    f gets each positional argument that is a float or an array of floats as a Tensor, and the rest as they are.
    `gradients` has one array for each of the former, in its shape and type. The arrays choose the backend, as in `ops`.
    """

    def call(*arguments: Any, **keywords: Any) -> tuple[Any, tuple[Any, ...]]:
        if any(isinstance(x, Tensor) for x in arguments):
            raise ValueError("value_and_grad takes arrays, not tensors: there are no gradients of gradients.")
        device, dtype, gpu_array = placement(arguments, backend)
        run = Pass(device, dtype, gradients={})
        with device.active(), run:
            floats = {i: x for i, x in enumerate(arguments) if type(x) is float or is_float(x)}
            tensors = {i: Tensor(lift(run, brought(device, x), stays=True).data, run) for i, x in floats.items()}
            value = lift(run, function(*(tensors.get(i, x) for i, x in enumerate(arguments)), **keywords))
            if value.data.size != 1:
                raise ValueError(f"The function must return a scalar, not shape {value.shape}. Take its sum or mean.")
            value.node.gradient = device.xp.ones(value.shape, value.dtype)
            run.backward()
            gradients: list[Any] = []
            for i, x in tensors.items():
                gradient = device.zeros(x.shape, x.dtype) if x.node.gradient is None else x.node.gradient
                # Addition hands one array to both of its operands.
                shared = any(device.xp.may_share_memory(gradient, other) for other in gradients)
                gradients.append(gradient.astype(getattr(floats[i], "dtype", x.dtype), copy=shared))
            results = [returned(device, y, gpu_array) for y in (value.data.reshape(()), *gradients)]
        return results[0][()] if gpu_array is None else results[0], tuple(results[1:])

    return call


def check_gradient(function: Callable[..., Any], *arguments: Any, tolerance: float = 1e-5) -> float:
    """Compares the backward of a function of tensors, such as one from `op`, with finite differences in float64.

    The function may return any shape. The result is the largest relative error along a few random directions, and one
    past `tolerance` raises ValueError. Keep the arguments away from a kink, such as relu's at 0.
    """
    rng = np.random.default_rng(0)
    arguments = tuple(np.array(x, FLOAT64) if type(x) is float or is_float(x) else x for x in arguments)
    places = [i for i, x in enumerate(arguments) if is_float(x)]
    if not places:
        raise ValueError("check_gradient needs at least one argument that is an array of floats.")

    def weighted_sum(*tensors: Any) -> Tensor:
        y = function(*tensors)
        return (y * np.random.default_rng(1).standard_normal(y.shape)).sum()

    evaluate, worst = value_and_grad(weighted_sum, "numpy"), 0.0
    for i, gradient in zip(places, evaluate(*arguments)[1], strict=True):
        x, found, wanted = arguments[i], [], []
        for _ in range(N_DIRECTIONS):
            nudge = STEP * rng.standard_normal(x.shape)
            ahead, behind = (evaluate(*arguments[:i], np.array(x + d), *arguments[i + 1 :])[0] for d in (nudge, -nudge))
            found.append((gradient * nudge).sum() / STEP)
            wanted.append((ahead - behind) / (2 * STEP))
        error = float(np.linalg.norm(np.subtract(found, wanted)) / max(float(np.linalg.norm(wanted)), 1e-3))
        if not error <= tolerance:
            raise ValueError(f"The gradient of argument {i} differs from finite differences by {error:.2%}.")
        worst = max(worst, error)
    return worst

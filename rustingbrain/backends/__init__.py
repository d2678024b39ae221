"""Backends by name. This package is the only one that imports Numba, CuPy or Triton, and only when asked to."""

import re
from functools import cache
from typing import Any

import numpy as np

from ..checks import whole_number
from .base import Backend, BackendUnavailableError
from .operands import BFLOAT16, DType

__all__ = ["NAMES", "Backend", "BackendUnavailableError", "choose_backend", "choose_dtype", "get_backend"]

NAMES = ("cuda", "cpu", "cupy", "numpy")


def get_backend(name: str | Backend = "auto", *, threads: int | None = None) -> Backend:
    """The backend "cpu", "cuda", "cuda:N" or "auto", or the portable kernels alone, "numpy" or "cupy".

    `threads` limits the "cpu" backend, which by default uses every core that the process may.
    """
    return choose_backend(name, threads)[0]


def is_on_gpu(array: Any) -> bool:
    return hasattr(getattr(array, "device", None), "id")


def backend_for(gpu_array: Any, asked: str | Backend | None = None) -> Backend:
    """For a single call: the one asked for, or else that of the array's card, or "cpu" if there is no such array."""
    if isinstance(asked, Backend):
        return asked
    if gpu_array is not None and asked in (None, "auto", "cuda", "cupy"):
        return _shared(f"{'cupy' if asked == 'cupy' else 'cuda'}:{gpu_array.device.id}")
    return _shared("cpu" if asked is None else asked)


@cache
def _shared(name: str) -> Backend:
    backend = get_backend(name)
    backend.expect_single_calls()
    return backend


def choose_backend(name: str | Backend, threads: int | None = None, tiny: bool = False) -> tuple[Backend, str]:
    """The backend, and why it is the one. A `tiny` model is done before a kernel would have been launched."""
    if isinstance(name, Backend):
        return name, "as asked"
    if tiny and name in ("auto", "cpu"):
        from .host import TinyBackend

        if threads is not None:
            whole_number("threads", threads)
        return TinyBackend(), "the model is tiny"
    if name == "auto":
        try:
            return get_backend("cuda"), "a GPU was found"
        except BackendUnavailableError as error:
            return get_backend("cpu", threads=threads), f"no usable GPU: {error.reason}"
    if name == "cpu":
        from .cpu import CpuBackend

        return CpuBackend(threads), "as asked"
    if name == "numpy":
        from .base import NumpyBackend

        return NumpyBackend(), "as asked"
    if match := re.fullmatch(r"(cuda|cupy)(?::(\d+))?", str(name)):
        from .cuda import open_backend

        return open_backend(int(match[2] or 0), tuned=match[1] == "cuda"), "as asked"
    raise ValueError(f"backend must be auto, cpu, cuda, cuda:N, numpy or cupy, not {name!r}.")


def choose_dtype(backend: Backend, precision: str) -> DType:
    """The type of activations. In "float8" that is bfloat16: only the operands of training's matmuls have 8 bits."""
    if precision == "auto":
        precision = backend.best_precision
    if precision not in backend.precisions:
        allowed = ", ".join(backend.precisions)
        raise ValueError(f"precision must be one of auto, {allowed} on this {backend.name} backend, not {precision!r}.")
    return BFLOAT16 if precision in ("bfloat16", "float8") else np.dtype(precision)

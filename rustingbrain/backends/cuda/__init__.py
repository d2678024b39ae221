"""CuPy memory, cuBLAS products and Triton kernels."""

from ..base import Backend, BackendUnavailableError


def open_backend(index: int, tuned: bool) -> Backend:
    raise BackendUnavailableError("this build has no CUDA backend", 'Use backend="cpu".')

"""Compiles with Numba, and keeps the result on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

# Numba notices an edit only in the file that defines a cached function, so every cached name carries this.
_SOURCES = [path for name in ("cpu", "portable") for path in sorted(Path(__file__).parents[1].glob(f"{name}/*.py"))]
_STAMP = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:10]

# Without Numba's runtime no array is reference-counted, which threads would contend for, and none can be allocated.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def _njit(cache: bool) -> Any:
    return numba.njit(cache=cache, nogil=True, **_OPTIONS)


def compile_cached(function: Callable[..., Any], name: str, compiler: Callable[[bool], Any] = _njit) -> Any:
    """The cache lies beside the package or, if that is read-only, in the user's cache folder."""
    function.__qualname__ = f"{name}_{_STAMP}"
    try:
        return compiler(True)(function)
    except RuntimeError:  # neither can be written
        return compiler(False)(function)


def helper(function: Callable[..., Any]) -> Any:
    """A function that only compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)

"""What this machine has, and which backends run on it."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import __version__
from ..backends import NAMES, BackendUnavailableError, get_backend

LIBRARIES = ("numpy", "numba", "llvmlite", "tokenizers", "cupy-cuda12x", "cupy-cuda13x", "nvmath-python", "triton")


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def hardware() -> dict[str, Any]:
    pages = hasattr(os, "sysconf") and "SC_PHYS_PAGES" in os.sysconf_names
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "cores": os.cpu_count(),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30, 1) if pages else None,
    }


def versions() -> dict[str, str]:
    installed = {name: found.version for name in LIBRARIES for found in metadata.distributions(name=name)}
    return {"rustingbrain": __version__, "python": platform.python_version(), **installed}


def info() -> dict[str, Any]:
    """Hardware, library versions, each backend or why it is unavailable, and the one that "auto" picks."""
    backends: dict[str, dict[str, Any]] = {}
    for name in NAMES:
        try:
            backend = get_backend(name)
        except BackendUnavailableError as error:
            backends[name] = {"available": False, "reason": str(error)}
        else:
            backends[name] = {
                "available": True,
                "description": backend.describe(),
                "precisions": list(backend.precisions),
                "auto_precision": backend.best_precision,
            }
    auto = next(name for name in NAMES if backends[name]["available"])
    return {"hardware": hardware(), "versions": versions(), "backends": backends, "auto": auto}

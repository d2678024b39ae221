"""Every kernel in plain array code, run by NumPy or by CuPy: the specification, and the oracle of the parity tests."""

from typing import Any

import numpy as np

from ..operands import Array
from .attention import AttentionKernels
from .dense import DenseKernels
from .elementwise import ElementwiseKernels
from .experts import ExpertKernels
from .loss import LossKernels
from .low_rank import LowRankKernels
from .norm import NormKernels
from .routing import RoutingKernels
from .sampling import SamplingKernels
from .update import UpdateKernels


class PortableBackend(
    AttentionKernels,
    DenseKernels,
    ElementwiseKernels,
    ExpertKernels,
    LossKernels,
    LowRankKernels,
    NormKernels,
    RoutingKernels,
    SamplingKernels,
    UpdateKernels,
):
    """All the kernels. A subclass adds the memory that they run on."""

    precisions: tuple[str, ...] = ("float32", "bfloat16", "float64")


class NumpyBackend(PortableBackend):
    name = "numpy"
    xp = np

    def describe(self) -> str:
        return f"portable kernels on NumPy {np.__version__}"

    def asarray(self, host: Any, dtype: Any = None) -> Array:
        return np.array(host, dtype, order="C")

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.array(array)

"""NumPy memory and Numba kernels, on one thread pool."""

import numba

from . import target
from .attention import AttentionKernels
from .cache import CacheKernels
from .decoding import Decoding
from .dense import DenseKernels
from .elementwise import ElementwiseKernels
from .experts import ExpertKernels
from .footprint import CpuFootprint
from .lora import LoraKernels
from .loss import LossKernels
from .muon import MuonKernels
from .norm import NormKernels
from .routing import RoutingKernels
from .sampling import SamplingKernels
from .update import UpdateKernels


class CpuBackend(
    AttentionKernels,
    CacheKernels,
    Decoding,
    DenseKernels,
    ElementwiseKernels,
    ExpertKernels,
    LossKernels,
    LoraKernels,
    MuonKernels,
    NormKernels,
    RoutingKernels,
    SamplingKernels,
    UpdateKernels,
):
    name = "cpu"
    precisions = ("float32", "bfloat16")
    best_precision = "bfloat16" if target.NATIVE_BFLOAT16 else "float32"
    footprint = CpuFootprint()
    micro_batch_tokens = 2048

    def describe(self) -> str:
        return (
            f"{self.threads} thread{'s' * (self.threads > 1)}, Numba {numba.__version__} kernels for {target.NAME} "
            f"({32 * target.LANES}-bit vectors, {'native' if target.NATIVE_BFLOAT16 else 'emulated'} bfloat16)"
        )

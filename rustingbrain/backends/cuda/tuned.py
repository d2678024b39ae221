"""The backend "cuda"."""

import numpy as np

from .attention import AttentionKernels
from .cache import CacheKernels
from .device import Device
from .elementwise import ElementwiseKernels
from .footprint import CudaFootprint
from .int8 import Int8Kernels
from .loss import LossKernels
from .muon import MuonKernels
from .norm import NormKernels
from .routing import RoutingKernels
from .sampling import SamplingKernels
from .update import UpdateKernels


class CudaBackend(
    AttentionKernels,
    CacheKernels,
    ElementwiseKernels,
    Int8Kernels,
    LossKernels,
    MuonKernels,
    NormKernels,
    RoutingKernels,
    SamplingKernels,
    UpdateKernels,
):
    """cuBLAS for dense products, and Triton for all the rest."""

    name = "cuda"
    precisions = ("float32", "bfloat16")
    best_precision = "bfloat16"

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.footprint = CudaFootprint(device)
        self.kernel_path = "cuBLAS and Triton kernels"
        # Each chunk of logits costs a pass over the head's gradient, so chunks are as large as the card can spare.
        self.logits_bytes = min(1 << 30, device.card.memory_bytes // 32)

    def try_a_kernel(self) -> None:
        """Raises unless Triton, its assembler and the driver work together."""
        with self.active():
            one = self.asarray([[1.0]], np.float32)
            if self.to_numpy(self.add(one, one)) != 2:
                raise ArithmeticError("a test kernel gave a wrong result")

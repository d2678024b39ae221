"""The backend "cuda"."""

from collections.abc import Callable, Sequence

import numpy as np

from ..signatures import check_operands
from . import activations, copies, elementwise, experts, float8, loss, norm, routing, sampling, tuned_gemm, update
from . import attention as attention_kernels
from . import dense as dense_kernels
from . import lora as lora_kernels
from . import muon as muon_kernels
from . import norm_rope as norm_rope_kernels
from . import rope as rope_kernels
from .device import Device
from .footprint import CudaFootprint, logits_bytes, update_bytes
from .launch import TritonBackend
from .verifier import Verifier, guard_kernels

OLDEST_FLOAT8 = 89


@check_operands
@guard_kernels
class CudaBackend(TritonBackend):
    """cuBLAS for dense products, and Triton for all the rest."""

    name = "cuda"
    precisions: tuple[str, ...] = ("float32", "bfloat16")
    best_precision = "bfloat16"
    verify = True
    overwrites_gradients = True
    widens_weights = False
    _row_multiple = 8
    """Rows are the inner axis of the head's gradient, which cuBLAS wants aligned as well."""

    copy = copies.copy
    cast = copies.cast
    add_to = copies.add_to
    sum = copies.sum
    take_rows = copies.take_rows
    put_rows = copies.put_rows
    split_packed = copies.split_packed

    dense = dense_kernels.dense
    dense_backward = dense_kernels.dense_backward
    embedding = dense_kernels.embedding
    embedding_backward = dense_kernels.embedding_backward

    lora = lora_kernels.lora
    lora_backward = lora_kernels.lora_backward

    activate = activations.activate
    activate_backward = activations.activate_backward
    row_loss = activations.row_loss

    add = elementwise.add
    swiglu = elementwise.swiglu
    swiglu_backward = elementwise.swiglu_backward
    dropout = elementwise.dropout

    rms_norm = norm.rms_norm
    rms_norm_backward = norm.rms_norm_backward

    rope = rope_kernels.rope
    norm_rope = norm_rope_kernels.norm_rope
    norm_rope_backward = norm_rope_kernels.norm_rope_backward
    store_kv = rope_kernels.store_kv
    append_kv = rope_kernels.append_kv

    attention = attention_kernels.attention
    attention_backward = attention_kernels.attention_backward
    cached_attention = attention_kernels.cached_attention

    route = routing.route
    route_backward = routing.route_backward

    expert_dense = experts.expert_dense
    expert_dense_backward = experts.expert_dense_backward
    expert_combine = experts.expert_combine
    expert_combine_backward = experts.expert_combine_backward

    cross_entropy = loss.cross_entropy
    _loss_chunk = loss.loss_chunk

    sample = sampling.sample

    to_float8 = float8.to_float8
    float8_matmul = tuned_gemm.float8_matmul
    update_scales = float8.update_scales
    rms_norm_float8 = float8.rms_norm_float8
    rms_norm_backward_float8 = float8.rms_norm_backward_float8
    swiglu_float8 = float8.swiglu_float8
    swiglu_backward_float8 = float8.swiglu_backward_float8
    norm_rope_backward_float8 = norm_rope_kernels.norm_rope_backward_float8

    clip_gradient = update.clip_gradient
    sgd = update.sgd
    adamw = update.adamw
    round_into = update.round_into

    muon = muon_kernels.muon
    update_bytes = update_bytes

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        if device.card.capability >= OLDEST_FLOAT8:
            self.precisions += ("float8",)
        self.footprint = CudaFootprint(device)
        self.verifier = Verifier(device, self.versions)
        self.kernel_path = "cuBLAS and Triton kernels"
        self.logits_bytes = logits_bytes(device.card.memory_bytes)

    def try_a_kernel(self) -> None:
        """Raises unless Triton, its assembler and the driver work together. Values are the verifier's business."""
        with self.active():
            one = self.asarray([[1.0]], np.float32)
            self.to_numpy(elementwise.add(self, one, one))

    def gives_way(self, kernel: str) -> bool:
        return self.verify and kernel in self.verifier.rejected

    def rehearse(self, kind: str, work: Callable[[], object], look_alikes: Sequence[Callable[[], object]] = ()) -> None:
        with self.active():
            if not self.verify or not self.verifier.needs_rehearsal(kind):
                return
            graphs, peak_bytes = self.graphs, self.device.peak_bytes
            try:
                self.graphs = self.verify = False
                self.compile_for([work, *look_alikes])
                self.verify = True
                self.verifier.rehearse(kind, work)
            finally:
                self.graphs, self.verify = graphs, True
                self.device.release_idle()
                self.device.peak_bytes = peak_bytes

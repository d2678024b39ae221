"""NumPy memory and Numba kernels, on one thread pool."""

from collections.abc import Callable
from typing import Any

import numba

from ..operands import Array, DType
from ..overrides import undeclared_methods
from ..signatures import check_operands
from . import attention as attention_kernels
from . import cached_attention as cache_kernels
from . import dense as dense_kernels
from . import elementwise, experts, int8, loss, memory, norm, replay, routing, sampling, target, update
from . import lora as lora_kernels
from . import muon as muon_kernels
from . import rope as rope_kernels
from .footprint import CpuFootprint
from .launch import PoolBackend


@check_operands
class CpuBackend(PoolBackend):
    """Each kernel is a function in the file of its operation."""

    name = "cpu"
    precisions = ("float32", "bfloat16", "float8")
    best_precision = "bfloat16" if target.NATIVE_BFLOAT16 else "float32"
    footprint = CpuFootprint()
    micro_batch_tokens = 2048
    replayable = True
    """These kernels compute only by launches on the pool, or else tell the recording, so decoding can be replayed."""

    dense = dense_kernels.dense
    dense_backward = dense_kernels.dense_backward
    embedding = dense_kernels.embedding
    embedding_backward = dense_kernels.embedding_backward
    quantized = int8.quantized

    lora = lora_kernels.lora
    lora_backward = lora_kernels.lora_backward

    copy_columns = elementwise.copy_columns
    sum = elementwise.sum
    add = elementwise.add
    swiglu = elementwise.swiglu
    swiglu_backward = elementwise.swiglu_backward
    swiglu_apart = elementwise.swiglu_apart
    swiglu_apart_backward = elementwise.swiglu_apart_backward
    dropout = elementwise.dropout

    rms_norm = norm.rms_norm
    rms_norm_backward = norm.rms_norm_backward

    rope = rope_kernels.rope
    rotated = rope_kernels.rotated
    norm_rope = rope_kernels.norm_rope
    norm_rope_backward = rope_kernels.norm_rope_backward
    store_kv = rope_kernels.store_kv

    attention = attention_kernels.attention
    attention_backward = attention_kernels.attention_backward
    cached_attention = cache_kernels.cached_attention

    route = routing.route
    route_backward = routing.route_backward

    expert_dense = experts.expert_dense
    expert_dense_backward = experts.expert_dense_backward
    expert_combine = experts.expert_combine
    expert_combine_backward = experts.expert_combine_backward

    cross_entropy = loss.cross_entropy

    sample = sampling.sample

    _sum_of_squares = update.sum_of_squares
    _apply_rule = update.apply_rule
    copy = update.copy
    round_into = update.round_into
    muon = muon_kernels.muon
    update_bytes = muon_kernels.update_bytes

    def describe(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return (
            f"{threads}, Numba {numba.__version__} kernels for {target.NAME} "
            f"({32 * target.LANES}-bit vectors, {'native' if target.NATIVE_BFLOAT16 else 'emulated'} bfloat16)"
        )

    def rounded(self, value: Array, dtype: DType) -> None:
        """Weights are rounded as they are packed."""

    def repeatable(self, step: Callable[..., None]) -> Callable[..., None]:
        return memory.recycling(step)

    def transient(self, work: Callable[[], Any]) -> None:
        with replay.setting(transient=True):
            memory.recycling(work)()

    def decoding(self, step: Callable[..., None], only_kernels: bool) -> Callable[..., None]:
        # A kernel that the user replaced may compute in any way, so a step that could call it runs from Python.
        replaced = any(replay.may_run_in_decoding(name) for name in undeclared_methods(self, "replayable"))
        return replay.Replay(step, record=only_kernels and not replaced)

    # NumPy computes these two, which a replay would leave out. The portable kernels' matmuls all come through here.

    def matmul(self, a: Array, b: Array) -> Array:
        replay.give_up_recording()
        return super().matmul(a, b)

    def activate(self, z: Array, name: str) -> Array:
        replay.give_up_recording()
        return super().activate(z, name)

"""Every kernel in plain array code, run by NumPy or by CuPy: the specification, and the oracle of the parity tests."""

from functools import cached_property
from typing import Any

import numpy as np

from ..base import Backend
from ..operands import Array, DType
from . import attention as attention_kernels
from . import dense as dense_kernels
from . import elementwise, experts, float8, loss, norm, routing, sampling, update
from . import lora as lora_kernels
from . import rope as rope_kernels


class PortableBackend(Backend):
    """All the kernels, each a function in the file of its operation. A subclass adds the memory that they run on."""

    precisions: tuple[str, ...] = ("float32", "bfloat16", "float8", "float64")

    matmul = dense_kernels.matmul
    dense = dense_kernels.dense
    dense_backward = dense_kernels.dense_backward
    embedding = dense_kernels.embedding
    embedding_backward = dense_kernels.embedding_backward

    lora = lora_kernels.lora
    lora_backward = lora_kernels.lora_backward

    add = elementwise.add
    activate = elementwise.activate
    activate_backward = elementwise.activate_backward
    swiglu = elementwise.swiglu
    swiglu_backward = elementwise.swiglu_backward
    dropout = elementwise.dropout

    rms_norm = norm.rms_norm
    rms_norm_backward = norm.rms_norm_backward

    rope = rope_kernels.rope
    norm_rope = rope_kernels.norm_rope
    norm_rope_backward = rope_kernels.norm_rope_backward
    store_kv = rope_kernels.store_kv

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
    row_loss = loss.row_loss

    sample = sampling.sample

    to_float8 = float8.to_float8
    from_float8 = float8.from_float8
    float8_matmul = float8.float8_matmul
    update_scales = float8.update_scales

    clip_gradient = update.clip_gradient
    sgd = update.sgd
    adamw = update.adamw
    muon = update.muon
    update_bytes = update.update_bytes

    @cached_property
    def float8_tables(self) -> dict[DType, list[Array]]:
        """Copied to the device on first use."""
        return {}


class NumpyBackend(PortableBackend):
    name = "numpy"
    xp = np

    def describe(self) -> str:
        return f"portable kernels on NumPy {np.__version__}"

    def asarray(self, host: Any, dtype: Any = None) -> Array:
        return np.array(host, dtype, order="C")

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.array(array)

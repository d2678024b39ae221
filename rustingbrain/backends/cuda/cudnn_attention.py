"""cuDNN's attention, a candidate beside our own. Strides let it read and write the fused rows where they lie."""

from typing import Any

import numpy as np

from ..operands import BFLOAT16, FLOAT32, Array, DType, Heads
from .tuner import UnsupportedError

SEQ_MULTIPLE = 128
"""Each shape needs a plan, which is slow to build. Training lengths are round, and prompts seldom are."""


class CudnnAttention:
    def __init__(self, xp: Any, cudnn: Any, handle: int) -> None:
        self._xp, self._cudnn, self._handle = xp, cudnn, handle
        self._plans: dict[tuple, tuple[Any, list[Any]]] = {}
        number = cudnn.backend_version()
        self.version = f"{number // 10000}.{number // 100 % 100}.{number % 100}"

    def suits(self, dtype: DType, heads: Heads, seq_len: int) -> bool:
        plain = heads.window is None and heads.head_dim <= 128
        return dtype == BFLOAT16 and plain and heads.head_dim % 8 == 0 and seq_len % SEQ_MULTIPLE == 0

    def forward(self, qkv: Array, heads: Heads, seq_len: int) -> tuple[Array, Array]:
        batch = len(qkv) // seq_len
        y = self._xp.empty((len(qkv), heads.q_width), BFLOAT16)
        lse = self._xp.empty((batch, heads.n_heads, seq_len), FLOAT32)
        self._execute((False, heads, batch, seq_len), [*_split(qkv, heads), y, lse])
        return y, lse

    def backward(self, dy: Array, qkv: Array, y: Array, lse: Array, heads: Heads, seq_len: int) -> Array:
        dqkv = self._xp.empty(qkv.shape, BFLOAT16)
        self._execute((True, heads, len(lse), seq_len), [*_split(qkv, heads), y, lse, dy, *_split(dqkv, heads)])
        return dqkv

    def _execute(self, shape: tuple[bool, Heads, int, int], arrays: list[Array]) -> None:
        if shape not in self._plans:
            self._plans[shape] = self._plan(*shape)
        graph, tensors = self._plans[shape]
        workspace = self._xp.empty((max(graph.get_workspace_size(), 1),), np.uint8)
        addresses = {tensor: array.data.ptr for tensor, array in zip(tensors, arrays, strict=True)}
        graph.execute(addresses, workspace.data.ptr, handle=self._handle)

    def _plan(self, *shape: Any) -> tuple[Any, list[Any]]:
        cudnn = self._cudnn
        try:
            graph, tensors = self.described(*shape)
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.check_support()
            graph.build_plans()
        except cudnn.cudnnGraphNotSupportedError as error:
            raise UnsupportedError(f"cuDNN has no plan for this attention: {error}") from error
        return graph, tensors

    def described(self, backward: bool, heads: Heads, batch: int, seq_len: int) -> tuple[Any, list[Any]]:
        """cuDNN's graph, and its tensors: q, k, v, y, lse and, for the backward, dy, dq, dk, dv."""
        cudnn = self._cudnn
        narrow, wide = cudnn.data_type.BFLOAT16, cudnn.data_type.FLOAT
        graph = cudnn.pygraph(
            io_data_type=narrow, intermediate_data_type=wide, compute_data_type=wide, handle=self._handle
        )

        def layout(n_heads: int, width: int) -> tuple[list[int], list[int], Any]:
            return [batch, n_heads, seq_len, heads.head_dim], [seq_len * width, heads.head_dim, width, 1], narrow

        fused = [layout(n, heads.width) for n in (heads.n_heads, heads.n_kv_heads, heads.n_kv_heads)]
        rows = layout(heads.n_heads, heads.q_width)
        lse = [batch, heads.n_heads, seq_len, 1], [heads.n_heads * seq_len, seq_len, 1, 1], wide
        given, made = ([*fused, rows, lse, rows], fused) if backward else (fused, [rows, lse])
        inputs = [graph.tensor(dim=dim, stride=stride, data_type=kind) for dim, stride, kind in given]
        options = dict(zip(["q", "k", "v", "o", "stats", "dO"], inputs, strict=False))
        options |= dict(attn_scale=heads.head_dim**-0.5, use_causal_mask=True)
        outputs = graph.sdpa_backward(**options) if backward else graph.sdpa(**options, generate_stats=True)
        for tensor, (dim, stride, kind) in zip(outputs, made, strict=True):
            tensor.set_output(True).set_dim(dim).set_stride(stride).set_data_type(kind)
        return graph, [*inputs, *outputs]


def _split(qkv: Array, heads: Heads) -> list[Array]:
    return [qkv[:, start:] for start in (0, heads.q_width, heads.q_width + heads.kv_width)]

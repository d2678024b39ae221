"""cuBLAS by its manual: column-major matrices at raw addresses, with leading dimensions and strides."""

import ctypes
from dataclasses import dataclass

import numpy as np

from rustingbrain.backends.operands import BFLOAT16, FLOAT32, FLOAT64

from .gpu import Fault

TYPES = {0: FLOAT32, 1: FLOAT64, 14: BFLOAT16}
SUPPORTED = {(68, 0, 0), (68, 14, 0), (68, 14, 14), (70, 1, 1)}
"""Compute type, type of A and B, type of C."""


@dataclass
class Handle:
    stream: int = 0
    workspace: int = 0


class Cublas:
    def __init__(self, gpu):
        self._gpu, self._handles = gpu, []
        self.products = []
        """m, n, k and the three leading dimensions of each call."""

    def create(self):
        self._gpu.require_selected()
        self._handles.append(Handle())
        return len(self._handles) - 1

    def destroy(self, handle):
        self._handles[handle] = None

    def get_version(self, handle):
        return 130100

    def set_stream(self, handle, stream_id):
        self._handles[handle] = Handle(stream_id)

    def set_workspace(self, handle, workspace, workspace_size_in_bytes):
        assert workspace % 256 == 0
        self._gpu.memory_at(workspace, workspace + workspace_size_in_bytes)
        self._handles[handle].workspace = workspace

    def set_math_mode(self, handle, mode):
        assert mode in (0, 16), "any other mode changes the precision"

    def gemm_ex(
        self, handle, transa, transb, m, n, k, alpha, a, atype, lda, b, btype, ldb,
        beta, c, ctype, ldc, compute_type, algo,
    ):  # fmt: skip
        operands = alpha, a, atype, lda, 0, b, btype, ldb, 0, beta, c, ctype, ldc, 0
        self.gemm_strided_batched_ex(handle, transa, transb, m, n, k, *operands, 1, compute_type, algo)

    def gemm_strided_batched_ex(
        self, handle, transa, transb, m, n, k, alpha, a, atype, lda, stride_a, b, btype, ldb, stride_b,
        beta, c, ctype, ldc, stride_c, batch_count, compute_type, algo,
    ):  # fmt: skip
        gpu, state = self._gpu, self._handles[handle]
        if not (state.stream and state.workspace):
            raise Fault("a product on the default stream, or without a workspace, cannot be captured")
        gpu.memory_at(state.workspace, state.workspace + 1)
        if (
            atype != btype
            or (compute_type, atype, ctype) not in SUPPORTED
            or (atype == 14 and gpu.card.capability < 80)
        ):
            raise Fault("CUBLAS_STATUS_NOT_SUPPORTED")
        assert algo == -1 and {transa, transb} <= {0, 1} and max(m, n, k, lda, ldb, ldc) < 2**31
        scalar = ctypes.c_double if compute_type == 70 else ctypes.c_float
        alpha, beta, wide = scalar.from_address(alpha).value, scalar.from_address(beta).value, np.dtype(scalar)
        memories = []
        left = self._matrices(memories, a, atype, m, k, transa, lda, stride_a, batch_count)
        right = self._matrices(memories, b, btype, k, n, transb, ldb, stride_b, batch_count)
        out = self._matrices(memories, c, ctype, m, n, 0, ldc, stride_c, batch_count)
        if np.may_share_memory(out, left) or np.may_share_memory(out, right):
            raise Fault("C overlaps A or B")
        self.products.append((m, n, k, lda, ldb, ldc))

        def work():
            if not gpu.sparse:
                product = alpha * (left.astype(wide) @ right.astype(wide))
                out[...] = product + beta * out.astype(wide) if beta else product
            return left.nbytes + right.nbytes + out.nbytes * (2 if beta else 1)

        gpu.submit("cublas.gemm", work, memories)

    def _matrices(self, memories, address, kind, rows, columns, transposed, leading, stride, count):
        """op(X) [count, rows, columns]."""
        if transposed:
            return self._matrices(memories, address, kind, columns, rows, 0, leading, stride, count).swapaxes(1, 2)
        if leading < max(1, rows):
            raise Fault("CUBLAS_STATUS_INVALID_VALUE: a leading dimension is less than the number of rows")
        size = TYPES[kind].itemsize
        memory = self._gpu.memory_at(address, address + ((count - 1) * stride + (columns - 1) * leading + rows) * size)
        memories.append(memory)
        strides = stride * size, size, leading * size
        return np.ndarray((count, rows, columns), TYPES[kind], memory.bytes, address - memory.ptr, strides)

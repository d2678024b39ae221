"""cuBLAS and cuBLASLt by their manual: column-major matrices at raw addresses, with leading dimensions and strides."""

import ctypes
from dataclasses import dataclass
from functools import partial

import numpy as np
from nvmath.bindings import cublasLt as real

from rustingbrain.backends.operands import BFLOAT16, E4M3, E5M2, FLOAT32, FLOAT64

from .gpu import Fault

TYPES = {0: FLOAT32, 1: FLOAT64, 14: BFLOAT16, 28: E4M3, 29: E5M2}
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
        left = _matrices(gpu, memories, a, atype, m, k, transa, lda, stride_a, batch_count)
        right = _matrices(gpu, memories, b, btype, k, n, transb, ldb, stride_b, batch_count)
        out = _matrices(gpu, memories, c, ctype, m, n, 0, ldc, stride_c, batch_count)
        if np.may_share_memory(out, left) or np.may_share_memory(out, right):
            raise Fault("C overlaps A or B")
        self.products.append((m, n, k, lda, ldb, ldc))

        gpu.submit("cublas.gemm", partial(_multiply, gpu, 2, alpha, left, right, beta, out, wide), memories)


def _matrices(gpu, memories, address, kind, rows, columns, transposed, leading, stride, count):
    """op(X) [count, rows, columns]."""
    if transposed:
        return _matrices(gpu, memories, address, kind, columns, rows, 0, leading, stride, count).swapaxes(1, 2)
    if leading < max(1, rows):
        raise Fault("CUBLAS_STATUS_INVALID_VALUE: a leading dimension is less than the number of rows")
    size = TYPES[kind].itemsize
    memory = gpu.memory_at(address, address + ((count - 1) * stride + (columns - 1) * leading + rows) * size)
    memories.append(memory)
    strides = stride * size, size, leading * size
    return np.ndarray((count, rows, columns), TYPES[kind], memory.bytes, address - memory.ptr, strides)


def _multiply(gpu, ticks, alpha, left, right, beta, out, wide, scales=()):
    if not gpu.sparse:
        product = alpha * np.prod(scales, dtype=wide) * (left.astype(wide) @ right.astype(wide))
        out[...] = product + beta * out.astype(wide) if beta else product
    gpu.clock += ticks
    return left.nbytes + right.nbytes + out.nbytes * (2 if beta else 1)


def _read(address, size, dtype):
    if size != np.dtype(dtype).itemsize:
        raise Fault("CUBLAS_STATUS_INVALID_VALUE: an attribute of the wrong size")
    return np.frombuffer(ctypes.string_at(address, size), dtype).item()


class CublasLt:
    """It proposes two algorithms, of which the second is faster than cuBLAS's own choice and the first is slower."""

    MatmulDescAttribute, MatmulPreferenceAttribute = real.MatmulDescAttribute, real.MatmulPreferenceAttribute
    ReductionScheme, cuBLASLtError = real.ReductionScheme, real.cuBLASLtError
    matmul_heuristic_result_dtype = real.matmul_heuristic_result_dtype
    _TICKS = (3, 1)

    def __init__(self, gpu):
        self._gpu, self._objects = gpu, []

    def _new(self, value):
        self._objects.append(value)
        return len(self._objects) - 1

    def create(self):
        self._gpu.require_selected()
        return self._new("handle")

    def matmul_desc_create(self, compute_type, scale_type):
        assert (compute_type, scale_type) == (68, 0)
        return self._new({})

    def matmul_preference_create(self):
        return self._new({})

    def matrix_layout_create(self, type, rows, cols, ld):
        return self._new((type, rows, cols, ld))

    def _destroy(self, thing):
        self._objects[thing] = None

    destroy = matmul_desc_destroy = matmul_preference_destroy = matrix_layout_destroy = _destroy

    def matmul_desc_set_attribute(self, matmul_desc, attr, buf, size_in_bytes):
        self._objects[matmul_desc][attr.name] = _read(buf, size_in_bytes, real.get_matmul_desc_attribute_dtype(attr))

    def matmul_preference_set_attribute(self, pref, attr, buf, size_in_bytes):
        self._objects[pref][attr.name] = _read(buf, size_in_bytes, real.get_matmul_preference_attribute_dtype(attr))

    def matmul_algo_get_heuristic(
        self, light_handle, operation_desc, adesc, bdesc, cdesc, ddesc, preference,
        requested_algo_count, heuristic_results_array, return_algo_count,
    ):  # fmt: skip
        options, layouts = self._objects[operation_desc], [self._objects[x] for x in (adesc, bdesc, cdesc)]
        types = tuple(layout[0] for layout in layouts)
        if types[0] in (28, 29):
            supported = types[:2] in ((28, 28), (28, 29), (29, 28)) and types[2] in (0, 14)
            supported &= self._gpu.card.capability >= 89 and (options["TRANSA"], options["TRANSB"]) == (1, 0)
            supported &= all(size * TYPES[x[0]].itemsize % 16 == 0 for x in layouts for size in (x[1], x[3]))
        else:
            supported = types[0] == types[1] and (68, *types[1:]) in SUPPORTED and "FAST_ACCUM" not in options
        if not supported:
            raise Fault("CUBLAS_STATUS_NOT_SUPPORTED")
        wishes = self._objects[preference]
        alignment = min(wishes.get(f"MIN_ALIGNMENT_{name}_BYTES", 256) for name in "ABCD")
        results = np.zeros(len(self._TICKS), self.matmul_heuristic_result_dtype)
        for algorithm, ticks in zip(results["algo"]["data_"], self._TICKS, strict=True):
            algorithm[:6] = ticks, alignment, wishes["MAX_WORKSPACE_BYTES"], adesc, bdesc, cdesc
        assert requested_algo_count >= len(results) and cdesc == ddesc
        ctypes.memmove(heuristic_results_array, results.ctypes.data, results.nbytes)
        ctypes.c_int.from_address(return_algo_count).value = len(results)

    def matmul(
        self, light_handle, compute_desc, alpha, a, adesc, b, bdesc, beta, c, cdesc, d, ddesc,
        algo, workspace, workspace_size_in_bytes, stream,
    ):  # fmt: skip
        gpu, options = self._gpu, self._objects[compute_desc]
        ticks, alignment, needed, *proposed_for = (ctypes.c_uint64 * 6).from_address(algo)
        if proposed_for != [adesc, bdesc, cdesc] or a % alignment or b % alignment or c % alignment:
            raise Fault("an algorithm for other operands")
        if not stream or workspace % 256 or workspace_size_in_bytes < needed or (c, cdesc) != (d, ddesc):
            raise Fault("a GEMM on the default stream, or without its workspace")
        memories, matrices = [gpu.memory_at(workspace, workspace + workspace_size_in_bytes)], []
        for address, layout, transposed in (
            (a, adesc, options["TRANSA"]),
            (b, bdesc, options["TRANSB"]),
            (c, cdesc, 0),
        ):
            kind, rows, columns, leading = self._objects[layout]
            stored = _matrices(gpu, memories, address, kind, rows, columns, 0, leading, 0, 1)
            matrices.append(stored.swapaxes(1, 2) if transposed else stored)
        left, right, out = matrices
        if (left.shape[1], left.shape[2], right.shape[2]) != (out.shape[1], right.shape[1], out.shape[2]):
            raise Fault("CUBLAS_STATUS_INVALID_VALUE: the shapes do not fit")
        pointers = [options[name] for name in ("A_SCALE_POINTER", "B_SCALE_POINTER") if name in options]
        if any(pointer % 16 for pointer in pointers) or (pointers and left.itemsize != 1):
            raise Fault("CUBLAS_STATUS_INVALID_VALUE: a scale that is not aligned, or not of FP8")
        scales = [_matrices(gpu, memories, pointer, 0, 1, 1, 0, 1, 0, 1) for pointer in pointers]
        alpha, beta = (ctypes.c_float.from_address(address).value for address in (alpha, beta))
        work = partial(_multiply, gpu, ticks, alpha, left, right, beta, out, FLOAT32, scales)
        gpu.submit("cublas.gemm", work, memories)

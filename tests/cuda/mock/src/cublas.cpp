// cuBLAS: types, leading dimensions, and that each matrix lies inside its array.
#include <set>
#include <tuple>

#include "mock.h"

namespace {
constexpr int DEFAULT_ALGORITHM = -1;
constexpr int NO_REDUCED_PRECISION_REDUCTION = 16;

// The compute type, the type of A and B, and that of C.
const std::set<std::tuple<int, int, int>> SUPPORTED = {
    {COMPUTE_32F, FLOAT32, FLOAT32}, {COMPUTE_32F, BFLOAT16, BFLOAT16}, {COMPUTE_32F, BFLOAT16, FLOAT32},
    {COMPUTE_32F, FLOAT16, FLOAT16}, {COMPUTE_32F, FLOAT16, FLOAT32},   {COMPUTE_64F, FLOAT64, FLOAT64},
};

struct Handle {
    cudaStream_t stream = nullptr;
    const void *workspace = nullptr;
    size_t workspace_bytes = 0;
};

struct Operand {
    const char *address;
    int type;
    long long rows, columns, leading, stride;
};
}  // namespace

extern "C" {
const char *cublasGetStatusName(int) { return "a cuBLAS error"; }
const char *cublasGetStatusString(int) { return "said the mock"; }

int cublasCreate_v2(Handle **handle) {
    *handle = new Handle;
    return unsafe_in_capture(__func__);
}

// The real one waits for the card.
int cublasDestroy_v2(Handle *handle) {
    delete handle;
    return unsafe_in_capture(__func__);
}

int cublasGetVersion_v2(Handle *, int *version) {
    *version = 130100;
    return BLAS_OK;
}

// It also discards the workspace.
int cublasSetStream_v2(Handle *handle, cudaStream_t stream) {
    *handle = {stream};
    return BLAS_OK;
}

int cublasSetWorkspace_v2(Handle *handle, const void *workspace, size_t size) {
    if ((size_t)workspace % 256) return breach(INVALID_VALUE, __func__, "a workspace that is not aligned");
    handle->workspace = workspace;
    handle->workspace_bytes = size;
    return BLAS_OK;
}

int cublasSetMathMode(Handle *, int mode) {
    if (mode & ~NO_REDUCED_PRECISION_REDUCTION) return breach(INVALID_VALUE, __func__, "a mode that the mock lacks");
    return BLAS_OK;
}

int cublasGemmStridedBatchedEx(Handle *handle, int transpose_a, int transpose_b, int m, int n, int k, const void *alpha,
                               const char *a, int a_type, int lda, long long a_stride, const char *b, int b_type,
                               int ldb, long long b_stride, const void *beta, char *c, int c_type, int ldc,
                               long long c_stride, int batch, int compute_type, int algorithm) {
    if (a_type != b_type || !SUPPORTED.count({compute_type, a_type, c_type}) || algorithm != DEFAULT_ALGORITHM) {
        return breach(NOT_SUPPORTED, "gemm", "types that do not go together");
    }
    if (m < 0 || n < 0 || k < 0 || batch < 0 || (transpose_a | transpose_b) >> 1) {
        return breach(INVALID_VALUE, "gemm", "a negative size, or no such operation");
    }
    if (!alpha || !beta || on_device(alpha) || on_device(beta)) {
        return breach(INVALID_VALUE, "gemm", "alpha or beta is not on the host");
    }
    Operand operands[] = {
        {a, a_type, transpose_a ? k : m, transpose_a ? m : k, lda, a_stride},
        {b, b_type, transpose_b ? n : k, transpose_b ? k : n, ldb, b_stride},
        {c, c_type, m, n, ldc, c_stride},
    };
    for (const Operand &x : operands) {
        if (x.leading < std::max(x.rows, 1ll)) return breach(INVALID_VALUE, "gemm", "a leading dimension is too small");
        if ((size_t)x.address % item_bytes(x.type)) return breach(INVALID_VALUE, "gemm", "a matrix is not aligned");
        size_t items = (batch - 1) * x.stride + (x.columns - 1) * x.leading + x.rows;
        if (m && n && k && batch) touch(handle->stream, x.address, items * item_bytes(x.type), "gemm");
    }
    if (handle->workspace) touch(handle->stream, handle->workspace, handle->workspace_bytes, "gemm's workspace");
    return enqueue(handle->stream, "gemm", "cuBLAS") ? EXECUTION_FAILED : BLAS_OK;
}

int cublasGemmEx(Handle *handle, int transpose_a, int transpose_b, int m, int n, int k, const void *alpha, const char *a,
                 int a_type, int lda, const char *b, int b_type, int ldb, const void *beta, char *c, int c_type, int ldc,
                 int compute_type, int algorithm) {
    return cublasGemmStridedBatchedEx(handle, transpose_a, transpose_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb,
                                      0, beta, c, c_type, ldc, 0, 1, compute_type, algorithm);
}
}

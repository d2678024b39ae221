// cuBLASLt on Hopper, by cublasLt.h and the manual's sections on cublasLtMatmul() and on tensor core usage.
#include <cstdint>
#include <cstring>
#include <map>
#include <set>

#include "mock.h"

namespace {
const std::string LT = "cuBLASLt";
constexpr int N_PROPOSALS = 3;
constexpr size_t FP8_ALIGNMENT = 16;

enum { TRANSA = 3, TRANSB = 4, A_SCALE = 17, B_SCALE = 18, FAST_ACCUM = 25 };
enum { MAX_WORKSPACE_BYTES = 1, REDUCTION_SCHEME_MASK = 3, MIN_ALIGNMENT_A = 5 };  // B, C and D follow A

// The attributes that the mock knows, with the bytes that each takes.
const std::map<int, size_t> DESCRIPTOR_ATTRIBUTES = {{TRANSA, 4}, {TRANSB, 4}, {A_SCALE, 8}, {B_SCALE, 8}, {FAST_ACCUM, 1}};
const std::map<int, size_t> PREFERENCE_ATTRIBUTES = {
    {MAX_WORKSPACE_BYTES, 8}, {REDUCTION_SCHEME_MASK, 4}, {MIN_ALIGNMENT_A, 4},
    {MIN_ALIGNMENT_A + 1, 4}, {MIN_ALIGNMENT_A + 2, 4},   {MIN_ALIGNMENT_A + 3, 4},
};

struct Attributes {
    std::map<int, uint64_t> values;

    uint64_t get(int name, uint64_t fallback = 0) const { return values.count(name) ? values.at(name) : fallback; }
};

// Column-major, which is the default order.
struct Layout {
    int type;
    uint64_t rows, columns;
    int64_t leading;

    size_t bytes() const { return ((columns - 1) * leading + rows) * item_bytes(type); }
};

struct Problem {
    const Attributes *descriptor;
    const Layout *layouts[4];  // of A, B, C and D
};

// A proposal takes all the alignment and workspace that the preference offered, and suits only its own problem.
struct Algorithm {
    uint64_t fingerprint;
    uint64_t workspace_bytes;
    uint64_t alignments[4];
    uint64_t unused[2];
};

struct HeuristicResult {
    Algorithm algorithm;
    size_t workspace_bytes;
    int state;
    float waves;
    int reserved[4];
};
static_assert(sizeof(HeuristicResult) == 96);

std::set<const void *> &alive = *new std::set<const void *>;

template <class T> int create(T **out, T value) {
    *out = new T(value);
    alive.insert(*out);
    return BLAS_OK;
}

// Its memory stays, so that no later object takes its address.
int destroy(const void *object) { return alive.erase(object) ? BLAS_OK : breach(INVALID_VALUE, LT, "destroyed twice"); }

int set(Attributes *object, const std::map<int, size_t> &known, int name, const void *value, size_t size) {
    if (!alive.count(object)) return breach(INVALID_VALUE, LT, "an object that was destroyed");
    if (!known.count(name)) return breach(NOT_SUPPORTED, LT, "the mock lacks attribute " + std::to_string(name));
    if (!value || size != known.at(name)) return breach(INVALID_VALUE, LT, "an attribute of the wrong size");
    object->values[name] = 0;
    memcpy(&object->values[name], value, size);
    return BLAS_OK;
}

bool is_fp8(const Layout *layout) { return layout->type == E4M3 || layout->type == E5M2; }

uint64_t fingerprint(const Problem &problem) {
    std::string text;
    for (int name : {TRANSA, TRANSB, FAST_ACCUM}) text += std::to_string(problem.descriptor->get(name)) + " ";
    for (const Layout *x : problem.layouts) {
        for (uint64_t number : {(uint64_t)x->type, x->rows, x->columns, (uint64_t)x->leading}) {
            text += std::to_string(number) + " ";
        }
    }
    return std::hash<std::string>()(text);
}

int check_fp8(const Problem &problem) {
    auto [a, b, c, d] = problem.layouts;
    bool known_result = d->type == FLOAT32 || d->type == BFLOAT16 || d->type == FLOAT16;
    if (!is_fp8(a) || !is_fp8(b) || (a->type == E5M2 && b->type == E5M2) || !known_result) {
        return breach(NOT_SUPPORTED, LT, "types that do not go together");
    }
    if (!problem.descriptor->get(TRANSA) || problem.descriptor->get(TRANSB)) {
        return breach(NOT_SUPPORTED, LT, "FP8 needs A transposed and B not");
    }
    for (const Layout *x : problem.layouts) {
        if (x->rows * item_bytes(x->type) % FP8_ALIGNMENT || x->leading * item_bytes(x->type) % FP8_ALIGNMENT) {
            return breach(NOT_SUPPORTED, LT, "FP8 needs columns and leading dimensions that are multiples of 16 bytes");
        }
    }
    return BLAS_OK;
}

int check(const void *handle, const Problem &problem) {
    const Attributes *descriptor = problem.descriptor;
    auto [a, b, c, d] = problem.layouts;
    for (const void *object : std::initializer_list<const void *>{handle, descriptor, a, b, c, d}) {
        if (!alive.count(object)) return breach(INVALID_VALUE, LT, "an object that was destroyed");
    }
    for (const Layout *x : problem.layouts) {
        if (!x->rows || !x->columns || x->rows > INT32_MAX || x->columns > INT32_MAX) {
            return breach(INVALID_VALUE, LT, "a matrix that is empty or too large");
        }
        if (x->leading < (int64_t)x->rows) return breach(INVALID_VALUE, LT, "a leading dimension is too small");
    }
    uint64_t transpose_a = descriptor->get(TRANSA), transpose_b = descriptor->get(TRANSB);
    if (transpose_a > 1 || transpose_b > 1) return breach(INVALID_VALUE, LT, "no such operation");
    uint64_t m = transpose_a ? a->columns : a->rows;
    uint64_t n = transpose_b ? b->rows : b->columns;
    bool same_k = (transpose_a ? a->rows : a->columns) == (transpose_b ? b->columns : b->rows);
    if (!same_k || c->rows != m || c->columns != n || d->rows != m || d->columns != n || c->type != d->type) {
        return breach(INVALID_VALUE, LT, "shapes that do not fit");
    }
    if (is_fp8(a) || is_fp8(b)) return check_fp8(problem);
    if (a->type != b->type || a->type == FLOAT64 || (d->type != a->type && d->type != FLOAT32)) {
        return breach(NOT_SUPPORTED, LT, "types that do not go together");
    }
    if (descriptor->get(A_SCALE) || descriptor->get(B_SCALE) || descriptor->get(FAST_ACCUM)) {
        return breach(INVALID_VALUE, LT, "scales and fast accumulation are for FP8");
    }
    return BLAS_OK;
}

bool overlap(const char *x, size_t x_bytes, const char *y, size_t y_bytes) { return x < y + y_bytes && y < x + x_bytes; }
}  // namespace

extern "C" {
const char *cublasLtGetStatusName(int) { return "a cuBLASLt error"; }
const char *cublasLtGetStatusString(int) { return "said the mock"; }
size_t cublasLtGetVersion() { return 130100; }

int cublasLtCreate(int **handle) {
    create(handle, current_card());
    return unsafe_in_capture(__func__);
}

int cublasLtMatmulDescCreate(Attributes **descriptor, int compute_type, int scale_type) {
    if (compute_type != COMPUTE_32F || scale_type != FLOAT32) {
        return breach(NOT_SUPPORTED, LT, "the mock computes and scales in float32 only");
    }
    return create(descriptor, {});
}

int cublasLtMatmulPreferenceCreate(Attributes **preference) { return create(preference, {}); }

int cublasLtMatrixLayoutCreate(Layout **layout, int type, uint64_t rows, uint64_t columns, int64_t leading) {
    return create(layout, {type, rows, columns, leading});
}

int cublasLtDestroy(int *handle) { return unsafe_in_capture(__func__) ? EXECUTION_FAILED : destroy(handle); }
int cublasLtMatmulDescDestroy(Attributes *descriptor) { return destroy(descriptor); }
int cublasLtMatmulPreferenceDestroy(Attributes *preference) { return destroy(preference); }
int cublasLtMatrixLayoutDestroy(Layout *layout) { return destroy(layout); }

int cublasLtMatmulDescSetAttribute(Attributes *descriptor, int name, const void *value, size_t size) {
    return set(descriptor, DESCRIPTOR_ATTRIBUTES, name, value, size);
}

int cublasLtMatmulPreferenceSetAttribute(Attributes *preference, int name, const void *value, size_t size) {
    return set(preference, PREFERENCE_ATTRIBUTES, name, value, size);
}

int cublasLtMatmulAlgoGetHeuristic(int *handle, Attributes *descriptor, Layout *a, Layout *b, Layout *c, Layout *d,
                                   Attributes *preference, int n_wanted, HeuristicResult *results, int *n_found) {
    Problem problem = {descriptor, {a, b, c, d}};
    if (int status = check(handle, problem)) return status;
    if (!alive.count(preference) || n_wanted <= 0) return breach(INVALID_VALUE, LT, "no preference, or no room");
    Algorithm algorithm = {fingerprint(problem), preference->get(MAX_WORKSPACE_BYTES)};
    for (int i = 0; i < 4; i++) algorithm.alignments[i] = preference->get(MIN_ALIGNMENT_A + i, 256);
    *n_found = std::min(n_wanted, N_PROPOSALS);
    for (int i = 0; i < *n_found; i++) results[i] = {algorithm, algorithm.workspace_bytes, BLAS_OK};
    return BLAS_OK;
}

int cublasLtMatmul(int *handle, Attributes *descriptor, const void *alpha, const char *a, Layout *a_layout,
                   const char *b, Layout *b_layout, const void *beta, const char *c, Layout *c_layout, const char *d,
                   Layout *d_layout, const Algorithm *algorithm, const char *workspace, size_t workspace_bytes,
                   cudaStream_t stream) {
    Problem problem = {descriptor, {a_layout, b_layout, c_layout, d_layout}};
    if (int status = check(handle, problem)) return status;
    if (*handle != current_card()) return breach(INVALID_VALUE, LT, "a handle of another card");
    if (!alpha || !beta || on_device(alpha) || on_device(beta)) {
        return breach(INVALID_VALUE, LT, "alpha or beta is not on the host");
    }
    if (!algorithm || algorithm->fingerprint != fingerprint(problem)) {
        return breach(NOT_SUPPORTED, LT, "an algorithm that was proposed for another problem");
    }
    if ((size_t)workspace % 256 || workspace_bytes < algorithm->workspace_bytes) {
        return breach(INVALID_VALUE, LT, "a workspace that is too small or not aligned");
    }
    if (overlap(d, d_layout->bytes(), a, a_layout->bytes()) || overlap(d, d_layout->bytes(), b, b_layout->bytes())) {
        return breach(INVALID_VALUE, LT, "the result overlaps an operand");
    }
    const char *addresses[] = {a, b, c, d};
    for (int i = 0; i < 4; i++) {
        size_t alignment = std::max(algorithm->alignments[i], is_fp8(a_layout) ? FP8_ALIGNMENT : 1);
        if ((size_t)addresses[i] % alignment) return breach(NOT_SUPPORTED, LT, "a matrix is not aligned");
        touch(stream, addresses[i], problem.layouts[i]->bytes(), LT);
    }
    for (int name : {A_SCALE, B_SCALE}) {
        // The manual asks this alignment of block scales, and is silent on a tensor's. The mock takes the safe side.
        uint64_t scale = descriptor->get(name);
        if (scale % FP8_ALIGNMENT) return breach(NOT_SUPPORTED, LT, "a scale is not aligned");
        if (scale) touch(stream, (const void *)scale, sizeof(float), "cuBLASLt's scale");
    }
    if (workspace_bytes) touch(stream, workspace, workspace_bytes, "cuBLASLt's workspace");
    return enqueue(stream, "gemm", is_fp8(a_layout) ? "cuBLASLt FP8" : LT) ? EXECUTION_FAILED : BLAS_OK;
}
}

// Two H100s that compute nothing: the parts of the CUDA libraries that CuPy and nvmath call.
// Device memory is host memory, and copies are real. Other work is checked against the manuals, reported and dropped.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <string>

constexpr int N_CARDS = 2;
constexpr size_t MAX_SHARED_BYTES = 232448;
constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10;

// Tells the Python side what happened.
void report(const char *kind, const std::string &text);

// Reports a broken rule, and returns the status that the real library would.
template <class Status> Status breach(Status status, const std::string &who, const std::string &rule) {
    report("breach", who + ": " + rule);
    return status;
}

int current_card();
bool has_context(int card);
bool on_device(const void *address);

// For a call that only the relaxed mode of capture allows.
cudaError_t unsafe_in_capture(const char *who);

// Work on `stream` uses these bytes, which must lie in one live array on the stream's card.
void touch(cudaStream_t stream, const void *address, size_t size, const std::string &who);

// Runs `work`, or adds it to the graph in capture. `kind` is one of kernel, copy, gemm, collective and graph.
cudaError_t enqueue(cudaStream_t stream, const char *kind, const std::string &name, std::function<void()> work = {});

// The graph in capture on `stream`, if any, holds `object` until it is destroyed.
void hold_in_graph(cudaStream_t stream, std::shared_ptr<void> object);

// Values of cudaDataType, cublasComputeType_t and cublasStatus_t, whose headers come only with a 400 MB library.
enum { FLOAT32 = 0, FLOAT64 = 1, FLOAT16 = 2, BFLOAT16 = 14, E4M3 = 28, E5M2 = 29 };
enum { COMPUTE_32F = 68, COMPUTE_64F = 70 };
enum { BLAS_OK = 0, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };

inline size_t item_bytes(int type) { return type == FLOAT64 ? 8 : type == FLOAT32 ? 4 : type >= E4M3 ? 1 : 2; }

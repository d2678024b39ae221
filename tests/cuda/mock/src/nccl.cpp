// NCCL, without any traffic between processes: buffers, streams, and the order in which things are destroyed.
#include <cstring>

#include "mock.h"

namespace {
// Values of ncclResult_t and ncclDataType_t.
enum { OK = 0, CUDA_ERROR = 1, BAD_ARGUMENT = 4, BAD_USAGE = 5 };
enum { NCCL_FLOAT16 = 6, NCCL_FLOAT32 = 7, NCCL_FLOAT64 = 8, NCCL_BFLOAT16 = 9 };

struct UniqueId {
    char bytes[128];
};

struct Communicator {
    int size;
    int card;
    std::shared_ptr<void> token = std::make_shared<int>();  // each graph that uses the communicator holds a copy
};

int open_groups;

int collective(const char *name, const void *sent, size_t n_sent, void *received, size_t n_received, int type,
               int root, Communicator *all, cudaStream_t stream) {
    if (type < NCCL_FLOAT16 || type > NCCL_BFLOAT16) return breach(BAD_ARGUMENT, name, "a type that the mock lacks");
    if (root < 0 || root >= all->size) return breach(BAD_ARGUMENT, name, "no such root");
    if (all->card != current_card()) return breach(BAD_USAGE, name, "a communicator of another card");
    size_t item = type == NCCL_FLOAT64 ? 8 : type == NCCL_FLOAT32 ? 4 : 2;
    if (n_sent) touch(stream, sent, n_sent * item, name);
    if (n_received) touch(stream, received, n_received * item, name);
    hold_in_graph(stream, all->token);
    return enqueue(stream, "collective", name) ? CUDA_ERROR : OK;
}
}  // namespace

extern "C" {
const char *ncclGetErrorString(int) { return "said the mock"; }

int ncclGetVersion(int *version) {
    *version = 22809;
    return OK;
}

int ncclGetUniqueId(UniqueId *id) {
    memset(id, 1, sizeof *id);
    return OK;
}

int ncclCommInitRankConfig(Communicator **all, int size, UniqueId id, int rank, void *) {
    if (rank < 0 || rank >= size || id.bytes[127] != 1) return breach(BAD_ARGUMENT, __func__, "a wrong rank or id");
    if (!has_context(current_card())) return breach(BAD_USAGE, __func__, "no card was selected");
    *all = new Communicator{size, current_card()};
    return unsafe_in_capture(__func__);
}

int ncclCommDestroy(Communicator *all) {
    if (all->token.use_count() > 1) breach(0, __func__, "a graph still uses the communicator, so this waits for ever");
    report("destroy", __func__);
    delete all;
    return unsafe_in_capture(__func__);
}

int ncclGroupStart() {
    open_groups++;
    return OK;
}

int ncclGroupEnd() {
    if (!open_groups) return breach(BAD_USAGE, __func__, "no group was started");
    open_groups--;
    return OK;
}

int ncclAllReduce(const void *sent, void *received, size_t n, int type, int, Communicator *all, cudaStream_t stream) {
    return collective(__func__, sent, n, received, n, type, 0, all, stream);
}

int ncclReduce(const void *sent, void *received, size_t n, int type, int, int root, Communicator *all,
               cudaStream_t stream) {
    return collective(__func__, sent, n, received, n, type, root, all, stream);
}

int ncclBroadcast(const void *sent, void *received, size_t n, int type, int root, Communicator *all,
                  cudaStream_t stream) {
    return collective(__func__, sent, n, received, n, type, root, all, stream);
}

int ncclReduceScatter(const void *sent, void *received, size_t n, int type, int, Communicator *all, cudaStream_t stream) {
    return collective(__func__, sent, n * all->size, received, n, type, 0, all, stream);
}

int ncclAllGather(const void *sent, void *received, size_t n, int type, Communicator *all, cudaStream_t stream) {
    return collective(__func__, sent, n, received, n * all->size, type, 0, all, stream);
}

// CuPy's wrapper is linked against these too.
#define GAP(name) \
    int name() { \
        report("gap", #name); \
        return BAD_USAGE; \
    }
GAP(ncclBcast)
GAP(ncclCommAbort)
GAP(ncclCommCount)
GAP(ncclCommCuDevice)
GAP(ncclCommGetAsyncError)
GAP(ncclCommInitAll)
GAP(ncclCommSplit)
GAP(ncclCommUserRank)
GAP(ncclRecv)
GAP(ncclSend)
}

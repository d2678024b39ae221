// The CUDA runtime: cards, memory, streams, graphs and events.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "mock.h"

#define TRY(call) \
    if (cudaError_t error = (call)) return error

namespace {
constexpr size_t ARENA_BYTES = 1ull << 42;
constexpr size_t CARD_BYTES = 79ull << 30;
constexpr size_t PAGE = 4096;
constexpr size_t MAX_WRITE_BYTES = 64 << 20;  // larger writes are dropped, so that a large model fits in the host

struct Span {
    size_t size;
    size_t serial;  // orders allocations and captures in time
    int card;
};
using Spans = std::map<const char *, Span>;

struct Graph {
    size_t serial;
    std::vector<std::function<void()>> copies;
    std::map<const char *, std::string> users;  // by address
    std::set<std::shared_ptr<void>> held;
};

struct Stream {
    unsigned flags;
    int card;
    Graph *graph = nullptr;  // while it captures
    bool invalidated = false;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
    std::set<Stream *> forks;  // the streams that have joined its capture
    size_t n_enqueued = 0, n_joined = 0;
};

struct Event {
    bool timing;
    bool recorded = false;
    bool captured = false;
    Stream *stream = nullptr;  // where it was recorded
    size_t n_enqueued = 0;     // by then
};

// These are never destroyed, since arrays outlive static destructors.
Spans &blocks = *new Spans;  // from cudaMalloc
Spans &arrays = *new Spans;  // the parts of blocks that CuPy's pools have lent out
Spans &pinned = *new Spans;
std::set<Stream *> &capturing = *new std::set<Stream *>;

// No address is used twice, so that a stale pointer shows.
char *const arena = (char *)mmap(nullptr, ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
size_t arena_used, bytes_in_use[N_CARDS], serial;
bool contexts[N_CARDS];
thread_local int selected_card;
void (*listener)(const char *, const char *);

// Any call that needs a context makes one on the selected card.
int use_card() {
    contexts[selected_card] = true;
    return selected_card;
}

const Span *find(const Spans &spans, const void *address, size_t size = 1) {
    auto at = spans.upper_bound((const char *)address);
    if (at == spans.begin()) return nullptr;
    --at;
    return (const char *)address + size <= at->first + at->second.size ? &at->second : nullptr;
}

void zero(char *start, size_t size) {
    size_t head = std::min(size, -(size_t)start % PAGE);
    size_t pages = (size - head) / PAGE * PAGE;
    memset(start, 0, head);
    madvise(start + head, pages, MADV_DONTNEED);
    memset(start + head + pages, 0, size - head - pages);
}

// Null for the default streams.
Stream *created(cudaStream_t stream) { return (size_t)stream > 2 ? (Stream *)stream : nullptr; }

Graph *graph_of(cudaStream_t stream) { return created(stream) ? created(stream)->graph : nullptr; }

int card_of(cudaStream_t stream) { return created(stream) ? created(stream)->card : use_card(); }

cudaError_t invalidate(Stream *stream, cudaError_t error, const std::string &who) {
    stream->invalidated = true;
    return breach(error, who, "not allowed during capture");
}

cudaError_t check_stream(cudaStream_t stream, const std::string &who) {
    if (Stream *own = created(stream)) {
        return own->graph && own->invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
    }
    use_card();
    for (Stream *other : capturing) {
        if (!(other->flags & cudaStreamNonBlocking)) return invalidate(other, cudaErrorStreamCaptureImplicit, who);
    }
    return cudaSuccess;
}

cudaError_t wait_for(cudaStream_t stream, const char *who) {
    report("wait", who);
    if (graph_of(stream)) return invalidate(created(stream), cudaErrorStreamCaptureUnsupported, who);
    return check_stream(stream, who);
}

cudaError_t require_relaxed_capture(const char *who) {
    for (Stream *stream : capturing) {
        if (stream->mode != cudaStreamCaptureModeRelaxed) {
            return invalidate(stream, cudaErrorStreamCaptureUnsupported, who);
        }
    }
    return cudaSuccess;
}

int attribute(cudaDeviceAttr which) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return DEFAULT_SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return MAX_SHARED_BYTES;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrMemoryPoolsSupported: return 1;
    default: return 0;
    }
}

template <class T, class U> cudaError_t answer(T *out, U value) {
    *out = (T)value;
    return cudaSuccess;
}

thread_local struct {
    dim3 grid, block;
    size_t shared;
    void *stream;
} call_configuration;
}  // namespace

void report(const char *kind, const std::string &text) {
    if (!strcmp(kind, "breach")) fprintf(stderr, "mock CUDA: %s\n", text.c_str());  // also once Python has gone
    if (listener) listener(kind, text.c_str());
}

int current_card() { return selected_card; }

bool has_context(int card) { return contexts[card]; }

bool on_device(const void *address) { return address >= arena && address < arena + ARENA_BYTES; }

cudaError_t unsafe_in_capture(const char *who) {
    TRY(require_relaxed_capture(who));
    if (!capturing.empty()) report("risk", std::string(who) + " during capture");
    return cudaSuccess;
}

void touch(cudaStream_t stream, const void *address, size_t size, const std::string &who) {
    const Span *block = find(blocks, address, size);
    if (!block || !find(arrays, address, size)) {
        breach(0, who, "outside any live array");
    } else if (block->card != card_of(stream)) {
        breach(0, who, "memory of another card");
    }
    if (Graph *graph = graph_of(stream)) graph->users[(const char *)address] = who;
}

cudaError_t enqueue(cudaStream_t stream, const char *kind, const std::string &name, std::function<void()> work) {
    TRY(check_stream(stream, name));
    if (strcmp(kind, "copy") && card_of(stream) != use_card()) {
        return breach(cudaErrorInvalidResourceHandle, name, "a stream of another card than the selected one");
    }
    if (created(stream)) created(stream)->n_enqueued++;
    Graph *graph = graph_of(stream);
    report(((graph ? "captured " : "") + std::string(kind)).c_str(), name);
    if (work && graph) graph->copies.push_back(work);
    if (work && !graph) work();
    return cudaSuccess;
}

void hold_in_graph(cudaStream_t stream, std::shared_ptr<void> object) {
    if (Graph *graph = graph_of(stream)) graph->held.insert(object);
}

extern "C" {
// For the Python side

void mock_listen(void (*function)(const char *, const char *)) { listener = function; }

int mock_has_context(int card) { return contexts[card]; }

// A new array is zero, so that what a kernel should have written is at least finite, and the same in every run.
void mock_array_made(char *start, size_t size) {
    arrays[start] = {size, ++serial, selected_card};
    zero(start, size);
}

void mock_array_freed(const char *start) { arrays.erase(start); }

// Cards

const char *cudaGetErrorName(cudaError_t error) {
    switch (error) {
#define NAME(name) case name: return #name;
    NAME(cudaErrorCapturedEvent)
    NAME(cudaErrorIllegalState)
    NAME(cudaErrorInvalidDevice)
    NAME(cudaErrorInvalidResourceHandle)
    NAME(cudaErrorInvalidValue)
    NAME(cudaErrorMemoryAllocation)
    NAME(cudaErrorNotSupported)
    NAME(cudaErrorStreamCaptureImplicit)
    NAME(cudaErrorStreamCaptureInvalidated)
    NAME(cudaErrorStreamCaptureUnsupported)
    default: return "cudaErrorUnknown";
    }
}
const char *cudaGetErrorString(cudaError_t) { return "said the mock"; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDART_VERSION < 13000 ? 12040 : 13000); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int *count) { return answer(count, N_CARDS); }
cudaError_t cudaGetDevice(int *card) { return answer(card, selected_card); }
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) { return answer(value, attribute(which)); }

// Since CUDA 12 it also makes the card's context.
cudaError_t cudaSetDevice(int card) {
    if (card < 0 || card >= N_CARDS) return cudaErrorInvalidDevice;
    selected_card = card;
    use_card();
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int card) {
    snprintf(id, size, "0000:%02x:00.0", card + 1);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *card, int) {
    memset(card, 0, sizeof *card);
    strcpy(card->name, "NVIDIA H100 80GB HBM3");
    card->major = attribute(cudaDevAttrComputeCapabilityMajor);
    card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
    card->sharedMemPerBlockOptin = MAX_SHARED_BYTES;
    card->totalGlobalMem = CARD_BYTES;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    use_card();
    if (capturing.empty()) return cudaSuccess;
    return invalidate(*capturing.begin(), cudaErrorStreamCaptureUnsupported, __func__);
}

// Memory

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *total = CARD_BYTES;
    return answer(free, CARD_BYTES - bytes_in_use[use_card()]);
}

cudaError_t cudaMalloc(void **address, size_t size) {
    TRY(require_relaxed_capture(__func__));
    int card = use_card();
    if (bytes_in_use[card] + size > CARD_BYTES) return cudaErrorMemoryAllocation;
    char *start = arena + arena_used;
    arena_used += (size / PAGE + 2) * PAGE;  // with a page between blocks that cannot be read
    bytes_in_use[card] += size;
    blocks[start] = {size, ++serial, card};
    mprotect(start, size, PROT_READ | PROT_WRITE);
    return answer(address, start);
}

cudaError_t cudaFree(void *address) {
    use_card();
    if (!address) return cudaSuccess;
    TRY(unsafe_in_capture(__func__));
    auto block = blocks.find((char *)address);
    if (block == blocks.end()) return breach(cudaErrorInvalidValue, __func__, "not allocated");
    madvise(address, block->second.size, MADV_DONTNEED);
    bytes_in_use[block->second.card] -= block->second.size;
    blocks.erase(block);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned) {
    TRY(unsafe_in_capture(__func__));
    *address = malloc(size);
    pinned[(char *)*address] = {size, 0, use_card()};
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *address) {
    pinned.erase((char *)address);
    free(address);
    return unsafe_in_capture(__func__);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *found, const void *address) {
    *found = {};
    found->devicePointer = (void *)address;
    if (const Span *block = find(blocks, address)) {
        found->type = cudaMemoryTypeDevice;
        found->device = block->card;
    } else if (find(pinned, address)) {
        found->type = cudaMemoryTypeHost;
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
    const char *names[] = {"memcpy HtoH", "memcpy HtoD", "memcpy DtoH", "memcpy DtoD"};
    int direction = 2 * on_device(from) + on_device(to);
    const char *name = names[direction];
    if (!size) return cudaSuccess;
    if (kind != cudaMemcpyDefault && kind != direction) return breach(cudaErrorInvalidValue, name, "wrong direction");
    for (const void *address : {(const void *)to, from}) {
        if (on_device(address)) {
            touch(stream, address, size, name);
        } else if (graph_of(stream)) {
            breach(0, name, "a graph would keep this host address");
        }
    }
    return enqueue(stream, "copy", name, [=] {
        if (size <= MAX_WRITE_BYTES || !on_device(to)) memmove(to, from, size);
    });
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind kind) {
    return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void *address, int value, size_t size, cudaStream_t stream) {
    if (size) touch(stream, address, size, "memset");
    return enqueue(stream, "copy", "memset", [=] {
        if (size <= MAX_WRITE_BYTES) memset(address, value, size);
    });
}

cudaError_t cudaMemset(void *address, int value, size_t size) { return cudaMemsetAsync(address, value, size, nullptr); }

// Streams and graphs

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return answer(stream, new Stream{flags, use_card()});
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int) {
    return cudaStreamCreateWithFlags(stream, flags);
}
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned *flags) {
    return answer(flags, created(stream) ? created(stream)->flags : 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(stream, __func__); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return wait_for(stream, __func__); }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    Stream *own = created(stream);
    if (!own || own->graph) return breach(cudaErrorIllegalState, __func__, "a default or capturing stream");
    own->graph = new Graph{serial};
    own->invalidated = false;
    own->mode = mode;
    capturing.insert(own);
    report("capture", "begin");
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *out) {
    Graph *graph = graph_of(stream);
    if (!graph) return breach(cudaErrorIllegalState, __func__, "not capturing");
    Stream *own = created(stream);
    own->graph = nullptr;
    capturing.erase(own);
    for (Stream *fork : std::exchange(own->forks, {})) {
        fork->graph = nullptr;
        if (fork->n_joined < fork->n_enqueued) invalidate(own, cudaErrorStreamCaptureUnjoined, "an unjoined stream");
    }
    if (!own->invalidated) return answer(out, graph);
    delete graph;
    *out = nullptr;
    return cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    if (!created(stream)) {
        for (Stream *other : capturing) {
            if (!(other->flags & cudaStreamNonBlocking)) {
                return breach(cudaErrorStreamCaptureImplicit, __func__, "the default stream during capture");
            }
        }
    }
    if (!graph_of(stream)) return answer(status, cudaStreamCaptureStatusNone);
    return answer(status, created(stream)->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
    return answer(executable, new Graph(*(Graph *)graph));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete (Graph *)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    delete (Graph *)executable;
    return unsafe_in_capture(__func__);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    Graph *graph = (Graph *)executable;
    for (auto &[address, user] : graph->users) {
        const Span *block = find(blocks, address);
        const Span *array = find(arrays, address);
        bool temporary = block && block->serial > graph->serial;  // it lies in a block that was made for this graph
        bool same_array = block && array && array->serial <= graph->serial;
        if (!temporary && !same_array) return breach(cudaSuccess, user, "replayed on memory that was freed");
    }
    return enqueue(stream, "graph", "graph", [=] {
        for (auto &copy : graph->copies) copy();
    });
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    use_card();
    return answer(event, new Event{!(flags & cudaEventDisableTiming)});
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete (Event *)event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    ((Event *)event)->recorded = true;
    ((Event *)event)->captured = graph_of(stream);
    ((Event *)event)->stream = created(stream);
    ((Event *)event)->n_enqueued = created(stream) ? created(stream)->n_enqueued : 0;
    return check_stream(stream, __func__);
}

// Waiting for a captured event draws a stream into the capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
    Event *event = (Event *)handle;
    Stream *own = created(stream);
    if (!own || !event->stream) return check_stream(stream, __func__);
    if (own->graph && !event->captured) return invalidate(own, cudaErrorStreamCaptureIsolation, __func__);
    if (event->captured && !own->graph) {
        own->graph = event->stream->graph;
        event->stream->forks.insert(own);
    }
    event->stream->n_joined = std::max(event->stream->n_joined, event->n_enqueued);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    if (((Event *)event)->captured) return breach(cudaErrorCapturedEvent, __func__, "a captured event");
    return unsafe_in_capture(__func__);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaEventQuery(event); }

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t stop) {
    for (Event *event : {(Event *)start, (Event *)stop}) {
        if (!event->timing || !event->recorded) return breach(cudaErrorInvalidResourceHandle, __func__, "no time taken");
    }
    return answer(milliseconds, 1 + drand48());  // so that any of the tuner's configs may win
}

// What the host code of CUB and Thrust calls, inside CuPy

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    call_configuration = {grid, block, shared, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    *grid = call_configuration.grid;
    *block = call_configuration.block;
    *shared = call_configuration.shared;
    return answer(stream, call_configuration.stream);
}

cudaError_t __cudaGetKernel(void **kernel, void *entry) { return answer(kernel, entry); }
cudaError_t __cudaLaunchKernel(void *, dim3, dim3, void **, size_t, cudaStream_t stream) {
    return enqueue(stream, "kernel", "CUB");
}
cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t stream) {
    return enqueue(stream, "kernel", "CUB");
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *, void **) {
    return enqueue(config->stream, "kernel", "CUB");
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *found, const void *) {
    found->ptxVersion = found->binaryVersion = 90;
    found->maxThreadsPerBlock = 1024;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *n, const void *, int, size_t, unsigned) {
    return answer(n, 2);
}
}

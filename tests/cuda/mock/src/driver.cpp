// The CUDA driver: it reads a kernel's parameters and block size from its cubin, and holds each launch to them.
#include <elf.h>

#include <cstring>
#include <vector>

#include "mock.h"

namespace {
// Values of CUresult and CUfunction_attribute, and of the attributes in a cubin's .nv.info sections.
enum { OK = 0, BAD_VALUE = 1, BAD_IMAGE = 200, NO_BINARY = 209, BAD_HANDLE = 400, NOT_FOUND = 500, UNSUPPORTED = 801 };
enum { MAX_THREADS = 0, MAX_DYNAMIC_SHARED_BYTES = 8 };
enum { EIATTR_REQNTID = 0x10, EIATTR_KPARAM_INFO = 0x17, EIATTR_KPARAM_INFO_V2 = 0x45 };

struct Module {
    std::string image;
    int card;
};

struct Function {
    std::string name;
    int card;
    std::vector<int> parameter_bytes;
    unsigned required_threads = 0;
    unsigned allowed_shared_bytes = DEFAULT_SHARED_BYTES;
};

Function *latest_function;

// A record is a byte of format and one of attribute. Format 4 goes on with a 16-bit length and a payload.
void read_attributes(Function *function, const char *at, const char *end) {
    while (at < end) {
        auto *word = (const uint32_t *)at;
        if (at[1] == EIATTR_REQNTID) function->required_threads = word[1];
        if (at[1] == EIATTR_KPARAM_INFO || at[1] == EIATTR_KPARAM_INFO_V2) {
            size_t index = word[2] & 0xffff;
            auto &sizes = function->parameter_bytes;
            sizes.resize(std::max(sizes.size(), index + 1));
            sizes[index] = at[1] == EIATTR_KPARAM_INFO ? word[3] >> 18 : word[3] & 0xffff;
        }
        at += 4 + (at[0] == 4 ? word[0] >> 16 : 0);
    }
}
}  // namespace

extern "C" {
// For the Python side: of the kernel that was looked up last, and 0 past its last parameter.
int mock_parameter_bytes(unsigned index) {
    return index < latest_function->parameter_bytes.size() ? latest_function->parameter_bytes[index] : 0;
}

int cuInit(unsigned) { return OK; }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuCtxGetDevice(int *card) { return cudaGetDevice(card); }

// NVRTC looks for the driver's cache.
int cuGetExportTable(void **table, void *) {
    *table = nullptr;
    return UNSUPPORTED;
}

int cuGetErrorName(cudaError_t error, const char **text) {
    *text = cudaGetErrorName(error);
    return OK;
}

int cuGetErrorString(cudaError_t error, const char **text) {
    *text = cudaGetErrorString(error);
    return OK;
}

int cuCtxGetCurrent(size_t *context) {
    *context = has_context(current_card()) ? current_card() + 1 : 0;
    return OK;
}

int cuModuleLoadData(Module **module, const char *image) {
    auto *elf = (const Elf64_Ehdr *)image;
    if (memcmp(image, ELFMAG, SELFMAG) || elf->e_machine != EM_CUDA) return breach(BAD_IMAGE, __func__, "not a cubin");
    int architecture = elf->e_flags >> (elf->e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xff;
    if (architecture != 90) return breach(NO_BINARY, __func__, "not for sm_90");
    if (CUDART_VERSION < 13000 && memmem(image, elf->e_shoff, "release 13.", 11)) {
        return breach(BAD_IMAGE, __func__, "a cubin of CUDA 13 on a driver of CUDA 12");
    }
    size_t sections_end = elf->e_shoff + elf->e_shnum * elf->e_shentsize;
    size_t segments_end = elf->e_phoff + elf->e_phnum * elf->e_phentsize;
    *module = new Module{std::string(image, std::max(sections_end, segments_end)), current_card()};
    return unsafe_in_capture(__func__);
}

int cuModuleUnload(Module *module) {
    delete module;
    return unsafe_in_capture(__func__);
}

int cuModuleGetFunction(Function **found, Module *module, const char *name) {
    const char *image = module->image.data();
    auto *elf = (const Elf64_Ehdr *)image;
    auto *sections = (const Elf64_Shdr *)(image + elf->e_shoff);
    const char *section_names = image + sections[elf->e_shstrndx].sh_offset;
    for (auto *section = sections; section < sections + elf->e_shnum; section++) {
        if (section_names + section->sh_name != std::string(".nv.info.") + name) continue;
        *found = latest_function = new Function{name, module->card};
        read_attributes(*found, image + section->sh_offset, image + section->sh_offset + section->sh_size);
        return OK;
    }
    return breach(NOT_FOUND, name, "no such kernel in the cubin");
}

int cuFuncGetAttribute(int *value, int which, Function *function) {
    *value = which == MAX_THREADS ? 1024 : which == MAX_DYNAMIC_SHARED_BYTES ? function->allowed_shared_bytes : 0;
    return OK;
}

int cuFuncSetAttribute(Function *function, int which, unsigned value) {
    if (which != MAX_DYNAMIC_SHARED_BYTES) return breach(BAD_VALUE, function->name, "an attribute that the mock lacks");
    if (value > MAX_SHARED_BYTES) return breach(BAD_VALUE, function->name, "more shared memory than the card has");
    function->allowed_shared_bytes = value;
    return OK;
}

int cuLaunchKernel(Function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, cudaStream_t stream,
                   const char ***arguments, void **) {
    const std::string &name = function->name;
    unsigned threads = block_x * block_y * block_z;
    if (function->card != current_card()) return breach(BAD_HANDLE, name, "a kernel that another card loaded");
    if (!grid_x || !grid_y || !grid_z || grid_x > 0x7fffffff || grid_y > 65535 || grid_z > 65535) {
        return breach(BAD_VALUE, name, "a grid that is empty or too large");
    }
    if (!threads || threads > 1024 || (function->required_threads && block_x != function->required_threads)) {
        return breach(BAD_VALUE, name, "a block of the wrong size");
    }
    if (shared_bytes > function->allowed_shared_bytes) return breach(BAD_VALUE, name, "too much shared memory");
    // CuPy passes an array as a struct that starts with its address.
    for (size_t i = 0; i < function->parameter_bytes.size(); i++) {
        if (function->parameter_bytes[i] >= 8 && on_device(*arguments[i])) touch(stream, *arguments[i], 1, name);
    }
    return enqueue(stream, "kernel", name);
}
}

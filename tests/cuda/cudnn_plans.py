"""Has the real cuDNN choose an engine for each of our graphs and compile it, for a card that is only described.

It runs in a process of its own, on a driver that accepts cubins and does nothing else. No kernel is executed.
"""

import itertools
import json
import sys

from rustingbrain.backends.cuda import device
from rustingbrain.backends.cuda.cudnn_attention import Problem, build_plan
from rustingbrain.backends.operands import Heads

from .simulated.gpu import CARDS

PROBLEMS = [
    Problem(heads, 2, 1024, packed, backward)
    for heads, packed, backward in itertools.product(
        [Heads(12, 4, 64), Heads(16, 8, 128), Heads(8, 8, 64, window=200)], [False, True], [False, True]
    )
]


def stub_driver():
    """The C source of a libcuda with the functions that cuDNN looks up."""
    gives_a_handle = "cuLibraryLoadData cuLibraryGetKernel cuKernelGetFunction"
    succeeds = """cuCtxGetCurrent cuCtxGetLimit cuCtxPopCurrent cuCtxPushCurrent cuKernelGetAttribute
        cuKernelSetAttribute cuLibraryLoadFromFile cuLibraryUnload"""
    finds_no_device = """cuDeviceGet cuDeviceGetCount cuDriverGetVersion cuGetErrorName cuGetErrorString
        cuLaunchCooperativeKernel cuLaunchKernel cuLaunchKernelEx cuLinkAddData cuLinkComplete cuLinkCreate
        cuLinkDestroy cuOccupancyMaxPotentialClusterSize cuStreamGetCtx"""
    lines = [f"int {name}(void **handle) {{ *handle = handle; return 0; }}" for name in gives_a_handle.split()]
    lines += [f"int {name}() {{ return 0; }}" for name in succeeds.split()]
    lines += [f"int {name}() {{ return 100; }}" for name in finds_no_device.split()]
    return "\n".join(lines)


def description(card):
    """In the JSON that cuDNN serialises a card to. What `Card` does not hold is an H100's."""
    facts = dict(
        deviceName=card.name,
        deviceVer=10 * card.capability,
        multiProcessorCount=card.multiprocessors,
        maxSharedMemoryPerBlockOptin=card.shared_bytes,
        totalGlobalMem=card.memory_bytes,
        driverVer=13000,
        warpSize=32,
        maxGridSize=[2**31 - 1, 65535, 65535],
        maxBlockSize=[1024, 1024, 64],
        maxThreadsPerBlock=1024,
        maxThreadsPerSM=2048,
        maxCtasPerSM=32,
        regsPerBlock=65536,
        maxRegistersPerSM=65536,
        maxSharedMemoryPerBlock=48 << 10,
        reservedSharedMemoryPerBlock=1024,
        l2CacheSize=50 << 20,
        smClockRateKHz=1980000,
        memClockRateKHz=2619000,
        memoryBusWidth=5120,
        supportCoopLaunch=1,
    )
    zeros = ["cudaDeviceId", "pciDeviceId", "isTccDriver", "smCountOrigin", "oversizedSharedMemoryPerBlock"]
    return json.dumps(facts | dict.fromkeys(zeros, 0))


def main():
    from cuda.pathfinder import load_nvidia_dynamic_lib

    for library in ("nvrtc", "cublasLt"):  # on a card, opening the backend has loaded them
        load_nvidia_dynamic_lib(library)
    cudnn, card = device.import_cudnn(), CARDS[int(sys.argv[1])]
    properties = cudnn.create_device_properties(description(card))
    for problem in PROBLEMS:
        build_plan(cudnn, problem, device_property=properties, sm_version=card.capability)
        print(problem)


if __name__ == "__main__":
    main()

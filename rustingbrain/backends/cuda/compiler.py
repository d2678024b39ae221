"""Turns a call of a Triton kernel into a cubin. CuPy launches it, since Triton's own launcher wants PyTorch."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .. import cgroups
from ..operands import BFLOAT16, FLOAT32

POINTERS = {
    FLOAT32: "*fp32",
    BFLOAT16: "*bf16",
    np.dtype(np.int32): "*i32",
    np.dtype(np.int8): "*i8",
    np.dtype(np.int64): "*i64",
}
ALIGNED = ":16"
"""Ends the type of a pointer that is a multiple of 16 bytes. Only such loads are vectorised and pipelined."""
SCRATCH = [None, None]
"""Every entry ends with two pointers to scratch memory, which none of our kernels uses."""
WARP = 32
MAX_THREADS = 16


class Variant(NamedTuple):
    """All that the machine code of a launch depends on."""

    kernel: Any
    types: tuple[str, ...]
    """Of the leading, run-time arguments. One that is None is compiled away, as "constexpr"."""
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int


def marshal(arguments: tuple[Any, ...]) -> tuple[tuple[str, ...], list[Any]]:
    """The Triton type of each argument, and the values for the entry. CuPy checks neither number nor width."""
    types: list[str] = []
    values: list[Any] = []
    for x in arguments:
        if x is None:
            types.append("constexpr")
        elif isinstance(x, int | np.integer):
            narrow = -(2**31) <= x < 2**31
            types.append("i32" if narrow else "i64")
            values.append(np.int32(x) if narrow else np.int64(x))
        elif isinstance(x, float | np.floating):
            types.append("fp32")
            values.append(np.float32(x))
        elif isinstance(x, np.ndarray) or x.dtype not in POINTERS or not x.flags.c_contiguous:
            raise ValueError(
                "CUDA kernels take contiguous device arrays of float32, bfloat16 or signed integers, "
                f"not a {type(x).__module__} array of {x.dtype} with shape {x.shape} and strides {x.strides}."
            )
        else:
            types.append(POINTERS[x.dtype] + ("" if x.data.ptr % 16 else ALIGNED))
            values.append(x)
    return tuple(types), values + SCRATCH


def suit_assembler_to(driver: int) -> None:
    """Triton 3.9 assembles for sm_90 and later with CUDA 13, whose cubins a CUDA 12 driver cannot load."""
    tools = triton.knobs.nvidia
    if driver < 13000 and not tools.ptxas_blackwell.version.startswith("12."):
        os.environ.setdefault("TRITON_PTXAS_BLACKWELL_PATH", tools.ptxas.path)


@functools.cache
def compile_variant(variant: Variant, capability: int) -> Any:
    """Triton's compiled kernel, which it also keeps on disk."""
    given = dict(zip(variant.kernel.arg_names, variant.types, strict=False))
    constants = dict(variant.constants) | {name: None for name, kind in given.items() if kind == "constexpr"}
    assert given.keys() | constants.keys() == set(variant.kernel.arg_names)
    signature = {name: given.get(name, "constexpr").removesuffix(ALIGNED) for name in variant.kernel.arg_names}
    hints = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(variant.types) if kind.endswith(ALIGNED)}
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "enable_fp_fusion": True}
    source = ASTSource(variant.kernel, signature, constants, hints)
    compiled = triton.compile(source, GPUTarget("cuda", capability, WARP), options)
    assert not (compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size)
    return compiled


def compile_in_parallel(variants: Iterable[Variant], capability: int) -> None:
    """Fills the cache of `compile_variant`. A variant that fails is left out, and fails again when it is launched.

    Threads suffice: Triton's passes and LLVM release the GIL, and the assembler is a process.
    """
    cores = min([MAX_THREADS, len(os.sched_getaffinity(0)), *cgroups.cpu_limits()])
    # Pipelined matmuls take longest, so they start first.
    slowest_first = sorted(variants, key=lambda variant: -variant.stages)
    pool = ThreadPoolExecutor(max(int(cores), 1))
    try:
        wait([pool.submit(compile_variant, variant, capability) for variant in slowest_first])
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C does not wait for the whole queue

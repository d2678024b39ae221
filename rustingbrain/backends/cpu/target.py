"""The one check of what the processor can do. Everything else is generic vector code sized from these facts."""

import llvmlite.binding
import numba
from numba.core.codegen import get_host_cpu_features

# Numba's target, not the host's: code for a feature that the target lacks makes LLVM abort the process.
# Its own function for the host leaves out AVX under NUMBA_ENABLE_AVX=0, and where the system cannot save its registers.
_flags = numba.config.CPU_FEATURES
if _flags is None:
    _flags = get_host_cpu_features()
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))
NAME = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()

# In LLVM, turning a feature off also turns off those that build on it.
_avx512 = {"avx512f", "avx512bw"} <= FEATURES and not {"-avx", "-avx2"} & set(_flags.split(","))
_x86 = llvmlite.binding.get_process_triple().startswith("x86")

NATIVE_BFLOAT16 = _avx512 and "avx512bf16" in FEATURES
"""Whether there is an instruction for bfloat16 matmuls. Without one they are correct, but slower than float32."""

LANES = 16 if _avx512 else 8 if _x86 else 4
"""float32 values in a vector register."""

TILE_ROWS = 6
TILE_VECTORS = 2 if _x86 and not _avx512 else 4
"""A GEMM's tile keeps TILE_ROWS x TILE_VECTORS sums in registers: 12 of AVX2's 16, or 24 of 32."""

PANEL = TILE_VECTORS * LANES
"""Columns in a tile."""

PAUSE = "llvm.x86.sse2.pause" if _x86 else None
"""The instruction with which a spinning thread leaves its core to the other hardware thread."""

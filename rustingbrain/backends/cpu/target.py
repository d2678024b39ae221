"""The one check of what the processor can do. Everything else is generic vector code sized from these facts."""

import llvmlite.binding
import numba

# Numba's target, not the host's: code for a feature that the target lacks makes LLVM abort the process.
_asked = numba.config.CPU_FEATURES
FEATURES = frozenset(
    flag[1:]
    for flag in (llvmlite.binding.get_host_cpu_features().flatten() if _asked is None else _asked).split(",")
    if flag.startswith("+")
)
NAME = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()

_avx512 = {"avx512f", "avx512bw"} <= FEATURES
_x86 = llvmlite.binding.get_process_triple().startswith("x86")

NATIVE_BFLOAT16 = _avx512 and "avx512bf16" in FEATURES
"""Whether there is an instruction for bfloat16 products. Without one they are correct, but slower than float32."""

LANES = 16 if _avx512 else 8 if _x86 else 4
"""float32 values in a vector register."""

TILE_ROWS = 6
TILE_VECTORS = 2 if _x86 and not _avx512 else 4
"""A product's tile keeps TILE_ROWS x TILE_VECTORS sums in registers: 12 of AVX2's 16, or 24 of 32."""

PANEL = TILE_VECTORS * LANES
"""Columns in a tile."""

PAUSE = "llvm.x86.sse2.pause" if _x86 else None
"""The instruction with which a spinning thread leaves its core to the other hardware thread."""

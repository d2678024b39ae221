"""What the CPU's kernels need: packed copies of their operands."""

import math

from ..footprint import Footprint, Shape
from ..operands import FLOAT32, DType
from .memory import serves
from .weights import block_rows, worth_keeping

REMADE_BYTES = 1 << 20
"""A float32 activation this large leaves the cache before its backward, and matmuls dwarf the pass that remakes it."""


class CpuFootprint(Footprint):
    runtime = 190 << 20

    def remakes(self, shape: Shape, dtype: DType) -> bool:
        return dtype == FLOAT32 and math.prod(shape) * 4 >= REMADE_BYTES

    def borrows(self, size: int, idle: int) -> bool:
        return serves(idle, size)

    def rounded(self, weight: Shape, dtype: DType) -> int:
        return 0

    def form(self, weight: Shape, rows: int, dtype: DType, stored: DType, in_step: bool) -> int:
        kept = worth_keeping(rows // math.prod(weight[:-2]), dtype, in_step, stored)
        return math.prod(weight) * dtype.itemsize * kept

    def matmul(self, weight: Shape, rows: int, dtype: DType, stored: DType, backward: bool) -> int:
        packed = math.prod(weight) // weight[-2] * block_rows(weight, rows, dtype, True, stored)
        return (packed + backward * rows * sum(weight[-2:])) * dtype.itemsize

"""What all Triton kernels share: their launch, and the tiles that they work in.

A kernel's upper-case parameters are compiled in. Widths are among them, so that the compiler can prove rows aligned;
counts of rows are not, so that a new batch compiles nothing. Arithmetic is float32, and offsets of rows are 64-bit.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..operands import DType
from . import compiler
from .backend import CupyBackend
from .cublaslt import CublasLt
from .cudnn_attention import CudnnAttention
from .device import Device, KernelError, first_line
from .tuner import EveryCandidate, Tuner

TILE_ELEMENTS = 2048
"""Of a kernel that memory bounds: 16 elements a thread in 4 warps, enough loads in flight to hide their latency."""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least that is at least n."""
    return 1 << (n - 1).bit_length()


def row_tile(width: int, widest: int = TILE_ELEMENTS) -> dict[str, Any]:
    """Launch options for tiles of ROWS x BLOCK over rows of `width`."""
    block = min(power_of_two(width), power_of_two(widest))
    return dict(WIDTH=width, ROWS=cdiv(TILE_ELEMENTS, block), BLOCK=block, warps=min(max(block // 512, 4), 16))


class Tile(NamedTuple):
    """A candidate shape for a product: a program keeps m x n of its result, and takes k of the inner axis a turn."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    """Turns whose operands are on their way to shared memory at once."""

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}, {self.warps} warps, {self.stages} stages"

    def operand_bytes(self, dtype: DType) -> int:
        """Of one turn of a matmul, in shared memory."""
        return (self.m + self.n) * self.k * dtype.itemsize

    def options(self) -> dict[str, Any]:
        return dict(M=self.m, N=self.n, K=self.k, warps=self.warps, stages=self.stages)


@triton.jit
def my_tile(n_rows, WIDTH, ROWS, BLOCK):
    """This program's rows [ROWS, 1] and columns [1, BLOCK], and which of their elements exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, column, (row < n_rows) & (column < WIDTH)


@triton.jit
def load_float32(pointers, inside):
    return tl.load(pointers, inside, other=0.0).to(tl.float32)


@triton.jit
def dot(a, b, total):
    """total + a @ b. Left to itself, Triton would round float32 operands to TF32."""
    return tl.dot(a, b, total, input_precision="ieee")


class TritonBackend(CupyBackend):
    in_fixed_step = False
    """Whether the shapes of this call will come again and again."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        compiler.suit_assembler_to(device.driver)
        self.versions["Triton"] = triton.__version__
        opened = device.open_cudnn()
        self.cudnn = CudnnAttention(device, *opened) if opened else None
        if self.cudnn:
            self.versions["cuDNN"] = self.cudnn.version
        self.tuner = Tuner(self)
        self._loaded: dict[compiler.Variant, Callable[[tuple, list], None]] = {}
        self._to_compile: list[compiler.Variant] | None = None

    @cached_property
    def cublaslt(self) -> CublasLt:
        self.device.refuse_in_capture()
        return CublasLt(self.device)

    def repeatable(self, step: Callable[..., None]) -> Callable[..., None]:
        def fixed_step(*inputs: Any) -> None:
            self.in_fixed_step = True
            try:
                step(*inputs)
            finally:
                self.in_fixed_step = False

        return super().repeatable(fixed_step)

    def launch(
        self, kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 1, **constants: Any
    ) -> None:
        types, values = compiler.marshal(arguments)
        variant = compiler.Variant(kernel, types, tuple(constants.items()), warps, stages)
        if self._to_compile is not None:
            self._to_compile.append(variant)
            return
        run = self._loaded.get(variant) or self._load(variant)
        if all(grid):  # CuPy would turn a zero into a one
            run(grid, values)
            self.device.n_launches += 1

    def _load(self, variant: compiler.Variant) -> Callable[[tuple, list], None]:
        self.device.refuse_in_capture()
        try:
            built = compiler.compile_variant(variant, self.device.card.capability)
            threads = built.metadata.num_warps * compiler.WARP
            run = self.device.load(built.asm["cubin"], built.metadata.name, threads, built.metadata.shared)
        except Exception as error:  # Triton, its assembler and the driver each raise types of their own
            raise KernelError(f"{variant.kernel.__name__} does not compile or load ({first_line(error)})") from error
        self._loaded[variant] = run
        return run

    def compile_for(self, works: Iterable[Callable[[], object]]) -> None:
        """Compile, in parallel, all that `works` could launch.

        They run with their Triton kernels left out, so they must work on arrays of their own, which end up as junk.
        """
        variants: list[compiler.Variant] = []
        tuner, cudnn = self.tuner, self.cudnn
        self._to_compile = variants
        self.tuner = EveryCandidate()  # type: ignore[assignment]
        self.cudnn = None  # it might take junk for offsets
        try:
            for work in works:
                with suppress(Exception):  # junk may upset the host's code; the rest then compiles at its launch
                    work()
        finally:
            self._to_compile = None
            self.tuner, self.cudnn = tuner, cudnn
        compiler.compile_in_parallel(dict.fromkeys(variants), self.device.card.capability)

    def launch_tiles(self, kernel: Any, shape: tuple[int, int], *arguments: Any, **options: Any) -> None:
        """Cover [rows, width] with one program a tile. The kernel takes the number of rows after `arguments`."""
        rows, width = shape
        options = row_tile(width) | options
        self.launch(kernel, (cdiv(rows, options["ROWS"]), cdiv(width, options["BLOCK"])), *arguments, rows, **options)

    def fitting(self, tiles: Iterable[Tile], shared_bytes: Callable[[Tile], int]) -> list[Tile]:
        """The tiles that this card has the shared memory for, with fewer stages where that helps."""
        found = []
        for tile in tiles:
            shallower = (tile._replace(stages=stages) for stages in range(tile.stages, min(tile.stages, 2) - 1, -1))
            found += [t for t in shallower if shared_bytes(t) <= self.device.card.shared_bytes][:1]
        return found

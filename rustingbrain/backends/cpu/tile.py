"""The inner loop of every GEMM on the CPU, generated for float32 and bfloat16 and for each edge size.

It multiplies rows of A by one *panel* of B (see packing.py). Depth is counted in 32-bit *words*: one float32, or two
bfloat16 neighbours. Each step loads a row of the panel, broadcasts one word from each of A's rows, and adds their
products to sums that stay in registers. A has a stride for rows and one for words, so it may be plain or a panel.
"""

from types import SimpleNamespace
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from . import simd
from .jit import compile_cached
from .memory import LINE
from .simd import FLOATS, FUSE, HALVES, I32, I64, WORDS
from .target import LANES, NATIVE_BFLOAT16, PANEL, TILE_ROWS, TILE_VECTORS

ROW_COUNTS = (TILE_ROWS, 4, 2, 1)
UNROLL = 4
WORD_ROW = 4 * PANEL
"""Bytes in a row of a panel."""

_ARGUMENTS = (
    *("a", "a_row", "a_word"),
    *("panel", "ahead", "words"),
    *("add", "start", "start_row"),
    *("out", "out_row", "rows", "columns"),
)


def _offset(builder: Any, address: Any, *terms: tuple[Any, Any]) -> Any:
    """address + the sum of index * stride, in bytes."""
    for index, stride in terms:
        index, stride = (I64(x) if isinstance(x, int) else x for x in (index, stride))
        address = builder.add(address, builder.mul(index, stride))
    return address


def _pointer(builder: Any, address: Any, *terms: tuple[Any, Any]) -> Any:
    return builder.inttoptr(_offset(builder, address, *terms), I32.as_pointer())


def multiply_add(builder: Any, total: Any, a: Any, b: Any, paired: bool) -> Any:
    if paired and NATIVE_BFLOAT16:
        a, b = (builder.bitcast(x, ir.VectorType(simd.BFloat(), 2 * LANES)) for x in (a, b))
        return simd.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, a, b)
    factors = [(a, b)]
    if paired:
        factors = [(builder.shl(a, WORDS(16)), builder.shl(b, WORDS(16)))]
        factors += [(builder.and_(a, WORDS(-1 << 16)), builder.and_(b, WORDS(-1 << 16)))]
    for x, y in factors:
        product = builder.fmul(builder.bitcast(x, FLOATS), builder.bitcast(y, FLOATS), flags=FUSE)
        total = builder.fadd(total, product, flags=FUSE)
    return total


def _emit_tile(builder: Any, p: Any, first: Any, n_rows: int, n_vectors: int, paired: bool, to_bfloat16: bool) -> None:
    rows = [builder.add(first, I64(i)) for i in range(n_rows)]
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(n_vectors)] for _ in rows]
    out_vector = LANES * (2 if to_bfloat16 else 4)
    for row in rows:
        for byte in range(0, n_vectors * out_vector, LINE):
            simd.fetch(builder, _pointer(builder, p.out, (row, p.out_row), (1, byte)), level=1)
    a_rows = [_offset(builder, p.a, (row, p.a_row)) for row in rows]

    def step(word: Any) -> None:
        places = [_pointer(builder, p.panel, (word, WORD_ROW), (j, 4 * LANES)) for j in range(n_vectors)]
        b = [simd.read(builder, place, WORDS) for place in places]
        for a_row, row_sums in zip(a_rows, sums, strict=True):
            a = simd.spread(builder, builder.load(_pointer(builder, a_row, (word, p.a_word)), align=2))
            for total, column in zip(row_sums, b, strict=True):
                builder.store(multiply_add(builder, builder.load(total), a, column, paired), total)

    # The tiles of a call fetch the next panel between them, a line each round.
    rounds = builder.sdiv(p.words, I64(UNROLL))
    line = builder.select(builder.icmp_signed("==", p.ahead, p.panel), I64(0), I64(LINE))
    ahead = _offset(builder, p.ahead, (builder.sdiv(first, I64(TILE_ROWS)), builder.mul(rounds, line)))
    with cgutils.for_range(builder, rounds) as loop:
        simd.fetch(builder, _pointer(builder, ahead, (loop.index, line)), level=2)
        for i in range(UNROLL):
            step(_offset(builder, I64(i), (loop.index, UNROLL)))
    with cgutils.for_range(builder, p.words, start=builder.mul(rounds, I64(UNROLL))) as loop:
        step(loop.index)

    counts = [None] * (n_vectors - 1) + [builder.sub(p.columns, I64((n_vectors - 1) * LANES))]
    with builder.if_then(builder.icmp_signed("!=", p.add, I64(0))):
        for row, row_sums in zip(rows, sums, strict=True):
            for j, (total, count) in enumerate(zip(row_sums, counts, strict=True)):
                start = simd.read(
                    builder, _pointer(builder, p.start, (row, p.start_row), (j, 4 * LANES)), FLOATS, count
                )
                builder.store(builder.fadd(builder.load(total), start), total)
    for row, row_sums in zip(rows, sums, strict=True):
        for j, (total, count) in enumerate(zip(row_sums, counts, strict=True)):
            value = simd.narrowed(builder, builder.load(total)) if to_bfloat16 else builder.load(total)
            simd.write(builder, _pointer(builder, p.out, (row, p.out_row), (j, out_vector)), value, count)


@intrinsic(prefer_literal=True)
def _tiles(_: Any, paired: Any, to_bfloat16: Any, arguments: Any) -> Any:
    """Pick the tile as wide as the columns, then cover the rows with the tallest tiles that fit."""

    def codegen(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        p = SimpleNamespace(**dict(zip(_ARGUMENTS, cgutils.unpack_tuple(builder, args[2]), strict=True)))
        builder.function.attributes.add("noinline")
        needed = builder.sdiv(builder.add(p.columns, I64(LANES - 1)), I64(LANES))
        for n_vectors in range(1, TILE_VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", needed, I64(n_vectors))):
                done = I64(0)
                for n_rows in ROW_COUNTS:
                    count = builder.sdiv(builder.sub(p.rows, done), I64(n_rows))
                    with cgutils.for_range(builder, count) as loop:
                        first = _offset(builder, done, (loop.index, n_rows))
                        _emit_tile(
                            builder, p, first, n_rows, n_vectors, paired.literal_value, to_bfloat16.literal_value
                        )
                    done = _offset(builder, done, (count, n_rows))

    return types.void(paired, to_bfloat16, arguments), codegen


def _symbol(paired: bool, to_bfloat16: bool) -> str:
    return f"rustingbrain_multiply_{'bf16' if paired else 'f32'}_to_{'bf16' if to_bfloat16 else 'f32'}"


def _compile(paired: bool, to_bfloat16: bool) -> Any:
    """Kernels call the tiles by name, so that this much code is not compiled again into each of them."""

    def tiles(a, b, c, d, e, f, g, h, i, j, k, m, n):  # type: ignore[no-untyped-def]
        _tiles(paired, to_bfloat16, (a, b, c, d, e, f, g, h, i, j, k, m, n))

    signature = types.void(*[types.int64] * len(_ARGUMENTS))
    compiled = compile_cached(tiles, _symbol(paired, to_bfloat16), lambda cache: numba.cfunc(signature, cache=cache))
    llvmlite.binding.add_symbol(_symbol(paired, to_bfloat16), compiled.address)
    return compiled


_COMPILED = [_compile(False, False), _compile(True, False), _compile(True, True)]


@intrinsic
def multiply(_: Any, a: Any, b: Any, words: Any, start: Any, out: Any, rows: Any, columns: Any) -> Any:
    """out[:rows, :columns] = start + a @ panel, for at most PANEL columns.

    a is (pointer, row stride, word stride), start is (whether to add it, float32 pointer, row stride) and out is
    (pointer, row stride), with strides in bytes. start may be out itself, or a bias with stride 0. b is (panel, the
    panel to fetch meanwhile), with the same one twice to fetch none.
    """
    assert a[0] == b[0] and start[1].dtype == types.float32
    name = _symbol(simd.stored_as(b[0]) == HALVES, simd.stored_as(out[0]) == HALVES)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        flat: list[tuple[Any, Any]] = []
        for value, kind in zip(args, signature.args, strict=True):
            several = isinstance(kind, types.BaseTuple)
            flat += zip(cgutils.unpack_tuple(builder, value), kind, strict=True) if several else [(value, kind)]
        numbers = [
            builder.ptrtoint(value, I64)
            if isinstance(kind, types.CPointer)
            else context.cast(builder, value, kind, types.int64)
            for value, kind in flat
        ]
        simd.call(builder, name, ir.VoidType(), *numbers)

    return types.void(a, b, words, start, out, rows, columns), codegen

"""A vector of float32 lanes as a Numba type, so that kernels say what is vectorised instead of hoping for it.

A kernel takes a pointer to a row with `at`, and walks it with `load(row, j, n)` and `store(row, j, n, value)`, which
touch only elements below n. Numba has no bfloat16: such arrays arrive as uint16, and are widened and rounded here.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .target import LANES, NATIVE_BFLOAT16

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS, HALVES, BYTES = (ir.VectorType(kind, LANES) for kind in (F32, I32, I16, I8))
FUSE = ("contract",)
"""The only liberty taken with floating point: a product and a sum may fuse. NaN and infinity keep their meaning."""


class BFloat(ir.Type):
    """LLVM's bfloat, which llvmlite has no name for."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


# Emitters: these take an IR builder and IR values.


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [a.type for a in args]), name)
    return builder.call(function, args)


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(lanes))


def spread(builder: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(None)
    return shuffle(builder, builder.insert_element(empty, scalar, I32(0)), empty, [0] * LANES)


def lanes_below(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), spread(builder, builder.trunc(count, I32)))


def widened(builder: Any, value: Any) -> Any:
    if value.type == FLOATS:
        return value
    if value.type == BYTES:
        return builder.sitofp(value, FLOATS)
    return builder.bitcast(builder.shl(builder.zext(value, WORDS), WORDS(16)), FLOATS)


def narrowed(builder: Any, value: Any) -> Any:
    """bfloat16 bits, rounded to the nearest, ties to even."""
    if value.type == HALVES:
        return value
    if NATIVE_BFLOAT16:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(BFloat(), LANES)), HALVES)
    bits = builder.bitcast(value, WORDS)
    half = builder.add(builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1)), WORDS(0x7FFF))
    bits = builder.select(builder.fcmp_ordered("ord", value, value), builder.add(bits, half), WORDS(0x7FC00000))
    return builder.trunc(builder.lshr(bits, WORDS(16)), HALVES)


def _masked(name: str, kind: Any) -> str:
    return f"llvm.masked.{name}.v{LANES}{'f32' if kind == FLOATS else kind.element}.p0"


def read(builder: Any, pointer: Any, kind: Any, count: Any = None) -> Any:
    """A vector as it is stored, with zeros from lane `count` on. Masked access is slow on some processors: branch."""
    pointer, align = builder.bitcast(pointer, kind.as_pointer()), 1 if kind == BYTES else 2
    if count is None:
        return builder.load(pointer, align=align, typ=kind)
    value = cgutils.alloca_once(builder, kind)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(read(builder, pointer, kind), value)
        with part:
            mask = lanes_below(builder, count)
            builder.store(call(builder, _masked("load", kind), kind, pointer, I32(align), mask, kind(None)), value)
    return builder.load(value)


def write(builder: Any, pointer: Any, value: Any, count: Any = None) -> None:
    pointer, align = builder.bitcast(pointer, value.type.as_pointer()), 1 if value.type == BYTES else 2
    if count is None:
        builder.store(value, pointer, align=align)
        return
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            write(builder, pointer, value)
        with part:
            mask = lanes_below(builder, count)
            call(builder, _masked("store", value.type), ir.VoidType(), value, pointer, I32(align), mask)


def stored_as(pointer_type: Any) -> Any:
    return {types.float32: FLOATS, types.uint16: HALVES, types.int8: BYTES}[pointer_type.dtype]


def fetch(builder: Any, pointer: Any, level: int) -> None:
    """Start loading a line into the cache of that level. Any address is allowed."""
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - level), I32(1))


# What kernels call.


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("rustingbrain.Vector")


vector = VectorType()
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return value if kind == vector else spread(builder, context.cast(builder, value, kind, types.float32))


def _on_vectors(emit: Callable[..., Any], result: Any = vector) -> Any:
    """A function of one or two vectors. A scalar argument fills every lane."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *(_as_vector(context, builder, *pair) for pair in zip(args, signature.args, strict=True)))

    if emit.__code__.co_argcount == 2:
        return intrinsic(lambda _, a: (result(a), codegen))
    return intrinsic(lambda _, a, b: (result(a, b), codegen))


def _define_operator(functions: tuple[Any, Any], instruction: str) -> None:
    def typer(a: Any, b: Any) -> Any:
        return vector if vector in (a, b) and all(isinstance(x, VectorType | types.Number) for x in (a, b)) else None

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b = (_as_vector(context, builder, *pair) for pair in zip(args, signature.args, strict=True))
        return getattr(builder, instruction)(a, b, flags=FUSE)

    for function in functions:
        type_callable(function)(lambda _: typer)
        for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            lower_builtin(function, *pair)(codegen)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv, operator.itruediv), "fdiv")


@intrinsic
def at(_: Any, array: Any, *indices: Any) -> Any:
    """A pointer to array[indices], with missing indices 0."""
    assert array.layout == "C", "kernels take contiguous arrays"

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0])
        shape, offset = cgutils.unpack_tuple(builder, data.shape), I64(0)
        given = zip(cgutils.unpack_tuple(builder, args[1]), signature.args[1], strict=True)
        places = [context.cast(builder, index, kind, types.int64) for index, kind in given]
        for size, place in zip(shape, places + [I64(0)] * (array.ndim - len(places)), strict=True):
            offset = builder.add(builder.mul(offset, size), place)
        return builder.gep(data.data, [offset])

    return types.CPointer(array.dtype)(array, types.StarArgTuple.from_types(indices)), codegen


@intrinsic
def load(_: Any, row: Any, j: Any, n: Any) -> Any:
    """row[j : j + LANES], with zeros from n on."""

    def codegen(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer, count = builder.gep(args[0], [args[1]]), builder.sub(args[2], args[1])
        return widened(builder, read(builder, pointer, stored_as(row), count))

    return vector(row, types.int64, types.int64), codegen


@intrinsic
def store(_: Any, row: Any, j: Any, n: Any, value: Any) -> Any:
    """Writes row[j : j + LANES] up to n, and returns the value as it was stored."""

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        stored = _as_vector(context, builder, args[3], value)
        if stored_as(row) == HALVES:
            stored = narrowed(builder, stored)
        elif stored_as(row) == BYTES:
            stored = builder.trunc(
                builder.fptosi(call(builder, f"llvm.rint.v{LANES}f32", FLOATS, stored), WORDS), BYTES
            )
        write(builder, builder.gep(args[0], [args[1]]), stored, builder.sub(args[2], args[1]))
        return widened(builder, stored)

    return vector(row, types.int64, types.int64, value), codegen


@intrinsic
def keep_lanes(_: Any, value: Any, first: Any, stop: Any, fill: Any) -> Any:
    """value in lanes first to stop, and fill in the others."""

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        kept = builder.and_(builder.not_(lanes_below(builder, args[1])), lanes_below(builder, args[2]))
        return builder.select(kept, _as_vector(context, builder, args[0], value), spread(builder, args[3]))

    return vector(value, types.int64, types.int64, types.float32), codegen


@intrinsic
def if_at_most(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane, `then` where a <= b. Each may be a scalar."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, *choices = (_as_vector(context, builder, *pair) for pair in zip(args, signature.args, strict=True))
        return builder.select(builder.fcmp_ordered("<=", a, b), *choices)

    return vector(a, b, then, otherwise), codegen


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Into the level 2 cache."""
    return types.void(pointer), lambda _context, builder, _signature, args: fetch(builder, args[0], level=2)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    """b if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _fold(builder: Any, value: Any, combine: Callable[..., Any]) -> Any:
    for step in (LANES >> i for i in range(1, LANES.bit_length())):
        value = combine(value, shuffle(builder, value, value, [lane ^ step for lane in range(LANES)]))
    return builder.extract_element(value, I32(0))


def _exp(builder: Any, x: Any) -> Any:
    """2 ** n * exp(r) with |r| <= ln(2) / 2, to about 1e-7. Exactly 0 below -87.7; stops growing at 88."""

    def fma(a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=FUSE), c, flags=FUSE)

    x = _larger(builder, FLOATS(-88.0), x)
    x = builder.select(builder.fcmp_ordered("<", FLOATS(88.0), x), FLOATS(88.0), x)
    # Adding 1.5 * 2 ** 23 leaves the rounded integer in the low bits; with 127 more it is the biased exponent.
    magic = FLOATS(1.5 * 2**23 + 127)
    shifted = fma(x, FLOATS(1 / math.log(2)), magic)
    r = fma(builder.fsub(shifted, magic), FLOATS(-math.log(2)), x)
    series = FLOATS(1 / math.factorial(6))
    for power in range(5, -1, -1):
        series = fma(series, r, FLOATS(1 / math.factorial(power)))
    power_of_two = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS)
    return builder.fmul(series, power_of_two, flags=FUSE)


splat = _on_vectors(lambda builder, a: a)
exp = _on_vectors(_exp)
sqrt = _on_vectors(lambda builder, a: call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, a))
maximum = _on_vectors(_larger)
sum_lanes = _on_vectors(lambda builder, a: _fold(builder, a, builder.fadd), types.float32)
max_lane = _on_vectors(lambda builder, a: _fold(builder, a, lambda x, y: _larger(builder, x, y)), types.float32)

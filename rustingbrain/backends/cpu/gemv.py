"""GEMV: a few rows times unpacked weights, in float32, bfloat16 or int8, as fast as memory delivers them.

Lanes run along the depth, so nothing is packed. Each result is summed in one order whatever rows it is computed with,
so a sequence decodes to the same bits in any batch.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from ..operands import GROUP, Array, DType, Int8Weight, Weight
from . import memory, simd
from .launch import NOTHING, kernel
from .memory import LINE
from .packing import NO_ROWS, count_blocks, find_block
from .simd import FLOATS, FUSE, HALVES, I64, WORDS, at, load, store
from .target import LANES, TILE_VECTORS
from .tile import multiply_add

COLUMNS = 4
"""Rows of the weights in a tile."""
ROWS = TILE_VECTORS
"""Rows of x in a tile, whose sums then take half the registers."""
BLOCK_ROWS = 32
"""Rows of x in a task."""
TASK_BYTES, TASK_COLUMNS = 32 << 10, 256
"""About how much of the weights a task reads, and the most rows that it may take for that."""
AHEAD = 8192
"""The fewest bytes by which a tile fetches ahead. The processor does not foresee its four reads in turn."""


def _words(builder: Any, pointer: Any, kind: Any, count: Any) -> Any:
    """A register of float32 or of bfloat16 pairs, with zeros from element `count` on, unless that is None."""
    if kind == FLOATS or count is None:
        return builder.bitcast(simd.read(builder, pointer, FLOATS, count), WORDS)
    low, high = (
        simd.read(builder, builder.gep(pointer, [I64(i)]), kind, builder.sub(count, I64(i))) for i in (0, LANES)
    )
    return builder.bitcast(simd.shuffle(builder, low, high, list(range(2 * LANES))), WORDS)


def _expanded(builder: Any, codes: Any, paired: bool) -> Any:
    """The same register, from int8 codes, which bfloat16 holds exactly."""
    low, high = (
        simd.widened(builder, simd.read(builder, builder.gep(codes, [I64(i)]), simd.BYTES)) for i in (0, LANES * paired)
    )
    if not paired:
        return builder.bitcast(low, WORDS)
    low, high = (builder.bitcast(x, ir.VectorType(simd.I16, 2 * LANES)) for x in (low, high))
    return builder.bitcast(simd.shuffle(builder, low, high, list(range(1, 4 * LANES, 2))), WORDS)


def _totals(builder: Any, sums: list[Any]) -> Any:
    """The sums across each of COLUMNS vectors, as one short vector. Each round adds neighbouring lanes."""
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(sums[::2], sums[1::2] or sums, strict=True)
        sums = [
            builder.fadd(*(simd.shuffle(builder, a, b, list(range(i, 2 * LANES, 2))) for i in (0, 1)), flags=FUSE)
            for a, b in pairs
        ]
    return simd.shuffle(builder, sums[0], sums[0], list(range(COLUMNS)))


def _fetcher(builder: Any, first: Any, length: Any, turn: Any, n_xs: int, itemsize: int) -> Callable[[], None]:
    """Emits the next fetch of later weights. The tiles that read the same rows share those, so they never pause."""
    before, n_all = cgutils.unpack_tuple(builder, turn)
    size = builder.mul(length, I64(COLUMNS))
    least = I64(AHEAD // itemsize)
    lead = builder.select(builder.icmp_signed("<", size, least), least, size)
    ahead = cgutils.alloca_once_value(builder, builder.add(lead, builder.udiv(builder.mul(size, before), n_all)))
    pace = builder.udiv(I64(LINE // itemsize * n_xs), n_all)

    def fetch_line() -> None:
        simd.fetch(builder, builder.gep(first, [builder.load(ahead)]), level=1)
        builder.store(builder.add(builder.load(ahead), pace), ahead)

    return fetch_line


@intrinsic
def dot_tile(_: Any, xs: Any, matrix: Any, depth: Any, turn: Any, out: Any) -> Any:
    """out[i, :COLUMNS] = xs[i] @ the next COLUMNS rows of a matrix, transposed. out's rows have TASK_COLUMNS.

    xs are pointers. matrix is (pointer, row length, pointer to its scales if it is int8, rows that exist). turn is
    (rows of x before these, rows in all), or None to fetch nothing ahead.
    """
    kind, quantized = simd.stored_as(xs[0]), matrix[0].dtype == types.int8
    paired, itemsize = kind == HALVES, matrix[0].dtype.bitwidth // 8
    width = LANES * (1 + paired)
    stride = GROUP if quantized else width

    def codegen(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        xs, (first, length, scales, n_rows) = (cgutils.unpack_tuple(builder, x) for x in args[:2])
        indices = [builder.select(builder.icmp_signed("<", I64(i), n_rows), I64(i), I64(0)) for i in range(COLUMNS)]
        starts, depth = [builder.mul(index, length) for index in indices], args[2]
        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in xs] for _ in starts]

        def step(k: Any, count: Any) -> None:
            """One register of the depth or, in int8, one group, whose products are summed before they are scaled."""
            ks = [builder.add(k, I64(i)) for i in range(0, stride, width)]
            left = [count and builder.sub(depth, k) for k in ks]
            pieces = [
                [_words(builder, builder.gep(x, [k]), kind, n) for k, n in zip(ks, left, strict=True)] for x in xs
            ]
            for start, totals in zip(starts, sums, strict=True):
                places = [builder.gep(first, [builder.add(start, k)]) for k in ks]
                ws = [
                    _expanded(builder, at, paired) if quantized else _words(builder, at, kind, count) for at in places
                ]
                for x, total in zip(pieces, totals, strict=True):
                    value = FLOATS(None) if quantized else builder.load(total)
                    for a, w in zip(x, ws, strict=True):
                        value = multiply_add(builder, value, a, w, paired)
                    if quantized:
                        scale = builder.load(builder.gep(scales, [builder.udiv(builder.add(start, k), I64(GROUP))]))
                        value = multiply_add(builder, builder.load(total), value, simd.spread(builder, scale), False)
                    builder.store(value, total)

        fetch_line = None if turn == types.none else _fetcher(builder, first, length, args[3], len(xs), itemsize)
        whole = builder.sub(depth, builder.urem(depth, I64(stride)))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(stride)) as (k, _):
            if fetch_line:
                for _ in range(COLUMNS * stride * itemsize // LINE):
                    fetch_line()
            step(k, None)
        with builder.if_then(builder.icmp_signed("<", whole, depth)):
            step(whole, builder.sub(depth, whole))
        for i in range(len(xs)):
            totals = _totals(builder, [builder.load(column[i]) for column in sums])
            simd.write(builder, builder.gep(args[4], [I64(i * TASK_COLUMNS)]), totals)

    return types.void(xs, matrix, types.int64, turn, out), codegen


@kernel
def _gemv(
    task: int, thread: int, size: int, out: Array, x: Array, rows: Array, offsets: Array, stored: tuple[Array, Array],
    bias: Array, sums: Array,
) -> None:  # fmt: skip
    weights, scales = stored
    depth, width = x.shape[1], out.shape[1]
    block, group = divmod(task, (width + size - 1) // size)
    segment, top, bottom = find_block(offsets, block, BLOCK_ROWS)
    left = group * size
    n = min(size, width - left)
    count = bottom - top

    def row(i: int) -> Any:
        return at(x, rows[top + i] if rows.size else top + i)

    for j in range(0, n if count else 0, COLUMNS):
        index = segment * width + left + j
        matrix = at(weights, index), weights.shape[1], at(scales, index), n - j
        fours = count - count % 4 if ROWS == 4 else 0
        for i in range(0, fours, 4):
            dot_tile((row(i), row(i + 1), row(i + 2), row(i + 3)), matrix, depth, (i, count), at(sums, thread, i, j))
        for i in range(fours, count - 1, 2):
            dot_tile((row(i), row(i + 1)), matrix, depth, (i, count), at(sums, thread, i, j))
        if count % 2:
            dot_tile((row(count - 1),), matrix, depth, (count - 1, count), at(sums, thread, count - 1, j))
    for i in range(count):
        for j in range(0, n, LANES):
            total = load(at(sums, thread, i), j, n)
            store(at(out, top + i, left), j, n, total + load(at(bias, left), j, n) if bias.size else total)


def _stored(weight: Weight, dtype: DType) -> tuple[Array, Array]:
    """The weights as one matrix, and their scales. Masters are rounded once, which halves what each step reads."""
    if isinstance(weight, Int8Weight):
        return weight.codes.reshape(len(weight.codes), -1), weight.scales
    matrix = weight.operand.reshape(-1, weight.shape[-1])
    if matrix.dtype != dtype:
        if "rounded" not in weight.layouts:
            rounded = memory.zeros(matrix.shape, dtype)
            rounded[...] = matrix
            weight.layouts["rounded"] = rounded
        matrix = weight.layouts["rounded"]
    return matrix, NOTHING[None]


def gemv(
    threads: int, out: Array, x: Array, weight: Weight, offsets: Array, rows: Array = NO_ROWS, bias: Array = NOTHING
) -> Array:
    """out = x[rows] @ its segment's matrix.T + bias."""
    stored = _stored(weight, x.dtype)
    size = min(-(-TASK_BYTES // (stored[0].strides[0] * LANES)) * LANES, TASK_COLUMNS)
    n_tasks = min(len(out), count_blocks(offsets, BLOCK_ROWS)) * -(-out.shape[1] // size)
    sums = memory.scratch(threads, (min(len(out), BLOCK_ROWS), TASK_COLUMNS))
    _gemv(threads, n_tasks, size, out, x, rows, offsets, stored, bias, sums)
    return out

"""Dense layers and embeddings."""

from functools import lru_cache

import numpy as np

from ..host import HostBackend
from ..operands import FLOAT32, Array, DType, Int8Weight, Weight
from . import int8
from .elementwise import add, copy_columns
from .gemm import add_weight_gradient, gemm
from .gemv import gemv
from .launch import PoolBackend, kernel, or_nothing, row_tasks, task_rows
from .replay import state
from .simd import at, load, splat, store
from .target import LANES
from .weights import blocks, packed_weight

MAX_BLAS_MULTIPLIES = 1 << 18
"""Up to so many multiplications, BLAS is done before a launch would be, and keeps to the calling thread."""
MAX_GEMV_ROWS = 4
"""Up to here, float32 rows are multiplied by the unpacked weights, as fast as memory delivers them."""


@kernel
def _add_rows(task: int, thread: int, size: int, dy: Array, sums: Array) -> None:
    n = dy.shape[1]
    for j in range(0, n, LANES):
        total = splat(0)
        for i in task_rows(task, size, len(dy)):
            total += load(at(dy, i), j, n)
        store(at(sums, task), j, n, total)


@kernel
def _gather(task: int, thread: int, size: int, y: Array, ids: Array, table: Array) -> None:
    n = y.shape[1]
    for i in task_rows(task, size, len(y)):
        for j in range(0, n, LANES):
            store(at(y, i), j, n, load(at(table, ids[i]), j, n))


@kernel
def _scatter(task: int, thread: int, n_tasks: int, dy: Array, ids: Array, dtable: Array) -> None:
    """Each id belongs to one task, so its row is summed in order and by one thread."""
    n = dy.shape[1]
    for i in range(len(dy)):
        if ids[i] % n_tasks == task:
            row = at(dtable, ids[i])
            for j in range(0, n, LANES):
                store(row, j, n, load(row, j, n) + load(at(dy, i), j, n))


@lru_cache(maxsize=16)
def _one_segment(n_rows: int) -> Array:
    return np.array([0, n_rows], np.int32)


def _suits_blas(x: Array, weight: Weight) -> bool:
    return x.itemsize == 4 and type(weight) is Weight and len(x) * weight.value.size <= MAX_BLAS_MULTIPLIES


def dense(backend: PoolBackend, x: Array, weight: Weight, bias: Array | None = None, wide: bool = False) -> Array:
    if _suits_blas(x, weight) and not state.decoding:
        return HostBackend.dense(backend, x, weight, bias, wide)
    y = backend.empty((len(x), weight.shape[0]), FLOAT32 if wide else x.dtype)
    if state.decoding or (len(x) <= MAX_GEMV_ROWS and x.dtype == FLOAT32):
        return gemv(backend.threads, y, x, weight, _one_segment(len(x)), bias=or_nothing(bias))
    for first, block in (parts := blocks(weight, x)):
        own_bias = None if bias is None else bias[first : first + block.shape[0]]
        columns = backend.empty((len(x), block.shape[0]), y.dtype)
        copy_columns(backend, _forward(backend, columns, x, block, own_bias), y, first)
    return y if parts else _forward(backend, y, x, weight, bias)


def _forward(backend: PoolBackend, y: Array, x: Array, weight: Weight, bias: Array | None) -> Array:
    packed = packed_weight(backend.threads, weight, x, forward=True)
    return gemm(backend.threads, y, x, packed, _one_segment(len(x)), bias=or_nothing(bias))


def dense_backward(
    backend: PoolBackend,
    dy: Array,
    x: Array,
    weight: Weight,
    dweight: Array | None,
    dbias: Array | None,
    dx: Array | None,
) -> None:
    if _suits_blas(x, weight):
        HostBackend.dense_backward(backend, dy, x, weight, dweight, dbias, dx)
        return
    offsets = _one_segment(len(x))
    if dweight is not None:
        add_weight_gradient(backend.threads, dweight, dy, x, offsets)
    if dbias is not None and dy.itemsize == 4 and dy.size <= MAX_BLAS_MULTIPLIES:
        HostBackend.dense_backward(backend, dy, x, weight, None, dbias, None)
    elif dbias is not None:
        sums = backend.empty((row_tasks(dy)[0], len(dbias)), FLOAT32)
        backend.launch_rows(_add_rows, dy, sums)
        dbias += np.add.reduce(sums)
    if dx is None:
        return
    if not (parts := blocks(weight, x)):
        gemm(backend.threads, dx, dy, packed_weight(backend.threads, weight, x, forward=False), offsets)
        return
    total = None
    for first, block in parts:
        columns, term = backend.empty((len(x), block.shape[0]), dy.dtype), backend.empty(dx.shape, FLOAT32)
        copy_columns(backend, dy, columns, first)
        gemm(backend.threads, term, columns, packed_weight(backend.threads, block, x, forward=False), offsets)
        total = term if total is None else add(backend, total, term)
    copy_columns(backend, total, dx)


def embedding(backend: PoolBackend, ids: Array, table: Weight, dtype: DType) -> Array:
    y = backend.empty((len(ids), table.shape[1]), dtype)
    if isinstance(table, Int8Weight):
        backend.launch_rows(int8.gather, y, ids, table.codes, table.scales)
    else:
        backend.launch_rows(_gather, y, ids, table.operand)
    return y


def embedding_backward(backend: PoolBackend, dy: Array, ids: Array, dtable: Array) -> None:
    _scatter(backend.threads, backend.threads, backend.threads, dy, ids, dtable)

"""Cross-entropy, which overwrites its logits with their gradient."""

import triton
import triton.language as tl
from triton.language import constexpr

from ..base import Backend
from ..operands import Array, Weight
from ..overrides import runs
from .dense import dense, dense_backward, padded_dense
from .launch import TritonBackend, cdiv, load_float32, my_tile, row_tile

MAX_BLOCK = 8192
"""Large programs keep few rows in flight, so that the second pass over a row finds it in the L2 cache."""


@triton.jit
def _logits(at, row, column, n_rows, VOCAB, WIDTH):
    """Padding is loaded and then hidden: a mask that ends at an odd column would forbid vector loads."""
    return tl.where(column < VOCAB, load_float32(at, (row < n_rows) & (column < WIDTH)), float("-inf"))


@triton.jit
def _cross_entropy(
    logits, targets, losses, n_rows,
    VOCAB: constexpr, GRADIENT: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr,
):  # fmt: skip
    row, first_columns, _ = my_tile(n_rows, WIDTH, ROWS, BLOCK)
    peak, total = tl.full([ROWS, 1], -1e30, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        column = start + first_columns
        x = _logits(logits + row * WIDTH + column, row, column, n_rows, VOCAB, WIDTH)
        new_peak = tl.maximum(peak, tl.max(x, 1, keep_dims=True))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak), 1, keep_dims=True)
        peak = new_peak
    target = tl.load(targets + row, row < n_rows, other=-1)
    chosen = load_float32(logits + row * WIDTH + target, target >= 0)
    tl.store(losses + row, tl.where(target >= 0, peak - chosen + tl.log(total), 0.0), row < n_rows)
    if GRADIENT:
        tl.debug_barrier()  # every thread has read its logits before any overwrites them
        share = 1 / total
        for start in range(0, VOCAB, BLOCK):
            column = start + first_columns
            at = logits + row * WIDTH + column
            probability = tl.exp(_logits(at, row, column, n_rows, VOCAB, WIDTH) - peak) * share
            gradient = tl.where(column == target, probability - 1, probability)
            tl.store(at, tl.where(target >= 0, gradient, 0.0), (row < n_rows) & (column < WIDTH))


def cross_entropy(backend: TritonBackend, logits: Array, targets: Array, losses: Array, gradient: bool) -> None:
    _padded_cross_entropy(backend, logits, logits.shape[1], targets, losses, gradient)


def _padded_cross_entropy(
    backend: TritonBackend, logits: Array, vocab: int, targets: Array, losses: Array, gradient: bool
) -> None:
    rows, tile = len(logits), row_tile(logits.shape[1], MAX_BLOCK)
    grid = (cdiv(rows, tile["ROWS"]),)
    backend.launch(_cross_entropy, grid, logits, targets, losses, rows, VOCAB=vocab, GRADIENT=gradient, **tile)


def loss_chunk(
    backend: TritonBackend,
    x: Array,
    head: Weight,
    targets: Array,
    losses: Array,
    dhead: Array | None,
    dx: Array | None,
    overwrite: bool,
) -> None:
    """The logits keep their padded rows throughout, which only our own kernels understand."""
    if not runs(backend, dense, cross_entropy, dense_backward):
        Backend._loss_chunk(backend, x, head, targets, losses, dhead, dx, overwrite)
        return
    logits = padded_dense(backend, x, head, x.dtype)
    _padded_cross_entropy(backend, logits, head.shape[0], targets, losses, dx is not None)
    if dx is not None:
        dense_backward(backend, logits, x, head, dhead, None, dx, overwrite)

"""Each target's loss under a language model's head, as a tensor, without ever holding all the logits."""

from ..backends import Backend
from ..backends.operands import Array, accumulation_dtype
from .layers import Dense, Embedding
from .tape import Pass
from .tensor import Tensor

Head = Dense | Embedding


def logits(backend: Backend, head: Head, x: Array, wide: bool) -> Array:
    if head.token_rows:
        return head.token_rows.logits(backend, x, head.weight, wide)
    return backend.dense(x, head.weight.weight, None, wide)


def logits_tensor(head: Head, x: Tensor) -> Tensor:
    """Wide, and all of them."""
    run, data = x.run, x.data

    def backward(dlogits: Array) -> list[Array]:
        dx = run.backend.empty(data.shape, data.dtype)
        _backward(run, head, dlogits.astype(data.dtype), data, dx, learns=True)
        return [dx]

    return run.record(backward, [x], logits(run.backend, head, data, True), learns=_learns(run, head))[0]


def token_losses(head: Head, x: Tensor, targets: Array) -> Tensor:
    """Cross-entropy [rows], a chunk of rows at a time.

    A row's gradient is proportional to that of its loss, so the forward computes x's and the backward only scales it.
    The head's own gradient needs the logits again. Those of the last chunk are kept, and the others are recomputed.
    """
    run, backend, data, learns = x.run, x.run.backend, x.data, _learns(x.run, head)
    losses = backend.empty((len(data),), accumulation_dtype(data.dtype))
    unscaled = backend.empty(data.shape, data.dtype) if run.training else None
    chunks = _chunks(backend, head, data)
    kept: list[Array] = []

    def dlogits_of(chunk: slice, losses: Array) -> Array:
        dlogits = logits(backend, head, data[chunk], wide=False)
        backend.cross_entropy(dlogits, targets[chunk], losses[chunk], run.training)
        return dlogits

    for chunk in chunks:
        kept.clear()
        kept.append(dlogits_of(chunk, losses))
        if unscaled is not None:
            _backward(run, head, kept[0], data[chunk], unscaled[chunk], learns=False)
    if not learns:
        kept.clear()

    def backward(dlosses: Array) -> list[Array]:
        def scaled(rows: Array) -> Array:
            return (backend.widen(rows) * dlosses[:, None]).astype(rows.dtype, copy=False)

        if learns:
            weighted, unused = scaled(data), backend.empty(losses.shape, losses.dtype)
            for chunk in reversed(chunks):
                _backward(run, head, kept.pop() if kept else dlogits_of(chunk, unused), weighted[chunk], None, True)
        return [scaled(unscaled)]

    return run.record(backward, [x], losses, learns=learns)[0]


def token_rows_loss(x: Tensor, head: Head, targets: Array, losses: Array) -> None:
    """As `ops.vocabulary_loss`, for a head that has token rows."""
    run, backend = x.run, x.run.backend
    dx = x.node.gradient = backend.empty(x.shape, x.dtype) if run.training else None
    for chunk in _chunks(backend, head, x.data):
        dlogits = logits(backend, head, x.data[chunk], wide=False)
        backend.cross_entropy(dlogits, targets[chunk], losses[chunk], run.training)
        if dx is not None:
            _backward(run, head, dlogits, x.data[chunk], dx[chunk], learns=True)


def _chunks(backend: Backend, head: Head, x: Array) -> list[slice]:
    n_chunks = -(-len(x) * head.weight.shape[0] * x.dtype.itemsize // backend.logits_bytes)
    size = -(-len(x) // n_chunks)
    return [slice(start, start + size) for start in range(0, len(x), size)]


def _learns(run: Pass, head: Head) -> bool:
    return run.learns(head.weight, head.token_rows and head.token_rows.rows)


def _backward(run: Pass, head: Head, dlogits: Array, x: Array, dx: Array | None, learns: bool) -> None:
    """Overwrites dx, unless it is None. With `learns` it adds to the head's gradients."""
    backend, rows = run.backend, head.token_rows
    dhead = run.gradient(head.weight) if learns else None
    if not rows:
        backend.dense_backward(dlogits, x, head.weight.weight, dhead, None, dx)
        return
    own = dlogits.take(rows.columns, 1)
    through_rows = backend.empty(x.shape, x.dtype)
    backend.dense_backward(own, x, rows.rows.weight, run.gradient(rows.rows) if learns else None, None, through_rows)
    dlogits[:, rows.columns] = backend.xp.zeros_like(own)
    backend.dense_backward(dlogits, x, head.weight.weight, dhead, None, dx)
    dlogits[:, rows.columns] = own
    if dx is not None:
        dx[...] = backend.add(dx, through_rows)

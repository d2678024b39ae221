"""Kernels as differentiable operations: each runs a forward kernel and records the backward one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..backends.operands import Array, Heads, RouterLoss, Routing
from .lora import Adapter
from .module import Parameter
from .tape import Backward, Pass, Tensor


def op(forward: Callable[..., Array], backward: Callable[..., Any]) -> Callable[..., Tensor]:
    """A new operation on tensors and parameters, in plain array code that runs on every backend.

    `forward(xp, *inputs)` returns one array. `backward(xp, dy, *inputs)` returns the gradient of each input: an array
    for a single input, else a tuple. `xp` is NumPy or CuPy. Both see wide arrays, and must not change them.
    """

    def apply(*inputs: Tensor | Parameter) -> Tensor:
        tensors = [x if isinstance(x, Tensor) else None for x in inputs]
        if not any(tensors):
            raise ValueError("An operation needs at least one Tensor among its inputs.")
        run = next(x.run for x in tensors if x)
        arrays = [x.data if isinstance(x, Tensor) else x.weight.value for x in inputs]
        totals = [run.gradient(x) for x in inputs]

        def narrow(array: Array) -> Array:
            return array.astype(run.dtype, order="C", copy=False)

        def play(dy: Array) -> list[Array]:
            gradients = backward(run.backend.xp, *map(run.backend.widen, [dy, *arrays]))
            gradients = gradients if isinstance(gradients, tuple | list) else (gradients,)
            if (found := [g.shape for g in gradients]) != (wanted := [a.shape for a in arrays]):
                raise ValueError(f"An operation's backward gave gradients of shapes {found} for inputs of {wanted}.")
            for total, gradient in zip(totals, gradients, strict=True):
                if total is not None:
                    total += gradient
            return [narrow(gradient) for gradient in gradients]

        return run.record(play, tensors, narrow(forward(run.backend.xp, *map(run.backend.widen, arrays))))[0]

    return apply


def _record(
    run: Pass, backward: Backward, inputs: Sequence[Tensor | None], learns: bool, *outputs: Array
) -> list[Tensor]:
    """`run.record`, unless the operation `learns` nothing and neither does anything before it."""
    if learns or not run.training or any(x and not x.constant for x in inputs):
        return run.record(backward, inputs, *outputs)
    return [Tensor(output, run, constant=True) for output in outputs]


def _check_width(x: Tensor, parameter: Parameter) -> None:
    """Tuned kernels trust their shapes, and a user's own block can get one wrong."""
    if x.data.ndim != 2 or x.data.shape[1] != parameter.shape[-1]:
        raise ValueError(f"A layer that takes rows of width {parameter.shape[-1]} was given shape {x.data.shape}.")


def dense(
    x: Tensor, weight: Parameter, bias: Parameter | None = None, wide: bool = False, adapter: Adapter | None = None
) -> Tensor:
    _check_width(x, weight)
    run, kept, constant = x.run, x.kept(), x.constant
    y = run.backend.dense(x.data, weight.weight, bias.value if bias else None, wide)
    hidden = run.backend.lora(x.data, adapter.operands, y) if adapter else None
    dweight, dbias = run.gradient(weight), run.gradient(bias)

    def backward(dy: Array) -> tuple[Array | None]:
        data = kept()
        dx = None if constant else run.backend.empty(data.shape, data.dtype)
        run.backend.dense_backward(dy, data, weight.weight, dweight, dbias, dx)
        if adapter:
            da, db = (_total(run, matrix) for matrix in (adapter.a, adapter.b))
            run.backend.lora_backward(dy, data, hidden, adapter.operands, da, db, dx)
        return (dx,)

    return _record(run, backward, [x], dweight is not None or dbias is not None or adapter is not None, y)[0]


def _total(run: Pass, parameter: Parameter) -> Array:
    """Where its gradient collects, to be dropped if it is frozen."""
    total = run.gradient(parameter)
    return run.backend.zeros(parameter.shape, parameter.value.dtype) if total is None else total


def embedding(run: Pass, ids: Array, table: Parameter) -> Tensor:
    dtable = run.gradient(table)

    def backward(dy: Array) -> tuple[()]:
        run.backend.embedding_backward(dy, ids, dtable)
        return ()

    return _record(run, backward, [], dtable is not None, run.backend.embedding(ids, table.weight, run.dtype))[0]


def rms_norm(x: Tensor, branch: Tensor | None, gain: Parameter, eps: float) -> tuple[Tensor, Tensor]:
    _check_width(x, gain)
    if branch and branch.data.shape != x.data.shape:
        raise ValueError(f"A branch of shape {branch.data.shape} cannot join a residual of shape {x.data.shape}.")
    run = x.run
    total, y, scale = run.backend.rms_norm(x.data, branch.data if branch else None, gain.value, eps)

    def backward(dtotal: Array | None, dy: Array | None) -> tuple[Array, Array]:
        dx = dtotal
        if dy is not None:
            dx = run.backend.rms_norm_backward(dy, dtotal, total, scale, gain.value, run.gradient(gain))
        return dx, dx

    residual, normed = _record(run, backward, [x, branch], run.gradient(gain) is not None, total, y)
    normed.remake = lambda: run.backend.rms_norm(total, None, gain.value, eps)[1]
    return residual, normed


def columns(x: Tensor, widths: list[int], piece: int) -> list[Tensor]:
    """Cut x into runs of columns, and each run into rows of `piece` columns."""
    run, rows, xp = x.run, len(x.data), x.run.backend.xp
    starts = [sum(widths[:i]) for i in range(len(widths))]
    parts = [xp.ascontiguousarray(x.data[:, s : s + w]).reshape(-1, piece) for s, w in zip(starts, widths, strict=True)]
    return _record(run, lambda *ds: (xp.concatenate([d.reshape(rows, -1) for d in ds], axis=1),), [x], False, *parts)


def joined(parts: list[Tensor], rows: int) -> Tensor:
    """The inverse of `columns`."""
    run, piece = parts[0].run, parts[0].data.shape[1]
    widths = [part.data.size // rows for part in parts]
    whole = run.backend.xp.concatenate([part.data.reshape(rows, -1) for part in parts], axis=1)

    def backward(dy: Array) -> list[Array]:
        return [part.data for part in columns(Tensor(dy, Pass(run.backend, run.dtype)), widths, piece)]

    return _record(run, backward, parts, False, whole)[0]


def some_rows(x: Tensor, rows: Array) -> Tensor:
    """x[rows]. Only one of a row's repeats gives it a gradient."""
    run, shape = x.run, x.data.shape

    def backward(dy: Array) -> tuple[Array]:
        dx = run.backend.empty(shape, dy.dtype)
        dx.fill(0)
        dx[rows] = dy
        return (dx,)

    return _record(run, backward, [x], False, x.data.take(rows, 0))[0]


def activate(z: Tensor, name: str) -> Tensor:
    if name == "linear":
        return z
    backend, data = z.run.backend, z.data
    y = backend.activate(data, name)
    return z.run.record(lambda dy: (backend.activate_backward(dy, data, y, name),), [z], y)[0]


def swiglu(gate_up: Tensor, row_scale: Tensor | None = None) -> Tensor:
    run, arrays = gate_up.run, (gate_up.data, row_scale.data if row_scale else None)
    make = partial(run.backend.swiglu, *arrays)
    (y,) = _record(run, lambda dy: run.backend.swiglu_backward(dy, *arrays), [gate_up, row_scale], False, make())
    y.remake = make
    return y


def dropout(x: Tensor, rate: float) -> Tensor:
    run = x.run
    if not rate or run.dropout_key is None:
        return x
    run.dropout_sites += 1
    mask = rate, run.dropout_key, run.dropout_sites, run.first_row
    return _record(run, lambda dy: (run.backend.dropout(dy, *mask),), [x], False, run.backend.dropout(x.data, *mask))[0]


def attention(
    qkv: Tensor, heads: Heads, seq_len: int, positions: Array, table: Array, reach: Array | None = None
) -> Tensor:
    """RoPE, which overwrites qkv, and then causal attention. `reach` takes the place of a window."""
    heads = heads if reach is None else replace(heads, window=None)
    run, data = qkv.run, qkv.data
    run.backend.rope(data, positions, table, heads)
    y, lse = run.backend.attention(data, heads, seq_len, reach)

    def backward(dy: Array) -> tuple[Array]:
        dqkv = run.backend.attention_backward(dy, data, y, lse, heads, seq_len, reach)
        run.backend.rope(dqkv, positions, table, heads, inverse=True)
        return (dqkv,)

    return _record(run, backward, [qkv], False, y)[0]


def route(logits: Tensor, k: int, renormalise: bool, loss: RouterLoss | None) -> tuple[Routing, Tensor]:
    """The routing, and its gates as a tensor."""
    run = logits.run
    routing = run.backend.route(logits.data, k, renormalise)
    if run.routings is not None:
        run.routings.append(routing)

    def backward(dgates: Array) -> tuple[Array]:
        return (run.backend.route_backward(dgates, routing, loss, run.dtype),)

    return routing, _record(run, backward, [logits], False, routing.gates)[0]


def _expert_matmul(
    x: Tensor, weight: Parameter, routing: Routing, forward: Callable[..., Array], backward: Callable[..., Array]
) -> Tensor:
    _check_width(x, weight)
    kept, operands, dweight = x.kept(), (weight.weight, routing), x.run.gradient(weight)
    y = forward(x.data, *operands)
    return _record(x.run, lambda dy: (backward(dy, kept(), *operands, dweight),), [x], dweight is not None, y)[0]


def expert_dense(x: Tensor, weight: Parameter, routing: Routing) -> Tensor:
    return _expert_matmul(x, weight, routing, x.run.backend.expert_dense, x.run.backend.expert_dense_backward)


def expert_combine(x: Tensor, weight: Parameter, routing: Routing) -> Tensor:
    return _expert_matmul(x, weight, routing, x.run.backend.expert_combine, x.run.backend.expert_combine_backward)


def row_loss(name: str, x: Tensor, targets: Array, weights: Array | None, losses: Array) -> None:
    """The last node of a pass, like `vocabulary_loss`."""
    x.node.gradient = x.run.backend.row_loss(name, x.data, targets, weights, losses)


def vocabulary_loss(x: Tensor, head: Parameter, targets: Array, losses: Array) -> None:
    """The last node of a pass: it computes its gradient along with the losses, and hands it to x."""
    _check_width(x, head)
    run = x.run
    x.node.gradient = run.backend.empty(x.data.shape, x.data.dtype) if run.training else None
    run.backend.vocabulary_loss(x.data, head.weight, targets, losses, run.gradient(head), x.node.gradient)

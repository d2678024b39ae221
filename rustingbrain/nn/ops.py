"""Kernels as differentiable operations: each runs a forward kernel and records the backward one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..backends.operands import Array, Heads, NormRope, RouterLoss, Routing
from . import float8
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
        parameters = [x if isinstance(x, Parameter) else None for x in inputs]

        def narrow(array: Array) -> Array:
            return array.astype(run.dtype, order="C", copy=False)

        def play(dy: Array) -> list[Array]:
            gradients = backward(run.backend.xp, *map(run.backend.widen, [dy, *arrays]))
            gradients = gradients if isinstance(gradients, tuple | list) else (gradients,)
            if (found := [g.shape for g in gradients]) != (wanted := [a.shape for a in arrays]):
                raise ValueError(f"An operation's backward gave gradients of shapes {found} for inputs of {wanted}.")
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if (total := run.gradient(parameter)) is not None:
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
    if x.shape[1:] != parameter.shape[-1:]:
        raise ValueError(f"A layer that takes rows of width {parameter.shape[-1]} was given shape {x.shape}.")


def dense(
    x: Tensor, weight: Parameter, bias: Parameter | None = None, wide: bool = False, adapter: Adapter | None = None
) -> Tensor:
    _check_width(x, weight)
    run = x.run
    if run.float8 and weight in run.float8.scales and not (bias or wide):
        return float8.dense(run.float8, x, weight, adapter)
    kept, constant, shape, dtype = x.kept(), x.constant, x.data.shape, x.data.dtype
    y = run.backend.dense(x.data, weight.weight, bias.value if bias else None, wide)
    adapter_backward = adapter.add_to(run, x.data, y) if adapter else None

    def backward(dy: Array) -> tuple[Array | None]:
        dx = None if constant else run.backend.empty(shape, dtype)
        kernel = run.overwriting(run.backend.dense_backward, weight)
        data = kept()
        kernel(dy, data, weight.weight, run.gradient(weight), run.gradient(bias), dx)
        if adapter_backward:
            adapter_backward(dy, data, dx)
        return (dx,)

    return _record(run, backward, [x], adapter is not None or run.learns(weight, bias), y)[0]


def embedding(run: Pass, ids: Array, table: Parameter) -> Tensor:
    def backward(dy: Array) -> tuple[()]:
        run.backend.embedding_backward(dy, ids, run.gradient(table))
        return ()

    return _record(run, backward, [], run.learns(table), run.backend.embedding(ids, table.weight, run.dtype))[0]


def rms_norm(x: Tensor, branch: Tensor | None, gain: Parameter, eps: float) -> tuple[Tensor, Tensor]:
    _check_width(x, gain)
    if branch and branch.shape != x.shape:
        raise ValueError(f"A branch of shape {branch.shape} cannot join a residual of shape {x.shape}.")
    run = x.run
    if run.float8:
        return float8.rms_norm(x, branch, gain, eps)
    total, y, scale = run.backend.rms_norm(x.data, branch.data if branch else None, gain.value, eps)

    def backward(dtotal: Array | None, dy: Array | None) -> tuple[Array, Array]:
        dx = dtotal
        if dy is not None:
            dx = run.backend.rms_norm_backward(dy, dtotal, total, scale, gain.value, run.gradient(gain))
        return dx, dx

    residual, normed = _record(run, backward, [x, branch], run.learns(gain), total, y)
    normed.remake = lambda: run.backend.rms_norm(total, None, gain.value, eps)[1]
    return residual, normed


def some_rows(x: Tensor, rows: Array) -> Tensor:
    """x[rows], for distinct rows."""
    run, n_rows = x.run, len(x.data)
    y = run.backend.take_rows(x.data, rows)
    return _record(run, lambda dy: (run.backend.put_rows(dy, rows, n_rows),), [x], False, y)[0]


def activate(z: Tensor, name: str) -> Tensor:
    if name == "linear":
        return z
    backend, data = z.run.backend, z.data
    y = backend.activate(data, name)
    return z.run.record(lambda dy: (backend.activate_backward(dy, data, y, name),), [z], y)[0]


def swiglu(gate_up: Tensor, row_scale: Tensor | None = None) -> Tensor:
    if gate_up.run.float8 and not row_scale:
        return float8.swiglu(gate_up)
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


def rope(qkv: Tensor, heads: Heads, positions: Array, table: Array) -> Tensor:
    """It overwrites qkv, and its backward overwrites the gradient, so neither may have another user."""
    if qkv.gradient_scale:
        return norm_rope(qkv, heads, positions, table, None, None, 0.0)
    backend = qkv.run.backend
    backend.rope(qkv.data, positions, table, heads)

    def backward(dqkv: Array) -> tuple[Array]:
        backend.rope(dqkv, positions, table, heads, inverse=True)
        return (dqkv,)

    return _record(qkv.run, backward, [qkv], False, qkv.data)[0]


def norm_rope(
    qkv: Tensor,
    heads: Heads,
    positions: Array,
    table: Array,
    bias: Parameter | None,
    gains: tuple[Parameter, Parameter] | None,
    eps: float,
) -> Tensor:
    """`rope` after a bias, and after an RMSNorm of each query and key head with these two gains."""
    run = qkv.run
    gain_values = (gains[0].value, gains[1].value) if gains else None
    op = NormRope(heads, positions, table, bias.value if bias else None, gain_values, eps)
    parameters = bias, *(gains or (None, None))
    kept = run.backend.norm_rope(qkv.data, op, run.training)
    gradient_scale = qkv.gradient_scale

    def backward(dqkv: Array) -> tuple[Array]:
        dbias, dq_gain, dk_gain = map(run.gradient, parameters)
        operands = dqkv, kept, op, (dbias, dq_gain, dk_gain)
        if gradient_scale:
            return (run.backend.norm_rope_backward_float8(*operands, gradient_scale),)
        run.backend.norm_rope_backward(*operands)
        return (dqkv,)

    return _record(run, backward, [qkv], run.learns(*parameters), qkv.data)[0]


def attention(qkv: Tensor, heads: Heads, seq_len: int, reach: Array | None = None) -> Tensor:
    """Causal attention. `reach` takes the place of a window."""
    heads = heads if reach is None else replace(heads, window=None)
    run, data = qkv.run, qkv.data
    y, lse = run.backend.attention(data, heads, seq_len, reach)

    def backward(dy: Array) -> tuple[Array]:
        return (run.backend.attention_backward(dy, data, y, lse, heads, seq_len, reach),)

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
    x: Tensor,
    weight: Parameter,
    routing: Routing,
    forward_kernel: Callable[..., Array],
    backward_kernel: Callable[..., Array],
) -> Tensor:
    _check_width(x, weight)
    run, kept = x.run, x.kept()

    def backward(dy: Array) -> tuple[Array]:
        kernel = run.overwriting(backward_kernel, weight)
        return (kernel(dy, kept(), weight.weight, routing, run.gradient(weight)),)

    return _record(run, backward, [x], run.learns(weight), forward_kernel(x.data, weight.weight, routing))[0]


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
    kernel = run.overwriting(run.backend.vocabulary_loss, head)
    kernel(x.data, head.weight, targets, losses, run.gradient(head), x.node.gradient)

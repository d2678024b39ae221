"""Kernels as differentiable operations: each runs a forward kernel and records the backward one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from ..backends.operands import Array, DType, Heads, NormRope, RouterLoss, Routing, accumulation_dtype
from . import float8
from .lora import Adapter, ExpertAdapter
from .module import Parameter
from .tape import Pass
from .tensor import Operand, Tensor, contiguous, lift, on_device, pass_of


def op(forward: Callable[..., Array], backward: Callable[..., Any]) -> Callable[..., Tensor]:
    """A new operation on tensors, parameters and arrays, with a backward of your own. `check_gradient` tests it.

    `forward(xp, *inputs)` returns one array. `backward(xp, dy, *inputs)` returns the gradient of each input: an array
    for a single input, else a tuple, with None for one that has none. `xp` is NumPy or CuPy. Both see floats as wide
    arrays, and must not change them.
    """

    def apply(*inputs: Any) -> Tensor:
        if not any(isinstance(x, Operand) for x in inputs):
            raise ValueError("An operation needs at least one Tensor or Parameter among its inputs.")
        run = pass_of(*inputs)
        xp = run.backend.xp
        tensors = [None if _holds_indices(x) else lift(run, x) for x in inputs]
        arrays = [x.data if x else on_device(run.backend, given) for x, given in zip(tensors, inputs, strict=True)]

        def widen(x: Array) -> Array:
            return x if _holds_indices(x) else run.backend.widen(x)

        def play(dy: Array) -> list[Array]:
            gradients = backward(xp, *map(widen, [dy, *arrays]))
            gradients = gradients if isinstance(gradients, tuple | list) else (gradients,)
            found, wanted = [getattr(g, "shape", None) for g in gradients], [a.shape for a in arrays]
            if len(found) != len(wanted) or any(a not in (None, b) for a, b in zip(found, wanted, strict=True)):
                raise ValueError(f"An operation's backward gave gradients of shapes {found} for inputs of {wanted}.")
            return [g if g is None else contiguous(g, x.dtype) for g, x in zip(gradients, arrays, strict=True)]

        narrow = all(x.dtype == run.dtype for x in inputs if isinstance(x, Tensor))
        y = contiguous(forward(xp, *map(widen, arrays)), run.dtype if narrow else accumulation_dtype(run.dtype))
        return run.record(play, tensors, y, learns=False)[0]

    return apply


def _holds_indices(x: Any) -> bool:
    return not isinstance(x, Operand) and getattr(getattr(x, "dtype", None), "kind", "f") in "iub"


def _rows_for(x: Tensor, parameter: Parameter) -> Tensor:
    """x in the compute type, which a user's own arithmetic may have left, once it is known to fit the layer."""
    if x.shape[1:] != parameter.shape[-1:]:
        raise ValueError(f"A layer that takes rows of width {parameter.shape[-1]} was given shape {x.shape}.")
    return x.astype(x.run.dtype)


def dense(
    x: Tensor, weight: Parameter, bias: Parameter | None = None, wide: bool = False, adapter: Adapter | None = None
) -> Tensor:
    x = _rows_for(x, weight)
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

    return run.record(backward, [x], y, learns=adapter is not None or run.learns(weight, bias))[0]


def embedding(run: Pass, ids: Array, table: Parameter) -> Tensor:
    def backward(dy: Array) -> tuple[()]:
        run.backend.embedding_backward(dy, ids, run.gradient(table))
        return ()

    return run.record(backward, [], run.backend.embedding(ids, table.weight, run.dtype), learns=run.learns(table))[0]


def rms_norm(x: Tensor, branch: Tensor | None, gain: Parameter, eps: float) -> tuple[Tensor, Tensor]:
    x = _rows_for(x, gain)
    if branch and branch.shape != x.shape:
        raise ValueError(f"A branch of shape {branch.shape} cannot join a residual of shape {x.shape}.")
    run, branch = x.run, branch and branch.astype(x.dtype)
    if run.float8:
        return float8.rms_norm(x, branch, gain, eps)
    total, y, scale = run.backend.rms_norm(x.data, branch.data if branch else None, gain.value, eps)

    def backward(dtotal: Array | None, dy: Array | None) -> tuple[Array, Array]:
        dx = dtotal
        if dy is not None:
            dx = run.backend.rms_norm_backward(dy, dtotal, total, scale, gain.value, run.gradient(gain))
        return dx, dx

    residual, normed = run.record(backward, [x, branch], total, y, learns=run.learns(gain))
    normed.remake = lambda: run.backend.rms_norm(total, None, gain.value, eps)[1]
    return residual, normed


def some_rows(x: Tensor, rows: Array) -> Tensor:
    """x[rows], for distinct rows."""
    run, n_rows = x.run, len(x.data)
    y = run.backend.take_rows(x.data, rows)
    return run.record(lambda dy: (run.backend.put_rows(dy, rows, n_rows),), [x], y, learns=False)[0]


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
    (y,) = run.record(lambda dy: run.backend.swiglu_backward(dy, *arrays), [gate_up, row_scale], make(), learns=False)
    y.remake = make
    return y


def swiglu_apart(gate: Tensor, up: Tensor) -> Tensor:
    backend, arrays = gate.run.backend, (gate.data, up.data)
    y = backend.swiglu_apart(*arrays)
    return gate.run.record(lambda dy: backend.swiglu_apart_backward(dy, *arrays), [gate, up], y, learns=False)[0]


def side_by_side(*parts: Tensor) -> Tensor:
    """Joins the columns of matrices of one type."""
    run, shapes = parts[0].run, [x.data.shape for x in parts]
    *firsts, width = accumulate([shape[1] for shape in shapes], initial=0)
    y = run.backend.empty((shapes[0][0], width), parts[0].data.dtype)
    for x, first in zip(parts, firsts, strict=True):
        run.backend.copy_columns(x.data, y, first)

    def backward(dy: Array) -> list[Array]:
        gradients = [run.backend.empty(shape, dy.dtype) for shape in shapes]
        for gradient, first in zip(gradients, firsts, strict=True):
            run.backend.copy_columns(dy, gradient, first)
        return gradients

    return run.record(backward, parts, y, learns=False)[0]


def dropout(x: Tensor, rate: float) -> Tensor:
    run = x.run
    if not rate or run.dropout_key is None:
        return x
    if x.ndim != 2:
        return dropout(x.reshape(-1, x.shape[-1]), rate).reshape(x.shape)
    run.dropout_sites += 1
    mask = rate, run.dropout_key, run.dropout_sites, run.first_row
    y = run.backend.dropout(x.data, *mask)
    return run.record(lambda dy: (run.backend.dropout(dy, *mask),), [x], y, learns=False)[0]


def rope(qkv: Tensor, heads: Heads, positions: Array, table: Array) -> Tensor:
    """It overwrites qkv, and its backward overwrites the gradient, so neither may have another user."""
    if qkv.gradient_scale:
        return norm_rope(qkv, heads, positions, table, None, None, 0.0)
    backend = qkv.run.backend
    backend.rope(qkv.data, positions, table, heads)

    def backward(dqkv: Array) -> tuple[Array]:
        backend.rope(dqkv, positions, table, heads, inverse=True)
        return (dqkv,)

    return qkv.run.record(backward, [qkv], qkv.data, learns=False)[0]


def rotated(x: Tensor, heads: Heads, positions: Array, table: Array) -> Tensor:
    turned = partial(x.run.backend.rotated, positions=positions, table=table, heads=heads)
    return x.run.record(lambda dy: [turned(dy, inverse=True)], [x], turned(x.data), learns=False)[0]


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

    return run.record(backward, [qkv], qkv.data, learns=run.learns(*parameters))[0]


def attention(qkv: Tensor, heads: Heads, seq_len: int, reach: Array | None = None) -> Tensor:
    """Causal attention. `reach` takes the place of a window."""
    heads = heads if reach is None else replace(heads, window=None)
    run, data = qkv.run, qkv.data
    y, lse = run.backend.attention(data, heads, seq_len, reach)

    def backward(dy: Array) -> tuple[Array]:
        return (run.backend.attention_backward(dy, data, y, lse, heads, seq_len, reach),)

    return run.record(backward, [qkv], y, learns=False)[0]


def route(
    logits: Tensor, k: int, renormalise: bool, loss: RouterLoss | None, gradient_dtype: DType | None = None
) -> tuple[Routing, Tensor]:
    """The routing, and its gates as a tensor. The wide logits' gradient is by default in the compute type."""
    run = logits.run
    dtype = run.dtype if gradient_dtype is None else gradient_dtype
    routing = run.backend.route(logits.data, k, renormalise)
    if run.routings is not None:
        run.routings.append(routing)

    def backward(dgates: Array) -> tuple[Array]:
        return (run.backend.route_backward(dgates, routing, loss, dtype),)

    return routing, run.record(backward, [logits], routing.gates, learns=False)[0]


def _expert_matmul(
    x: Tensor,
    weight: Parameter,
    routing: Routing,
    forward_kernel: Callable[..., Array],
    backward_kernel: Callable[..., Array],
) -> Tensor:
    x = _rows_for(x, weight)
    run, kept = x.run, x.kept()

    def backward(dy: Array) -> tuple[Array]:
        kernel = run.overwriting(backward_kernel, weight)
        return (kernel(dy, kept(), weight.weight, routing, run.gradient(weight)),)

    return run.record(backward, [x], forward_kernel(x.data, weight.weight, routing), learns=run.learns(weight))[0]


def expert_dense(x: Tensor, weight: Parameter, routing: Routing) -> Tensor:
    return _expert_matmul(x, weight, routing, x.run.backend.expert_dense, x.run.backend.expert_dense_backward)


def expert_combine(x: Tensor, weight: Parameter, routing: Routing) -> Tensor:
    return _expert_matmul(x, weight, routing, x.run.backend.expert_combine, x.run.backend.expert_combine_backward)


def moe(
    x: Tensor,
    router: Parameter,
    gate_up: Parameter,
    down: Parameter,
    k: int,
    renormalise: bool,
    loss: RouterLoss | None,
    adapters: dict[str, ExpertAdapter] | None = None,
) -> Tensor:
    routing, gates = route(dense(x, router, wide=True), k, renormalise, loss)
    # Gating before the last matmul, not after, rides on SwiGLU's pass and leaves one array less to keep.
    if not adapters:
        return expert_combine(swiglu(expert_dense(x, gate_up, routing), gates), down, routing)
    # For rows that are sorted by expert already: each slot is a token of its own.
    slots = x.run.backend.xp.arange(len(routing.tokens), dtype=routing.tokens.dtype)
    in_place, first, second = (
        replace(routing, tokens=slots, slots=slots[:, None]),
        adapters["gate_up"],
        adapters["down"],
    )
    added = expert_dense(first.scaled(expert_dense(x, first.a, routing)), first.b, in_place)
    hidden = swiglu(expert_dense(x, gate_up, routing) + added, gates)
    added = expert_combine(second.scaled(expert_dense(hidden, second.a, in_place)), second.b, routing)
    return expert_combine(hidden, down, routing) + added


def cross_entropy(logits: Tensor, targets: Array) -> Tensor:
    """Each row's loss. In training the kernel turns a copy of the logits into their gradient."""
    run, backend, data = logits.run, logits.run.backend, logits.data
    losses, learns = backend.empty(targets.shape, accumulation_dtype(data.dtype)), run.training and not logits.constant
    if learns:
        data = backend.empty(data.shape, data.dtype)
        backend.copy_columns(logits.data, data)
    backend.cross_entropy(data, targets, losses, learns)

    def backward(dlosses: Array) -> list[Array]:
        wide = backend.widen(data)
        wide *= dlosses[:, None]
        return [wide.astype(data.dtype, copy=False)]

    return run.record(backward, [logits], losses, learns=False)[0]


def row_loss(name: str, x: Tensor, targets: Array, weights: Array | None, losses: Array) -> None:
    """The last node of a pass, like `vocabulary_loss`."""
    x.node.gradient = x.run.backend.row_loss(name, x.data, targets, weights, losses)


def vocabulary_loss(x: Tensor, head: Parameter, targets: Array, losses: Array) -> None:
    """The last node of a pass: it computes its gradient along with the losses, and hands it to x."""
    x = _rows_for(x, head)
    run = x.run
    x.node.gradient = run.backend.empty(x.data.shape, x.data.dtype) if run.training else None
    kernel = run.overwriting(run.backend.vocabulary_loss, head)
    kernel(x.data, head.weight, targets, losses, run.gradient(head), x.node.gradient)

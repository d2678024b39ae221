"""The layers that work on each row alone."""

from ..backends.operands import Array
from ..checks import number
from . import ops
from .lora import Adapter
from .module import Module, Parameter
from .tape import Pass
from .tensor import Tensor
from .token_rows import TokenRows

INIT_STD = 0.02


class Dense(Module):
    """x @ weight.T + bias, plus what its adapter adds, if it has one."""

    replayable = True
    adapter: Adapter | None = None
    token_rows: TokenRows | None = None
    """Only a language model's head has them, and the model applies them."""

    def __init__(self, n_in: int, n_out: int, bias: bool = False, std: float = INIT_STD) -> None:
        self.weight = Parameter((n_out, n_in), std=std)
        self.bias = Parameter((n_out,)) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return ops.dense(x, self.weight, self.bias, adapter=self.adapter)


class Embedding(Module):
    """One learned row an id."""

    replayable = True
    token_rows: TokenRows | None = None

    def __init__(self, n_ids: int, width: int, std: float = INIT_STD) -> None:
        self.weight = Parameter((n_ids, width), std=std, hidden=False)

    def __call__(self, run: Pass, ids: Array) -> Tensor:
        y = ops.embedding(run, ids, self.weight)
        return self.token_rows.embed(ids, y) if self.token_rows else y


class RmsNorm(Module):
    """Adds a branch to the residual stream and normalises the sum, in one pass. Returns both."""

    replayable = True

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        self.weight = Parameter((width,), mean=1.0)
        self.eps = eps

    def __call__(self, residual: Tensor, branch: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return ops.rms_norm(residual, branch, self.weight, self.eps)


class SwiGlu(Module):
    """The feed-forward layer down(silu(gate(x)) * up(x)), with gate and up stored as one matrix."""

    replayable = True

    def __init__(self, width: int, hidden: int, out_std: float = INIT_STD) -> None:
        self.gate_up = Dense(width, 2 * hidden)
        self.gate_up.weight.parts = hidden, hidden
        self.down = Dense(hidden, width, std=out_std)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(ops.swiglu(self.gate_up(x)))


class Dropout(Module):
    """Zeroes a share of its input in training, and does nothing otherwise."""

    replayable = True

    def __init__(self, rate: float) -> None:
        self.rate = number("dropout", rate, zero=True, below=1)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.rate)

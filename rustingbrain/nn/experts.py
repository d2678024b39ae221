"""A mixture of SwiGLU experts."""

from ..backends.operands import RouterLoss
from . import ops
from .attention import Positions
from .layers import INIT_STD
from .lora import ExpertAdapter
from .module import Module, Parameter
from .tensor import Tensor


class MixtureOfExperts(Module):
    """Sends each token to its k most probable experts, and drops none."""

    replayable = True
    adapters: dict[str, ExpertAdapter] | None = None
    """For "gate_up" and "down"."""

    def __init__(
        self,
        width: int,
        hidden: int,
        n_experts: int,
        k: int,
        renormalise: bool = True,
        balance_loss: float = 0.01,
        z_loss: float = 0.001,
        out_std: float = INIT_STD,
    ) -> None:
        self.router = Parameter((n_experts, width), std=INIT_STD, quantizable=False, hidden=False)
        self.gate_up = Parameter((n_experts, 2 * hidden, width), std=INIT_STD, parts=(hidden, hidden))
        self.down = Parameter((n_experts, width, hidden), std=out_std)
        self.k, self.renormalise, self.balance_loss, self.z_loss = k, renormalise, balance_loss, z_loss

    def __call__(self, x: Tensor, positions: Positions) -> Tensor:
        loss = None
        if positions.targets is not None:
            loss = RouterLoss(positions.targets, positions.seq_len, self.balance_loss, self.z_loss)
        return ops.moe(x, self.router, self.gate_up, self.down, self.k, self.renormalise, loss, self.adapters)

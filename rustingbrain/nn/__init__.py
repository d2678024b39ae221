"""Building blocks for models: write the forward pass, and the tape supplies the backward."""

from ..backends.operands import Heads
from .attention import Attention, Positions
from .experts import MixtureOfExperts
from .gradients import check_gradient
from .layers import Dense, Dropout, Embedding, RmsNorm, SwiGlu
from .module import Model, Module, Parameter
from .ops import op
from .tape import Pass
from .tensor import Tensor

__all__ = [
    "Attention",
    "Dense",
    "Dropout",
    "Embedding",
    "Heads",
    "MixtureOfExperts",
    "Model",
    "Module",
    "Parameter",
    "Pass",
    "Positions",
    "RmsNorm",
    "SwiGlu",
    "Tensor",
    "check_gradient",
    "op",
]

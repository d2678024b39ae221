"""Building blocks for models: write the forward pass, and the tape supplies the backward."""

from .attention import Attention, Positions
from .experts import MixtureOfExperts
from .layers import Dense, Dropout, Embedding, RmsNorm, SwiGlu
from .module import Model, Module, Parameter
from .ops import op
from .tape import Pass, Tensor

__all__ = [
    "Attention",
    "Dense",
    "Dropout",
    "Embedding",
    "MixtureOfExperts",
    "Model",
    "Module",
    "Parameter",
    "Pass",
    "Positions",
    "RmsNorm",
    "SwiGlu",
    "Tensor",
    "op",
]

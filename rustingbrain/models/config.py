"""What defines a language model's shape."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from ..checks import number, whole_number

if TYPE_CHECKING:
    from ..backends.operands import Heads

MAX_LAYERS, MAX_EXPERTS, MAX_SIZE = 1024, 1024, 1 << 24
MAX_DEFAULT_SEQ_LEN = 2048
"""Published models take sequences of up to 131,072 tokens, which nobody wants to train or evaluate on by default."""


@dataclass(frozen=True)
class RopeScaling:
    """Slows RoPE's rotations by `factor`, for sequences longer than a model was first trained on.

    With `original_seq_len` this is Llama 3's rule: rotations that turn over `high_frequency_factor` times in that
    length keep their speed, those under `low_frequency_factor` are slowed, and those between are blended.
    """

    factor: float
    original_seq_len: int | None = None
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0

    def __post_init__(self) -> None:
        number("rope_scaling.factor", self.factor)
        high = number("rope_scaling.high_frequency_factor", self.high_frequency_factor)
        number("rope_scaling.low_frequency_factor", self.low_frequency_factor, below=high)
        if self.original_seq_len is not None:
            whole_number("rope_scaling.original_seq_len", self.original_seq_len)


@dataclass(frozen=True)
class LmConfig:
    """A pre-norm decoder with RMSNorm, RoPE, grouped-query attention and SwiGLU, dense or a mixture of experts.

    A field left at None follows the others, also after `dataclasses.replace`.
    """

    vocab_size: Annotated[int, "The most tokens to have."]
    d_model: Annotated[int, "The width of the residual stream."]
    n_layers: Annotated[int, "Blocks of attention and a feed-forward layer."]
    n_heads: Annotated[int, "Query heads."]
    n_kv_heads: Annotated[int | None, "Key and value heads, which divide n_heads; unset, as many."] = None
    d_ff: Annotated[int | None, "The feed-forward width; unset, 8/3 of d_model, rounded up to a multiple of 64."] = None
    max_seq_len: Annotated[int, "The longest sequence that the model takes."] = 1024
    head_dim: Annotated[int | None, "Unset, d_model / n_heads."] = None
    tie_embeddings: Annotated[bool, "The head is the embedding table."] = True
    qkv_bias: Annotated[bool, "Add biases to queries, keys and values."] = False
    qk_norm: Annotated[bool, "Normalise each head's queries and keys."] = False
    norm_eps: Annotated[float, "Added to the mean square in RMSNorm."] = 1e-5
    rope_base: Annotated[float, "RoPE's theta."] = 10000.0
    rope_scaling: Annotated[RopeScaling | None, "Slow RoPE's rotations by this factor."] = None
    sliding_window: Annotated[int | None, "Positions that a token sees, its own included."] = None
    dropout: Annotated[float, "On the embeddings and on each branch before it joins the residual stream."] = 0.0
    n_experts: Annotated[int, "Experts in a layer; 0 is a dense model."] = 0
    experts_per_token: Annotated[int, "Experts that each token goes to."] = 2
    expert_d_ff: Annotated[int | None, "An expert's width; unset, d_ff."] = None
    moe_layers: Annotated[tuple[int, ...] | None, "The layers that have experts, counted from 0; unset, all."] = None
    # With one expert a token, renormalised gates would leave the router without a gradient.
    renormalise_gates: Annotated[bool | None, "Scale the chosen gates to sum to 1; unset, if there are several."] = None
    balance_loss: Annotated[float, "The weight of the loss that spreads tokens over the experts."] = 0.01
    router_z_loss: Annotated[float, "The weight of the loss that keeps the router's logits small."] = 0.001

    def __post_init__(self) -> None:
        self._check_each_field()
        if self.head_dim is None and self.d_model % self.n_heads:
            raise ValueError(
                f"d_model ({self.d_model}) must be a multiple of n_heads ({self.n_heads}), unless head_dim is set."
            )
        if self.n_kv_heads and self.n_heads % self.n_kv_heads:
            *some, last = [n for n in range(1, min(self.n_heads, 256) + 1) if self.n_heads % n == 0]
            choices = f"{', '.join(map(str, some))} or {last}" if some else last
            raise ValueError(
                f"n_heads ({self.n_heads}) must be a multiple of n_kv_heads ({self.n_kv_heads}); {choices} would work."
            )
        if (head_dim := self.head_dim or self.d_model // self.n_heads) % 2:
            raise ValueError(f"head_dim ({head_dim}) must be even, because RoPE rotates pairs of columns.")
        if not self.n_experts and (self.expert_d_ff or self.moe_layers):
            raise ValueError("expert_d_ff and moe_layers need n_experts, which is 0.")
        if self.n_experts and self.experts_per_token > self.n_experts:
            raise ValueError(
                f"experts_per_token ({self.experts_per_token}) cannot exceed n_experts ({self.n_experts})."
            )
        if self.moe_layers and self.moe_layers[-1] >= self.n_layers:
            raise ValueError(f"moe_layers names layer {self.moe_layers[-1]}, but the last is {self.n_layers - 1}.")

    def _check_each_field(self) -> None:
        """Also turns NumPy's numbers into Python's, which JSON can store."""
        optional = "n_kv_heads", "d_ff", "head_dim", "sliding_window", "expert_d_ff"
        sizes = ["vocab_size", "d_model", "n_heads", "max_seq_len", "experts_per_token"]
        sizes += [name for name in optional if getattr(self, name) is not None]
        checked: dict[str, object] = {name: whole_number(name, getattr(self, name), most=MAX_SIZE) for name in sizes}
        checked["n_layers"] = whole_number("n_layers", self.n_layers, most=MAX_LAYERS)
        checked |= {name: number(name, getattr(self, name)) for name in ("norm_eps", "rope_base")}
        checked |= {name: number(name, getattr(self, name), zero=True) for name in ("balance_loss", "router_z_loss")}
        checked["n_experts"] = whole_number("n_experts", self.n_experts, least=0, most=MAX_EXPERTS)
        checked["dropout"] = number("dropout", self.dropout, zero=True, below=1)
        if self.moe_layers is not None:
            if not isinstance(self.moe_layers, Iterable):
                raise ValueError(f"moe_layers must be a list of layers, not {self.moe_layers!r}.")
            checked["moe_layers"] = tuple(sorted({whole_number("moe_layers", n, least=0) for n in self.moe_layers}))
        for name in ("tie_embeddings", "qkv_bias", "qk_norm", "renormalise_gates"):
            if getattr(self, name) not in (True, False, None):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not isinstance(self.rope_scaling, RopeScaling | None):
            raise ValueError(f"rope_scaling must be a RopeScaling or None, not {self.rope_scaling!r}.")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def heads(self) -> "Heads":
        """The attention's sizes, with defaults filled in."""
        from ..backends.operands import Heads  # here, so that the command line lists the fields without NumPy

        head_dim = self.head_dim or self.d_model // self.n_heads
        return Heads(self.n_heads, self.n_kv_heads or self.n_heads, head_dim, self.sliding_window)

    @property
    def hidden(self) -> int:
        """d_ff, or its default."""
        return self.d_ff or -(-self.d_model // 24) * 64

    @property
    def expert_hidden(self) -> int:
        """expert_d_ff, or its default."""
        return self.expert_d_ff or self.hidden

    @property
    def renormalises(self) -> bool:
        """renormalise_gates, or its default."""
        return self.experts_per_token > 1 if self.renormalise_gates is None else bool(self.renormalise_gates)

    def has_experts(self, layer: int) -> bool:
        """Layers count from 0."""
        return self.n_experts > 0 and (self.moe_layers is None or layer in self.moe_layers)

    def checked_seq_len(self, seq_len: int | None) -> int:
        """A sequence length that the model can take; for None, the default."""
        if seq_len is None:
            return min(self.max_seq_len, MAX_DEFAULT_SEQ_LEN)
        if whole_number("seq_len", seq_len) > self.max_seq_len:
            raise ValueError(f"seq_len ({seq_len}) is past the model's max_seq_len ({self.max_seq_len}).")
        return int(seq_len)

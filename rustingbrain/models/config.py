"""What defines a language model's shape."""

from dataclasses import dataclass

from ..backends.operands import Heads
from ..checks import number, whole_number

MOST_LAYERS, MOST_EXPERTS, MOST_SIZE = 1024, 1024, 1 << 24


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

    vocab_size: int
    d_model: int
    n_layers: int
    n_heads: int
    n_kv_heads: int | None = None
    """By default n_heads."""
    d_ff: int | None = None
    """By default 8/3 of d_model, rounded up to a multiple of 64."""
    max_seq_len: int = 1024
    head_dim: int | None = None
    """By default d_model / n_heads."""
    tie_embeddings: bool = True
    qkv_bias: bool = False
    qk_norm: bool = False
    norm_eps: float = 1e-5
    rope_base: float = 10000.0
    rope_scaling: RopeScaling | None = None
    sliding_window: int | None = None
    dropout: float = 0.0
    """On the embeddings and on each branch before it joins the residual stream."""
    n_experts: int = 0
    """0 is a dense model."""
    experts_per_token: int = 2
    expert_d_ff: int | None = None
    """By default d_ff."""
    moe_layers: tuple[int, ...] | None = None
    """The layers that have experts; by default all."""
    renormalise_gates: bool | None = None
    """By default yes, except with one expert a token, where the router would get no gradient."""
    balance_loss: float = 0.01
    router_z_loss: float = 0.001

    def __post_init__(self) -> None:
        self._check_each_field()
        if self.head_dim is None and self.d_model % self.n_heads:
            raise ValueError(
                f"d_model ({self.d_model}) must be a multiple of n_heads ({self.n_heads}), unless head_dim is set."
            )
        heads = self.heads
        if heads.n_heads % heads.n_kv_heads:
            *some, last = [n for n in range(1, min(heads.n_heads, 256) + 1) if heads.n_heads % n == 0]
            choices = f"{', '.join(map(str, some))} or {last}" if some else last
            raise ValueError(
                f"n_heads ({self.n_heads}) must be a multiple of n_kv_heads ({self.n_kv_heads}); {choices} would work."
            )
        if heads.head_dim % 2:
            raise ValueError(f"head_dim ({heads.head_dim}) must be even, because RoPE rotates pairs of columns.")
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
        checked: dict[str, object] = {name: whole_number(name, getattr(self, name), most=MOST_SIZE) for name in sizes}
        checked["n_layers"] = whole_number("n_layers", self.n_layers, most=MOST_LAYERS)
        checked |= {name: number(name, getattr(self, name)) for name in ("norm_eps", "rope_base")}
        checked |= {name: number(name, getattr(self, name), zero=True) for name in ("balance_loss", "router_z_loss")}
        checked["n_experts"] = whole_number("n_experts", self.n_experts, least=0, most=MOST_EXPERTS)
        checked["dropout"] = number("dropout", self.dropout, zero=True, below=1)
        if self.moe_layers is not None:
            checked["moe_layers"] = tuple(sorted({whole_number("moe_layers", n, least=0) for n in self.moe_layers}))
        for name in ("tie_embeddings", "qkv_bias", "qk_norm", "renormalise_gates"):
            if getattr(self, name) not in (True, False, None):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not isinstance(self.rope_scaling, RopeScaling | None):
            raise ValueError(f"rope_scaling must be a RopeScaling or None, not {self.rope_scaling!r}.")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def heads(self) -> Heads:
        head_dim = self.head_dim or self.d_model // self.n_heads
        return Heads(self.n_heads, self.n_kv_heads or self.n_heads, head_dim, self.sliding_window)

    @property
    def hidden(self) -> int:
        return self.d_ff or -(-self.d_model // 24) * 64

    @property
    def expert_hidden(self) -> int:
        return self.expert_d_ff or self.hidden

    @property
    def renormalises(self) -> bool:
        return self.experts_per_token > 1 if self.renormalise_gates is None else bool(self.renormalise_gates)

    def has_experts(self, layer: int) -> bool:
        return self.n_experts > 0 and (self.moe_layers is None or layer in self.moe_layers)

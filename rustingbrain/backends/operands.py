"""What kernels are given besides plain arrays."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import ml_dtypes
import numpy as np

from ..checks import number, whole_number

type Array = Any
"""A NumPy or CuPy array, whichever the backend keeps."""

type DType = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)

ACTIVATIONS = ("relu", "sigmoid", "tanh", "swish", "softmax", "linear")
LOSSES = ("mse", "binary_cross_entropy", "cross_entropy")

IGNORED = -100
"""The target of a position that takes no part in any loss."""


def accumulation_dtype(dtype: DType) -> DType:
    """The type of sums, statistics, master weights and weight gradients, for activations of `dtype`."""
    return FLOAT32 if dtype.itemsize == 2 else dtype


@dataclass(eq=False)
class Weight:
    """A matrix [out, in], or a stack of them [experts, out, in], with the forms that products read."""

    value: Array
    """The master copy, wide. A matrix that was stored in bfloat16 has no wider copy until it is trained."""
    rounded: Array | None = None
    """The same in the activations' type, if that is narrower and the backend keeps such a copy."""
    layouts: dict[Any, Any] = field(default_factory=dict)
    """Whatever else the backend derives from `value`. Whoever writes `value` empties it."""

    @property
    def operand(self) -> Array:
        return self.value if self.rounded is None else self.rounded

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def nbytes(self) -> int:
        return self.value.nbytes + (0 if self.rounded is None or self.rounded is self.value else self.rounded.nbytes)


GROUP = 64
"""So many neighbours in a row of an `Int8Weight` share a scale."""


class Int8Weight(Weight):
    """A frozen matrix or stack. Each element is a code from -127 to 127 times its group's scale.

    `value` multiplies that out anew each time, so every kernel can read one; tuned kernels read the codes.
    """

    def __init__(self, codes: Array, scales: Array, shape: tuple[int, ...], dtype: DType) -> None:
        """codes are int8 [rows, groups, GROUP], with zeros past a row's end, and scales float32 [rows, groups]."""
        self.codes, self.scales, self._shape, self.dtype, self.layouts = codes, scales, shape, dtype, {}

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    @property
    def value(self) -> Array:
        return self.rows(slice(None)).reshape(self.shape)

    def rows(self, index: Any) -> Array:
        """Those rows, counted through the whole stack, in the activations' type."""
        products = self.codes[index].astype(FLOAT32) * self.scales[index][:, :, None]
        return products.reshape(len(products), -1)[:, : self.shape[-1]].astype(self.dtype, order="C")


class Slot(IntEnum):
    """Places in the four float32 numbers that a `Scale` keeps on the device."""

    SCALE = 0
    """A power of two. An element's value is its code times this."""
    AMAX = 1
    """The largest magnitude that was cast since the last update."""
    RECENT_AMAX = 2
    """The largest of recent steps, fading."""
    HEADROOM = 3
    """The scale is the least power of two that reaches RECENT_AMAX times this."""


@dataclass(frozen=True, eq=False)
class Scale:
    """The one scale of an FP8 tensor. It follows from earlier steps, so a kernel can write codes in its only pass."""

    slot: Array
    """float32 [len(Slot)], at a multiple of 16 bytes."""
    dtype: DType
    """E4M3 or E5M2."""


FLOAT8_MULTIPLE = 16
"""The rows of an FP8 operand are a multiple of this long."""


@dataclass(frozen=True)
class Float8:
    """A matrix in FP8. Tensor cores read both operands along the inner axis, so it is kept in both layouts."""

    codes: Array
    """The bits as int8 [rows, width]."""
    scale: Scale
    transposed: Array | None = None
    """int8 [width, rows], padded with zeros to FLOAT8_MULTIPLE."""

    @property
    def T(self) -> "Float8":
        return Float8(self.transposed, self.scale)


@dataclass(frozen=True)
class Lora:
    """An adapter's matrices. Each span (first column, width) of the layer's output has a *piece* of both."""

    a: Weight
    """[spans * rank, in]."""
    b: Weight
    """[rank, the spans' widths together]."""
    spans: tuple[tuple[int, int], ...]
    scale: float

    @property
    def rank(self) -> int:
        return len(self.b.value)

    @property
    def end(self) -> int:
        """The columns that the layer's output must have."""
        return max(start + width for start, width in self.spans)

    def pieces(self) -> Iterator[tuple[slice, slice, slice]]:
        """Each piece's rows of a, columns of b, and columns of the output."""
        left, rank = 0, self.rank
        for i, (start, width) in enumerate(self.spans):
            yield slice(i * rank, (i + 1) * rank), slice(left, left + width), slice(start, start + width)
            left += width


@dataclass(frozen=True)
class Heads:
    """The columns of a fused Q/K/V row: `n_heads` queries, then `n_kv_heads` keys, then as many values."""

    n_heads: int
    n_kv_heads: int
    head_dim: int
    window: int | None = None
    """A query sees this many positions, its own included; None is all earlier ones."""

    @property
    def group(self) -> int:
        """Query head h reads key and value head h // group."""
        return self.n_heads // self.n_kv_heads

    @property
    def q_width(self) -> int:
        return self.n_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.n_kv_heads * self.head_dim

    @property
    def width(self) -> int:
        return self.q_width + 2 * self.kv_width


@dataclass(frozen=True)
class NormRope:
    """The way from the Q/K/V projection to attention: a bias, an RMSNorm of each query and key head, and RoPE."""

    heads: Heads
    positions: Array
    table: Array
    bias: Array | None = None
    """Wide [width]."""
    gains: tuple[Array, Array] | None = None
    """Wide [head_dim], for queries and for keys. Without them there is no norm."""
    eps: float = 0.0


NormRopeGradients = tuple[Array | None, Array | None, Array | None]
"""Of the bias, the queries' gain and the keys' gain."""


@dataclass(frozen=True)
class Routing:
    """Each token's k experts. A *slot* is a row of the [tokens * k] list sorted by expert, then by token."""

    logits: Array
    """Wide [tokens, experts]."""
    experts: Array
    """int32 [tokens, k], most probable first."""
    slots: Array
    """int32 [tokens, k]: where each choice lies in the sorted list."""
    tokens: Array
    """int32 [slots]: the token of each slot."""
    offsets: Array
    """int32 [experts + 1]: expert e owns slots offsets[e] to offsets[e + 1], possibly none."""
    gates: Array
    """Wide [slots]."""
    renormalise: bool


@dataclass(frozen=True)
class RouterLoss:
    """The router's own losses, summed over the tokens whose target is not ignored.

    A sequence with n such tokens adds n * balance * experts * sum(f * P), where f is each expert's share of the
    sequence's assignments and P its mean probability. Each such token adds z * logsumexp(logits) ** 2.
    """

    targets: Array
    """int32 [tokens]."""
    seq_len: int
    balance: float
    z: float


SEEN, BANNED = 1, 2
"""An id's mark in a sequence, where it is not 0: it has appeared, or is never to be drawn."""


@dataclass(frozen=True)
class Sampling:
    """How a token is drawn. The steps apply in this order, and a cut keeps all that tie with the last one in."""

    repetition_penalty: float = 1.0
    """Divides the positive logits of the ids seen, and multiplies the others."""
    temperature: float = 0.8
    """0 always takes the most likely token, the lowest id among equals."""
    top_k: int | None = None
    top_p: float = 1.0
    """Keeps the fewest likeliest tokens that make up this share of those left."""
    min_p: float = 0.0
    """Keeps the tokens with at least this share of the likeliest one's probability."""

    def __post_init__(self) -> None:
        if not 0.001 <= number("repetition_penalty", self.repetition_penalty) <= 1000:
            raise ValueError(f"repetition_penalty must be from 0.001 to 1000, not {self.repetition_penalty!r}.")
        number("temperature", self.temperature, zero=True)
        if self.top_k is not None:
            whole_number("top_k", self.top_k)
        for name, share in (("top_p", self.top_p), ("min_p", self.min_p)):
            if number(name, share, zero=name == "min_p") > 1:
                raise ValueError(f"{name} must be at most 1, not {share!r}.")

    @property
    def sharpness(self) -> float:
        """One over the temperature, within float32's range. It is infinite where only the likeliest token is left."""
        greedy = self.temperature < 1e-30 or self.top_p < 1e-30
        return math.inf if greedy else max(1 / float(self.temperature), 1e-30)


@dataclass(frozen=True)
class Flat:
    """All trainable parameters end to end, so that clipping and the update are one pass each."""

    values: Array
    gradients: Array
    rounded: Array | None
    """What `Backend.rounded` gave for `values`."""
    n_decayed: int
    """Weight decay applies to this many leading elements."""
    first: int = 0
    """Where these elements start among all of the model's."""
    overwritten: bool = False
    """The next step overwrites the gradients of the decayed elements, so an update need not zero those."""

    @property
    def accumulated(self) -> Array:
        """The last of the gradients, which the next step adds to, and which an update must therefore zero."""
        return self.gradients[self.n_decayed :] if self.overwritten else self.gradients

    def part(self, start: int, stop: int) -> "Flat":
        at = slice(start, stop)
        values, rounded = self.values[at], None if self.rounded is None else self.rounded[at]
        n_decayed = min(max(self.n_decayed - start, 0), len(values))
        return Flat(values, self.gradients[at], rounded, n_decayed, self.first + start, self.overwritten)


@dataclass(frozen=True)
class Stack:
    """Row-major matrices of one shape, anywhere among the decayed elements of a Flat."""

    rows: int
    columns: int
    starts: tuple[int, ...]
    table: Array
    """The starts again, int64 on the device."""
    dtype: DType
    """That of the operands of their products."""

    @property
    def end(self) -> int:
        return max(self.starts) + self.rows * self.columns


class Control(IntEnum):
    """Places in the wide vector that the host sends with each step."""

    LEARNING_RATE = 0
    GRADIENT_SCALE = 1
    """One over the step's real targets: gradients arrive as sums."""


class Status(IntEnum):
    """Places in the wide vector that `clip_gradient` keeps from step to step."""

    NORM = 0
    """Of the scaled gradient, before clipping."""
    FACTOR = 1
    """What the update multiplies the gradient by: scale and clipping together."""
    UPDATES = 2
    """Updates made, this step's included."""
    SKIPPED = 3
    SKIPPED_IN_A_ROW = 4
    """Above zero exactly when this step's update is to be skipped."""

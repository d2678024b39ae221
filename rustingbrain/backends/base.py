"""The seam between models and hardware: every kernel's signature, shapes and meaning.

Activations are C-contiguous [rows, width] arrays, one row a token, sequence after sequence. A kernel's precision is
the type of the activations that it is given. *Wide* is float32, or float64 for float64 activations. Indices are int32
and were checked on the host. A backward kernel returns the gradient of its input and adds parameter gradients to the
wide arrays that it is handed; None there means frozen. No kernel changes an argument unless it says so.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from .collectives import Collectives, MpiCollectives
from .footprint import Footprint
from .operands import (
    FLOAT32,
    Array,
    DType,
    Flat,
    Float8,
    Heads,
    Int8Weight,
    Lora,
    NormRope,
    NormRopeGradients,
    RouterLoss,
    Routing,
    Sampling,
    Scale,
    Stack,
    Weight,
    accumulation_dtype,
)
from .overrides import can_overwrite, overwrites
from .quantizing import quantize

_ALWAYS_ACTIVE = nullcontext()


class BackendUnavailableError(RuntimeError):
    """A GPU backend cannot run on this machine. The message says why, and what to install."""

    def __init__(self, reason: str, advice: str | Callable[[], str] = "") -> None:
        super().__init__(reason, advice)
        self.reason = reason
        self._advice = advice

    @property
    def advice(self) -> str:
        return self._advice() if callable(self._advice) else self._advice

    def __str__(self) -> str:
        return f"No usable GPU: {self.reason}. {self.advice}".strip()


class Backend(ABC):
    """Memory and kernels for one device. Subclass a concrete backend to replace a kernel."""

    name: str
    xp: Any
    """The array module, NumPy or CuPy."""
    precisions: tuple[str, ...]
    best_precision: str = "float32"
    """What "auto" means for a language model."""
    footprint = Footprint()
    logits_bytes: int = 64 << 20
    """The vocabulary loss holds about this much of logits at a time."""
    micro_batch_tokens: int = 16384
    """`fit` cuts a larger batch into micro-batches: more at a time would take memory and gain no speed."""
    overwrites_gradients: bool = False
    """Whether a step's first micro-batch writes the matrices' gradients, which spares zeroing them and one read."""
    verify: bool = False
    """Whether each tuned kernel is compared with its portable twin on first use, and replaced if they disagree."""

    # Memory and execution

    @abstractmethod
    def describe(self) -> str:
        """The hardware and the kernel path, in one line."""

    @abstractmethod
    def asarray(self, host: Any, dtype: Any = None) -> Array:
        """A contiguous copy on the device."""

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray:
        """A copy on the host, in the same type. Waits for the device."""

    def borrow(self, host: np.ndarray, dtype: Any = None) -> Array:
        """`asarray` for an array that nobody will write, so it need not be a copy."""
        return self.asarray(host, dtype)

    def hand_over(self, array: Array) -> np.ndarray:
        """A wide `to_numpy` for an array that the caller is done with, so it need not be a copy."""
        return self.to_numpy(self.widen(array))

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.xp.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any = FLOAT32) -> Array:
        return self.xp.zeros(shape, dtype)

    def rounded(self, value: Array, dtype: DType) -> Array | None:
        """The narrow copy of master weights that products in `dtype` read, or None if they need none."""
        return None if value.dtype == dtype else value.astype(dtype)

    def quantized(self, host: np.ndarray, dtype: DType) -> Int8Weight:
        """A matrix or stack in 8 bits, for forward products in `dtype`. Every backend gives it the same values."""
        codes, scales = quantize(self.xp, self.borrow(host))
        return Int8Weight(codes, scales, host.shape, dtype)

    def active(self) -> AbstractContextManager[Any]:
        """Kernels and `xp` code run inside this, which selects the device. It nests."""
        return _ALWAYS_ACTIVE

    def synchronize(self) -> None:  # noqa: B027 (a device that computes as it is called has nothing to wait for)
        """Wait for all work sent so far."""

    def peak_memory(self) -> int | None:
        """The most bytes of device memory held since this backend was opened. None on the host."""
        return None

    def datasheet_flops(self, dtype: DType) -> float | None:
        """The maker's peak for dense products in `dtype`, in FLOP/s, if the hardware is one that we know."""
        return None

    def repeatable(self, step: Callable[..., None]) -> Callable[..., None]:
        """Wrap a function of device arrays as one of host arrays, whose shapes and types will never change.

        `step` must do the same work on each call, and leave its results in arrays that outlive it: a backend may
        record it once and replay the record, and may reuse its temporaries from call to call.
        """
        return lambda *host: step(*map(self.asarray, host))

    def connect(self, communicator: Any) -> Collectives:
        """Join the same backend in the other processes of an mpi4py communicator."""
        return MpiCollectives(communicator)

    def decoding(self, step: Callable[..., None], only_kernels: bool) -> Callable[..., None]:
        """`repeatable` for a forward pass of one token a sequence, while the weights stay as they are.

        `only_kernels` promises that the step computes nothing itself, not even with `xp`.
        """
        return self.repeatable(step)

    def transient(self, work: Callable[[], object]) -> None:
        """Run a forward pass that is to leave no derived copy of the weights behind."""
        work()

    def rehearse(self, kind: str, work: Callable[[], object], look_alikes: Sequence[Callable[[], object]] = ()) -> None:  # noqa: B027
        """With `verify`, compile and verify the kernels of a small, throwaway job, unless its `kind` has passed before.

        The kernels of `look_alikes` are only compiled. Each job builds its own arrays, and may run more than once.
        """

    def gives_way(self, kernel: str) -> bool:
        """Whether the tuned kernel of this name has failed `verify`, so that its portable twin runs instead."""
        return False

    # Copies and sums. They are kernels so that a tuned GPU step needs none of CuPy's own, which are slow to compile.

    def copy(self, source: Array, target: Array) -> None:
        """Overwrites target, which has source's shape and perhaps another floating-point type."""
        target[...] = source

    def cast(self, x: Array, dtype: DType) -> Array:
        """x itself, if it has that type."""
        return x.astype(dtype, copy=False)

    def add_to(self, total: Array, x: Array) -> None:
        """total += x, both wide."""
        total += x

    def sum(self, x: Array) -> Array:
        """Of a wide vector, as an array with no axes."""
        return x.sum()

    def take_rows(self, x: Array, rows: Array) -> Array:
        """x[rows], of any type."""
        return x.take(rows, 0)

    def put_rows(self, x: Array, rows: Array, n_rows: int) -> Array:
        """n_rows of zeros, but for x's rows at `rows`, which are distinct."""
        y = self.empty((n_rows, *x.shape[1:]), x.dtype)
        y.fill(0)
        y[rows] = x
        return y

    def split_packed(self, joined: Array, seq_len: int) -> tuple[Array, Array, Array, Array]:
        """Cuts int32 [batch, 3 * seq_len + n] into four flat arrays: ids, positions, reach and the rows to score.

        Those rows arrive counted within their sequence, and leave counted through the whole batch.
        """
        xp = self.xp
        ids, positions, reach = (joined[:, i * seq_len : (i + 1) * seq_len].copy().ravel() for i in range(3))
        first_rows = xp.arange(len(joined), dtype=np.int32)[:, None] * np.int32(seq_len)
        return ids, positions, reach, (joined[:, 3 * seq_len :] + first_rows).ravel()

    # Products

    @abstractmethod
    def matmul(self, a: Array, b: Array) -> Array:
        """Wide a @ b, for [..., m, k] and [..., k, n] with equal leading axes and any strides."""

    def add_matmul(self, a: Array, b: Array, out: Array) -> None:
        """out += a @ b, for matrices. out has their type or the accumulation type, and may be a slice of columns."""
        out[...] = self.widen(out) + self.matmul(a, b)

    @abstractmethod
    def dense(self, x: Array, weight: Weight, bias: Array | None = None, wide: bool = False) -> Array:
        """x [rows, in] @ weight.T + bias [out], in x's type or wide."""

    @abstractmethod
    def dense_backward(
        self, dy: Array, x: Array, weight: Weight, dweight: Array | None, dbias: Array | None, dx: Array | None
    ) -> None:
        """Overwrites dx, unless it is None. dy and dx have x's type."""

    @abstractmethod
    def lora(self, x: Array, adapter: Lora, y: Array) -> Array:
        """Returns hidden = scale * x @ a.T, in x's type, and adds each piece's hidden @ b to its span of y."""

    @abstractmethod
    def lora_backward(
        self, dy: Array, x: Array, hidden: Array, adapter: Lora, da: Array, db: Array, dx: Array | None
    ) -> None:
        """Adds to dx, unless it is None."""

    @abstractmethod
    def embedding(self, ids: Array, table: Weight, dtype: DType) -> Array:
        """The rows of table [vocab, width] at ids [rows]."""

    @abstractmethod
    def embedding_backward(self, dy: Array, ids: Array, dtable: Array) -> None: ...

    # Row by row

    @abstractmethod
    def add(self, a: Array, b: Array) -> Array:
        """a + b, of one shape and type."""

    @abstractmethod
    def rms_norm(self, x: Array, branch: Array | None, gain: Array, eps: float) -> tuple[Array, Array, Array]:
        """Returns total = x + branch (x itself without one), total * scale * gain, and scale.

        scale, wide [rows], is 1 / sqrt(mean(total ** 2) + eps), of total as it is stored.
        """

    @abstractmethod
    def rms_norm_backward(
        self, dy: Array, dtotal: Array | None, total: Array, scale: Array, gain: Array, dgain: Array | None
    ) -> Array:
        """The gradient of x, which is also that of branch. dtotal is what reached total from its other users."""

    @abstractmethod
    def swiglu(self, gate_up: Array, row_scale: Array | None = None) -> Array:
        """silu(gate) * up, for the two halves of [rows, 2 * hidden], times the wide row_scale [rows]."""

    @abstractmethod
    def swiglu_backward(self, dy: Array, gate_up: Array, row_scale: Array | None) -> tuple[Array, Array | None]:
        """The gradients of gate_up and row_scale."""

    @abstractmethod
    def activate(self, z: Array, name: str) -> Array:
        """One of ACTIVATIONS. "linear" returns z itself."""

    @abstractmethod
    def activate_backward(self, dy: Array, z: Array, y: Array, name: str) -> Array: ...

    @abstractmethod
    def dropout(self, x: Array, rate: float, key: Array, site: int, first_row: int) -> Array:
        """Zeroes a share `rate` of x and scales up the rest. It is its own backward.

        The mask is a hash of key (int32 [1]), site, first_row + row and column, the same on every backend.
        """

    # Attention

    @abstractmethod
    def rope(self, qkv: Array, positions: Array, table: Array, heads: Heads, inverse: bool = False) -> None:
        """Rotates queries and keys in place, pairing column i of a head with i + head_dim / 2.

        table, wide [positions, head_dim], has cosines and then sines. The inverse rotation is the backward.
        """

    @abstractmethod
    def attention(self, qkv: Array, heads: Heads, seq_len: int, reach: Array | None = None) -> tuple[Array, Array]:
        """Causal softmax(q k.T / sqrt(head_dim)) v, [rows, q_width].

        Also returns the scores' logsumexp, wide [batch, n_heads, seq_len], for the backward. reach, int32 [rows], is
        for heads without a window: a key is seen by its own row and by so many of those that follow in its sequence.
        """

    @abstractmethod
    def attention_backward(
        self, dy: Array, qkv: Array, y: Array, lse: Array, heads: Heads, seq_len: int, reach: Array | None = None
    ) -> Array: ...

    @abstractmethod
    def norm_rope(self, qkv: Array, op: NormRope, keep: bool) -> Array | None:
        """Adds the bias, normalises query and key heads and applies `rope`, all in place.

        With a norm and `keep`, it returns what the backward needs: the queries and keys as the norm got them.
        """

    @abstractmethod
    def norm_rope_backward(self, dqkv: Array, kept: Array | None, op: NormRope, gradients: NormRopeGradients) -> None:
        """Overwrites dqkv with the gradient of the input."""

    def append_kv(self, qkv: Array, positions: Array, table: Array, cache: Array, heads: Heads) -> None:
        """`rope` and then `store_kv`, for one row a sequence."""
        self.rope(qkv, positions, table, heads)
        self.store_kv(qkv, positions, cache, heads)

    @abstractmethod
    def store_kv(self, qkv: Array, positions: Array, cache: Array, heads: Heads) -> None:
        """Writes each row's keys and values to cache [batch, capacity, 2 * kv_width], at its position."""

    @abstractmethod
    def cached_attention(self, qkv: Array, positions: Array, cache: Array, heads: Heads) -> Array:
        """Attention for one row a sequence, over the cache up to its position. Later entries are finite junk."""

    @abstractmethod
    def sample(self, logits: Array, marks: Array, shares: Array, sampling: Sampling, tokens: Array) -> None:
        """Draws tokens, int32 [rows], from wide logits [rows, vocab], and marks them SEEN in marks, int8 like logits.

        A token is the first id at which the probabilities so far sum to more than the row's share, wide and below 1.
        It is -1 if the logit of an id that is not BANNED is not finite.
        """

    # Mixture of experts

    @abstractmethod
    def route(self, logits: Array, k: int, renormalise: bool) -> Routing:
        """Each token's k largest wide logits, ties to the lower index, gated by the softmax over all experts.

        Indices stay in range even for logits that are not finite.
        """

    @abstractmethod
    def route_backward(self, dgates: Array, routing: Routing, loss: RouterLoss | None, dtype: DType) -> Array:
        """The gradient of the logits in `dtype`, that of the router's own losses included."""

    @abstractmethod
    def expert_dense(self, x: Array, weight: Weight, routing: Routing) -> Array:
        """[slots, out]: each slot's token row of x, times its expert's weight.T."""

    @abstractmethod
    def expert_dense_backward(
        self, dy: Array, x: Array, weight: Weight, routing: Routing, dweight: Array | None
    ) -> Array: ...

    @abstractmethod
    def expert_combine(self, x: Array, weight: Weight, routing: Routing) -> Array:
        """[tokens, out]: each row of x [slots, in] times its expert's weight.T, summed by token. No gate is applied."""

    @abstractmethod
    def expert_combine_backward(
        self, dy: Array, x: Array, weight: Weight, routing: Routing, dweight: Array | None
    ) -> Array: ...

    # Loss

    @abstractmethod
    def cross_entropy(self, logits: Array, targets: Array, losses: Array, gradient: bool) -> None:
        """Writes each row's loss to the wide losses [rows] and, if asked, their gradient over the logits.

        Both are zero for an ignored target.
        """

    @abstractmethod
    def row_loss(self, name: str, x: Array, targets: Array, weights: Array | None, losses: Array) -> Array:
        """Writes one of LOSSES, times weights [rows], to losses [rows]. Returns the gradient of their sum, in x's type.

        targets are wide and shaped like x. "mse" compares x itself; the cross-entropies take x as logits. "mse" and
        "binary_cross_entropy" are means over the columns.
        """

    @can_overwrite
    def vocabulary_loss(
        self,
        x: Array,
        head: Weight,
        targets: Array,
        losses: Array,
        dhead: Array | None,
        dx: Array | None,
        overwrite: bool = False,
    ) -> None:
        """Cross-entropy of x @ head.T, forward and (unless dx is None) backward, a chunk of rows at a time."""
        rows = len(x)
        n_chunks = -(-rows * head.shape[0] * x.dtype.itemsize // self.logits_bytes)
        size = -(-rows // (n_chunks * self._row_multiple)) * self._row_multiple
        for start in range(0, rows, size):
            chunk = slice(start, start + size)
            dx_chunk = None if dx is None else dx[chunk]
            self._loss_chunk(x[chunk], head, targets[chunk], losses[chunk], dhead, dx_chunk, overwrite and start == 0)

    _row_multiple = 1
    """Of the rows in such a chunk."""

    def _loss_chunk(
        self,
        x: Array,
        head: Weight,
        targets: Array,
        losses: Array,
        dhead: Array | None,
        dx: Array | None,
        overwrite: bool,
    ) -> None:
        logits = self.dense(x, head)
        self.cross_entropy(logits, targets, losses, dx is not None)
        if dx is None:
            return
        options = {"overwrite": True} if overwrite and overwrites(self.dense_backward) else {}
        if overwrite and not options and dhead is not None:
            dhead.fill(0)
        self.dense_backward(logits, x, head, dhead, None, dx, **options)

    # FP8. A value is rounded to bfloat16, divided by the scale, and rounded to the nearest finite code; NaN stays NaN.
    # Each kernel that writes codes also raises the AMAX of their scale.

    @abstractmethod
    def to_float8(self, x: Array, scale: Scale) -> Float8: ...

    @abstractmethod
    def from_float8(self, x: Float8, dtype: DType) -> Array: ...

    @abstractmethod
    def float8_matmul(self, a: Float8, b: Float8, out: Array, add: bool) -> None:
        """out = a @ b.T, plus what it held if `add`. b is E4M3, and out is wide or bfloat16."""

    @abstractmethod
    def update_scales(self, slots: Array) -> None:
        """For float32 [n, len(Slot)]: sets each SCALE for the next step, and resets AMAX."""

    # The kernels that make a matmul's operand, with that result in FP8. A tuned backend spares it the second pass.

    def rms_norm_float8(
        self, x: Array, branch: Array | None, gain: Array, eps: float, float8: Scale
    ) -> tuple[Array, Float8, Array]:
        total, y, scale = self.rms_norm(x, branch, gain, eps)
        return total, self.to_float8(y, float8), scale

    def rms_norm_backward_float8(
        self,
        dy: Array,
        dtotal: Array | None,
        total: Array,
        scale: Array,
        gain: Array,
        dgain: Array | None,
        float8: Scale,
    ) -> tuple[Array, Float8]:
        """The gradient twice: as it is for x, and in FP8 for branch."""
        dx = self.rms_norm_backward(dy, dtotal, total, scale, gain, dgain)
        return dx, self.to_float8(dx, float8)

    def swiglu_float8(self, gate_up: Array, float8: Scale) -> Float8:
        return self.to_float8(self.swiglu(gate_up), float8)

    def swiglu_backward_float8(self, dy: Array, gate_up: Array, float8: Scale) -> Float8:
        return self.to_float8(self.swiglu_backward(dy, gate_up, None)[0], float8)

    def norm_rope_backward_float8(
        self, dqkv: Array, kept: Array | None, op: NormRope, gradients: NormRopeGradients, float8: Scale
    ) -> Float8:
        """It leaves dqkv as it is."""
        dqkv = dqkv.copy()
        self.norm_rope_backward(dqkv, kept, op, gradients)
        return self.to_float8(dqkv, float8)

    # Update. Each one leaves flat.accumulated zero and flat.rounded current, and changes nothing else if skipped.
    # Moments are wide or bfloat16. The latter are rounded up or down by a hash of the number of updates and of the
    # element's place, the same on every backend, so that changes below half a unit in the last place add up on average.

    @abstractmethod
    def clip_gradient(self, gradients: Array, controls: Array, status: Array, max_norm: float) -> None:
        """Takes the gradient's norm and updates `status`. A norm that is not finite skips the update."""

    @abstractmethod
    def sgd(
        self, flat: Flat, velocity: Array | None, controls: Array, status: Array, momentum: float, decay: float
    ) -> None:
        """velocity = momentum * velocity + gradient; value -= lr * (velocity + decay * value)."""

    @abstractmethod
    def adamw(
        self,
        flat: Flat,
        moments: tuple[Array, Array],
        controls: Array,
        status: Array,
        betas: tuple[float, float],
        eps: float,
        decay: float,
    ) -> None:
        """Adam with bias correction and decoupled weight decay."""

    @abstractmethod
    def muon(
        self, flat: Flat, mean: Array, stack: Stack, controls: Array, status: Array, momentum: float, decay: float
    ) -> None:
        """For the stack's matrices alone: each moves along its Nesterov momentum, orthogonalised by Newton-Schulz."""

    @abstractmethod
    def update_bytes(self, size: int, stacks: Collection[tuple[int, int, int]], dtype: DType) -> int:
        """The scratch of an update of `size` elements, by Muon if they lie in stacks (count, rows, columns)."""

    def widen(self, x: Array) -> Array:
        return x.astype(accumulation_dtype(x.dtype), copy=False)

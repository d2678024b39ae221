"""The seam between models and hardware: memory, execution, and the list of all kernels.

Activations are C-contiguous [rows, width] arrays, one row a token, sequence after sequence. A kernel's precision is
the type of the activations that it is given. *Wide* is float32, or float64 for float64 activations. Indices are int32.
A backward kernel returns the gradient of its input and adds parameter gradients to the wide arrays that it is
handed; None there means frozen. No kernel changes an argument unless it says so.
Operands that do not fit raise ValueError: signatures.py has each kernel's shapes and types.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from .collectives import Collectives, MpiCollectives
from .footprint import Footprint
from .operands import (
    FLOAT32,
    Array,
    DType,
    Float8,
    Heads,
    Int8Weight,
    NormRope,
    NormRopeGradients,
    Scale,
    Weight,
    accumulation_dtype,
)
from .overrides import can_overwrite, overwrites
from .portable import attention as attention_kernels
from .portable import dense as dense_kernels
from .portable import elementwise, experts, float8, loss, norm, routing, sampling, update
from .portable import lora as lora_kernels
from .portable import rope as rope_kernels
from .quantizing import quantize
from .signatures import check_operands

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
    array_type: type
    runs_ahead = False
    """Whether the host is now queueing work for a device, so that reading an array would make it wait."""
    capturing = False
    """Whether work is now recorded and not run, so that no array can be read."""
    precisions: tuple[str, ...] = ("float32", "bfloat16", "float8", "float64")
    best_precision: str = "float32"
    """What "auto" means for a language model."""
    footprint = Footprint()
    logits_bytes: int = 64 << 20
    """The vocabulary loss holds about this much of logits at a time."""
    micro_batch_tokens: int = 16384
    """`fit` cuts a larger batch into micro-batches: more at a time would take memory and gain no speed."""
    overwrites_gradients: bool = False
    """Whether a step's first micro-batch writes the matrices' gradients, which spares zeroing them and one read."""
    widens_weights: bool = True
    """Whether float32 matmuls can read weights that are held in bfloat16."""
    verify: bool = False
    """Whether each tuned kernel is compared with its portable twin on first use, and replaced if they disagree."""

    # Memory and execution

    @abstractmethod
    def describe(self) -> str:
        """The hardware and the kernel path, in one line."""

    @property
    def home(self) -> str:
        """Backends for which this is equal can run each other's weights."""
        return self.name

    @abstractmethod
    def asarray(self, host: Any, dtype: Any = None) -> Array:
        """A contiguous copy on the device."""

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray:
        """A copy on the host, in the same type. Waits for the device."""

    def borrow(self, host: np.ndarray, dtype: Any = None) -> Array:
        """`asarray` for an array that nobody will write, so it need not be a copy."""
        return self.asarray(host, dtype)

    def constant(self, host: np.ndarray, dtype: Any) -> Array:
        """`borrow` that also works inside a `repeatable` step, for values that are the same in every call."""
        return self.borrow(host, dtype)

    def retain(self, *objects: object) -> None:  # noqa: B027
        """Keep another backend's arrays alive as long as the step that is being captured, if any."""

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

    def as_weight(self, matrix: Array, dtype: DType) -> Weight:
        """A matrix or stack as the operand of matmuls in `dtype`."""
        if matrix.dtype == dtype:
            return Weight(matrix, matrix if dtype.itemsize == 2 else None)
        value = matrix.astype(accumulation_dtype(dtype), copy=False)
        return Weight(value, self.rounded(value, dtype))

    def portable(self) -> "Backend":
        """The portable kernels on the same memory, which also compute in float64."""
        return self

    def quantized(self, host: np.ndarray, dtype: DType) -> Int8Weight:
        """A matrix or stack in 8 bits, for matmuls in `dtype`. Every backend gives it the same values."""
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

    def expect_single_calls(self) -> None:  # noqa: B027
        """Its kernels will be called outside any step, so it may keep some freed memory for the next call."""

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

    def copy_columns(self, source: Array, target: Array, first: int = 0) -> None:
        """Copies between the narrower of two matrices and the other's columns from `first` on. One row is repeated."""
        if source.shape[1] <= target.shape[1]:
            target[:, first : first + source.shape[1]] = source
        else:
            target[...] = source[:, first : first + target.shape[1]]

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

    # The kernels that a backend may tune. Each portable function documents its kernel, and is its specification.

    matmul = dense_kernels.matmul
    dense = dense_kernels.dense
    dense_backward = dense_kernels.dense_backward
    embedding = dense_kernels.embedding
    embedding_backward = dense_kernels.embedding_backward

    lora = lora_kernels.lora
    lora_backward = lora_kernels.lora_backward

    add = elementwise.add
    activate = elementwise.activate
    activate_backward = elementwise.activate_backward
    swiglu = elementwise.swiglu
    swiglu_backward = elementwise.swiglu_backward
    dropout = elementwise.dropout

    rms_norm = norm.rms_norm
    rms_norm_backward = norm.rms_norm_backward

    rope = rope_kernels.rope
    norm_rope = rope_kernels.norm_rope
    norm_rope_backward = rope_kernels.norm_rope_backward
    store_kv = rope_kernels.store_kv

    attention = attention_kernels.attention
    attention_backward = attention_kernels.attention_backward
    cached_attention = attention_kernels.cached_attention

    route = routing.route
    route_backward = routing.route_backward

    expert_dense = experts.expert_dense
    expert_dense_backward = experts.expert_dense_backward
    expert_combine = experts.expert_combine
    expert_combine_backward = experts.expert_combine_backward

    cross_entropy = loss.cross_entropy
    row_loss = loss.row_loss

    sample = sampling.sample

    to_float8 = float8.to_float8
    from_float8 = float8.from_float8
    float8_matmul = float8.float8_matmul
    update_scales = float8.update_scales

    clip_gradient = update.clip_gradient
    sgd = update.sgd
    adamw = update.adamw
    muon = update.muon
    round_into = update.round_into
    update_bytes = update.update_bytes

    @cached_property
    def float8_tables(self) -> dict[DType, list[Array]]:
        """Copied to the device on first use."""
        return {}

    # Kernels made of other kernels. A tuned backend may fuse them.

    def add_matmul(self, a: Array, b: Array, out: Array) -> None:
        """out += a @ b, for matrices. out has their type or the accumulation type, and may be a slice of columns."""
        out[...] = self.widen(out) + self.matmul(a, b)

    def swiglu_apart(self, gate: Array, up: Array) -> Array:
        """`swiglu` of two separate halves."""
        return self.swiglu(self.xp.concatenate([gate, up], axis=1))

    def swiglu_apart_backward(self, dy: Array, gate: Array, up: Array) -> tuple[Array, Array]:
        both, n = self.swiglu_backward(dy, self.xp.concatenate([gate, up], axis=1), None)[0], gate.shape[1]
        return both[:, :n].copy(), both[:, n:].copy()

    def rotated(self, x: Array, positions: Array, table: Array, heads: Heads, inverse: bool = False) -> Array:
        """`rope` of a copy, for heads that are all queries."""
        y = x.copy()
        self.rope(y, positions, table, heads, inverse)
        return y

    def append_kv(self, qkv: Array, positions: Array, table: Array, cache: Array, heads: Heads) -> None:
        """`rope` and then `store_kv`, for one row a sequence."""
        self.rope(qkv, positions, table, heads)
        self.store_kv(qkv, positions, cache, heads)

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

    def widen(self, x: Array) -> Array:
        return x.astype(accumulation_dtype(x.dtype), copy=False)


class NumpyMemory(Backend):
    """What all backends on the host's memory share."""

    xp = np
    array_type = np.ndarray

    def portable(self) -> Backend:
        return _NUMPY

    def asarray(self, host: Any, dtype: Any = None) -> Array:
        return np.array(host, dtype, order="C")

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.array(array)


@check_operands
class NumpyBackend(NumpyMemory):
    name = "numpy"

    def describe(self) -> str:
        return f"portable kernels on NumPy {np.__version__}"


_NUMPY = NumpyBackend()

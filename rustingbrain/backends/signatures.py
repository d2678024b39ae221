"""What each kernel takes, and the check that stands before it. Kernels themselves trust their operands.

A signature lists the operands as `name: kind[sizes]`, and then any bounds. A size is a product of numbers, of other
arguments such as `heads.width`, and of names that take their value where they first appear. The kinds are:

    compute       the activations' type, which the backend must have, and which all such operands share
    wide          its accumulation type
    float, any    any floating-point type, or any type
    weight        a `Weight`, or an array to make one of
    int32<n       indices from 0 to below n. `target<n` also allows IGNORED

`out` marks an array that the kernel writes. An operand that is None is not checked.
"""

import inspect
import operator
import re
import threading
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

import numpy as np

from .operands import BFLOAT16, FLOAT32, FLOAT64, IGNORED, Int8Weight, Weight, accumulation_dtype

_X, _DY = "x: compute[rows, n_in]", "dy: compute[rows, n_out]"
_QKV = "qkv: compute[rows, heads.width]; heads.head_dim: 2*half; 1 <= heads.n_kv_heads"
_QKV += "; heads.n_heads: heads.n_kv_heads*group; 1 <= heads.window"
_SEQUENCES = "rows: batch*seq_len; reach: int32<seq_len[rows]"
_ROPE = "qkv: out compute[rows, heads.width]; heads.head_dim: 2*half; table: wide[length, heads.head_dim]"
_ROPE += "; positions: int32<length[rows]"
_CACHE = "cache: out compute[batch, capacity, 2*heads.kv_width]; positions: int32<capacity[rows]"
_NORM_ROPE = "op.heads.head_dim: 2*half; op.table: wide[length, op.heads.head_dim]; op.positions: int32<length[rows]"
_NORM_ROPE += "; op.bias: wide[op.heads.width]; op.gains.0: wide[2*half]; op.gains.1: wide[2*half]"
_NORM_ROPE_BACKWARD = f"""dqkv: out compute[rows, op.heads.width]; {_NORM_ROPE};
    kept: compute[rows, op.heads.q_width+op.heads.kv_width]; gradients.0: out wide[op.heads.width];
    gradients.1: out wide[2*half]; gradients.2: out wide[2*half]"""
_NORM = "x: compute[rows, n]; branch: compute[rows, n]; gain: wide[n]"
_NORM_BACKWARD = """dy: compute[rows, n]; dtotal: compute[rows, n]; total: compute[rows, n]; scale: wide[rows];
    gain: wide[n]; dgain: out wide[n]"""
_SWIGLU = "gate_up: compute[rows, 2*hidden]"
_LORA = "adapter.b: weight[rank, n]; adapter.a: weight[spans*rank, n_in]; adapter.end <= n_out"
_ROUTING = """routing.slots: int32<slots[tokens, k]; routing.tokens: int32<tokens[slots]; slots: tokens*k;
    routing.offsets: int32<slots+1[experts+1]"""
_EXPERTS = f"weight: weight[experts, n_out, n_in]; {_ROUTING}"
_DEXPERTS = f"{_EXPERTS}; dweight: out wide[experts, n_out, n_in]"
_UPDATE = """flat.values: out float[n]; flat.gradients: out float[n]; flat.rounded: out float[n]; flat.n_decayed <= n;
    controls: float[2]; status: float[5]"""

SIGNATURES = {
    "copy": "source: float[...]; target: out float[...]",
    "copy_columns": "source: float[rows, n]; target: out float[n_rows, width]; 0 <= first",
    "sum": "x: float[n]",
    "add_to": "total: out float[...]; x: float[...]",
    "take_rows": "x: any[n, ...]; rows: int32<n[taken]",
    "put_rows": "x: any[n, ...]; rows: int32<n_rows[n]",
    "dense": f"{_X}; weight: weight[n_out, n_in]; bias: wide[n_out]",
    "dense_backward": f"""{_DY}; {_X}; weight: weight[n_out, n_in]; dweight: out wide[n_out, n_in];
        dbias: out wide[n_out]; dx: out compute[rows, n_in]""",
    "embedding": "table: weight[vocab, width]; ids: int32<vocab[rows]",
    "embedding_backward": "dy: compute[rows, width]; dtable: out wide[vocab, width]; ids: int32<vocab[rows]",
    "lora": f"{_X}; y: out float[rows, n_out]; {_LORA}",
    "lora_backward": f"""{_DY}; {_X}; {_LORA}; hidden: compute[rows, spans*rank]; da: out wide[spans*rank, n_in];
        db: out wide[rank, n]; dx: out compute[rows, n_in]""",
    "add": "a: compute[rows, ...]; b: compute[rows, ...]",
    "activate": "z: compute[rows, n]",
    "activate_backward": "dy: compute[rows, n]; z: compute[rows, n]; y: compute[rows, n]",
    "swiglu": f"{_SWIGLU}; row_scale: wide[rows]",
    "swiglu_backward": f"{_SWIGLU}; dy: compute[rows, hidden]; row_scale: wide[rows]",
    "swiglu_apart": "gate: compute[rows, n]; up: compute[rows, n]",
    "swiglu_apart_backward": "dy: compute[rows, n]; gate: compute[rows, n]; up: compute[rows, n]",
    "dropout": "x: compute[rows, n]; key: int32[1]",
    "rms_norm": _NORM,
    "rms_norm_backward": _NORM_BACKWARD,
    "rope": _ROPE,
    "rotated": _ROPE.replace("qkv: out", "x:") + "; heads.n_kv_heads <= 0",
    "norm_rope": f"qkv: out compute[rows, op.heads.width]; {_NORM_ROPE}",
    "norm_rope_backward": _NORM_ROPE_BACKWARD,
    "store_kv": f"{_QKV}; {_CACHE}; rows: batch*seq_len",
    "append_kv": f"{_ROPE}; {_CACHE}; rows: batch",
    "attention": f"{_QKV}; {_SEQUENCES}",
    "attention_backward": f"""{_QKV}; {_SEQUENCES}; dy: compute[rows, heads.q_width]; y: compute[rows, heads.q_width];
        lse: wide[batch, heads.n_heads, seq_len]""",
    "cached_attention": f"{_QKV}; {_CACHE}; rows: batch",
    "route": "logits: compute[tokens, experts]; logits: wide[tokens, experts]; 1 <= k; k <= experts",
    "route_backward": f"""routing.logits: compute[tokens, experts]; {_ROUTING}; dgates: wide[slots];
        loss.targets: int32[tokens]; tokens: loss.seq_len*batch""",
    "expert_dense": f"x: compute[tokens, n_in]; {_EXPERTS}",
    "expert_dense_backward": f"dy: compute[slots, n_out]; x: compute[tokens, n_in]; {_DEXPERTS}",
    "expert_combine": f"x: compute[slots, n_in]; {_EXPERTS}",
    "expert_combine_backward": f"dy: compute[tokens, n_out]; x: compute[slots, n_in]; {_DEXPERTS}",
    "cross_entropy": "logits: compute[rows, vocab]; targets: target<vocab[rows]; losses: out wide[rows]",
    "row_loss": "x: compute[rows, n]; targets: wide[rows, n]; weights: wide[rows]; losses: out wide[rows]",
    "vocabulary_loss": f"""{_X}; head: weight[vocab, n_in]; targets: target<vocab[rows]; losses: out wide[rows];
        dhead: out wide[vocab, n_in]; dx: out compute[rows, n_in]""",
    "sample": """logits: compute[rows, n]; logits: wide[rows, n]; marks: out int8[rows, n]; shares: wide[rows];
        tokens: out int32[rows]""",
    "to_float8": "x: compute[rows, n]; scale.slot: float32[4]",
    "float8_matmul": "a.codes: int8[rows, n_in]; b.codes: int8[n_out, n_in]; out: out float[rows, n_out]",
    "update_scales": "slots: out float32[n, 4]",
    "rms_norm_float8": _NORM,
    "rms_norm_backward_float8": _NORM_BACKWARD,
    "swiglu_float8": _SWIGLU,
    "swiglu_backward_float8": f"{_SWIGLU}; dy: compute[rows, hidden]",
    "norm_rope_backward_float8": _NORM_ROPE_BACKWARD,
    "round_into": "source: float32[n]; target: out bfloat16[n]; status: float[5]",
    "clip_gradient": "gradients: out float[n]; controls: float[2]; status: out float[5]",
    "sgd": f"{_UPDATE}; velocity: out float[n]",
    "adamw": f"{_UPDATE}; moments.0: out float[n]; moments.1: out float[n]",
    "muon": f"{_UPDATE}; mean: out float[n]; stack.end <= n",
}

_OPERAND = re.compile(r"([\w.]+): (out )?(\w+)(?:<([\w+]+))?\[(.*)\]")
_FLOATS = BFLOAT16, FLOAT32, FLOAT64
_PARAMETERS: dict[str, list[str]] = {}
_FITTED: dict[object, list[tuple[str, bool, int]]] = {}
MAX_FITTED = 4096


class _Trust(threading.local):
    """`with trusted:` skips the checks in this thread, around code whose operands are known to fit."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


trusted = _Trust()


def checked_once(step: Callable[..., None]) -> Callable[..., None]:
    """For a step that gives its kernels the same shapes each time."""
    passed = False

    def run(*arguments: Any) -> None:
        nonlocal passed
        if passed:
            with trusted:
                step(*arguments)
        else:
            step(*arguments)
            passed = True

    return run


def check_operands[Table: type](backend_class: Table) -> Table:
    """Puts the check before each of the class's kernels."""
    for name in SIGNATURES:
        if not hasattr(kernel := getattr(backend_class, name), "checks"):
            setattr(backend_class, name, _checked(name, kernel))
    return backend_class


def _checked(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    names = _PARAMETERS[name] = list(inspect.signature(kernel).parameters)[1:]

    @wraps(kernel)
    def check_and_run(backend: Any, *arguments: Any, **keywords: Any) -> Any:
        if trusted.depth or len(arguments) > len(names):
            return kernel(backend, *arguments, **keywords)
        call = _Call(backend, name, dict(zip(names, arguments, strict=False)) | keywords)
        with backend.active(), trusted:
            call.check()
            positional = [call.given.pop(name) for name in names[: len(arguments)]]
            return kernel(backend, *positional, **call.given)

    check_and_run.checks = check_and_run, kernel  # type: ignore[attr-defined]
    return check_and_run


@cache
def _clauses(kernel: str) -> list[tuple[str, Any]]:
    clauses = [clause.strip() for clause in SIGNATURES[kernel].split(";")]
    return [(clause, found and found.groups()) for clause in clauses for found in [_OPERAND.fullmatch(clause)]]


@cache
def _paths(kernel: str) -> list[str]:
    """Every word of the signature that may be an argument."""
    words = re.findall(r"\b[a-z][\w.]*", SIGNATURES[kernel])
    return [word for word in dict.fromkeys(words) if word.partition(".")[0] in _PARAMETERS[kernel]]


class _Call:
    """Matches one call's arguments with its kernel's signature."""

    def __init__(self, backend: Any, kernel: str, given: dict[str, Any]) -> None:
        self.backend, self.kernel, self.given = backend, kernel, given
        self.reads_indices = not backend.runs_ahead
        self.sizes: dict[str, Any] = {}
        self.compute: Any = None

    def check(self) -> None:
        """Matching takes longer than a small kernel, so the calls that fitted are remembered."""
        key = (self.kernel, self.backend.precisions, self.backend.array_type, *map(self._facts, _paths(self.kernel)))
        if (indices := _FITTED.get(key)) is None:
            given, indices = list(self.given.values()), self._match()
            if all(map(operator.is_, given, self.given.values())):  # no Weight had to be made
                if len(_FITTED) >= MAX_FITTED:
                    _FITTED.clear()
                _FITTED[key] = indices
        for path, ignorable, bound in indices if self.reads_indices else ():
            if wrong := first_out_of_range(self.backend.to_numpy(self._argument(path)), bound, ignorable):
                raise self._misfit(f"{path} must be from 0 to {bound - 1}, but {path}{wrong}")

    def _facts(self, path: str) -> object:
        """All that the match can depend on."""
        x = self._argument(path)
        if isinstance(x, Int8Weight):
            return type(x.codes), x.shape
        array = x.value if isinstance(x, Weight) else x
        if not isinstance(array, self.backend.array_type):
            return x if isinstance(x, (int, np.integer)) else type(x)
        return type(x), array.shape, array.dtype, array.flags.c_contiguous, getattr(array.flags, "writeable", True)

    def _match(self) -> list[tuple[str, bool, int]]:
        """Returns each array of indices, whether it may hold IGNORED, and its bound."""
        bounded: list[Any] = []
        for clause, operand in _clauses(self.kernel):
            if operand:
                bounded += self._check_operand(*operand)
            elif " <= " in clause:
                low, high = map(self._value, clause.split(" <= "))
                if low is not None and high is not None and not low <= high:
                    raise self._misfit(f"{clause} must hold, but they are {low} and {high}")
            else:
                total, factors = clause.split(": ")
                if not self._solve(factors, self._value(total)):
                    raise self._misfit(f"{total} ({self._value(total)}) must be {factors}")
        return [(path, kind == "target", self._value(bound)) for path, kind, bound in bounded]

    def _check_operand(self, path: str, out: str, kind: str, bound: str, sizes: str) -> Iterator[Any]:
        if (x := self._argument(path)) is None:
            return
        if kind == "weight" and isinstance(x, self.backend.array_type) and x.dtype in _FLOATS and path in self.given:
            x = self.given[path] = self.backend.as_weight(x, x.dtype if self.compute is None else self.compute)
        array = x.codes if isinstance(x, Int8Weight) else x.value if kind == "weight" and isinstance(x, Weight) else x
        if not isinstance(array, self.backend.array_type):
            raise self._misfit(f"{path} must be one of this backend's arrays, not a {type(x).__name__}")
        if not self._has_shape(x.shape, sizes.split(", ")):
            raise self._misfit(f"{path} must have the shape [{sizes}], with no size of 0")
        if not array.flags.c_contiguous or (out and not getattr(array.flags, "writeable", True)):
            raise self._misfit(f"{path} must be C-contiguous{' and writable' if out else ''}")
        if not isinstance(x, Int8Weight) and (allowed := self._types(kind, array.dtype)) and array.dtype not in allowed:
            raise self._misfit(f"{path} must be {' or '.join(dtype.name for dtype in allowed)}, not {array.dtype}")
        if bound:
            yield path, kind, bound

    def _types(self, kind: str, dtype: Any) -> list[Any]:
        floats = [each for each in _FLOATS if each.name in self.backend.precisions or each == BFLOAT16]
        if kind == "compute" and self.compute is None and dtype in floats:
            self.compute = dtype
        if kind in ("compute", "wide") and self.compute is not None:
            return [self.compute if kind == "compute" else accumulation_dtype(self.compute)]
        if kind in ("compute", "float", "weight"):
            return floats
        return [] if kind == "any" else [np.dtype("int32" if kind == "target" else kind)]

    def _has_shape(self, shape: tuple[int, ...], sizes: list[str]) -> bool:
        if sizes[-1] == "...":
            sizes, rest = sizes[:-1], shape[len(sizes) - 1 :]
            if self.sizes.setdefault("...", rest) != rest or 0 in rest:
                return False
            shape = shape[: len(sizes)]
        return len(shape) == len(sizes) and all(map(self._solve, sizes, shape))

    def _solve(self, size: str, total: int) -> bool:
        """Whether the size can be `total`. If it has a name that is still unknown, that gets its value."""
        if (value := self._value(size)) is not None:
            return value == total
        factors, _, extra = size.partition("+")
        total -= int(extra or 0)
        unknown = [factor for factor in factors.split("*") if self._value(factor) is None]
        for factor in (self._value(factor) for factor in factors.split("*") if factor not in unknown):
            total = total // factor if factor > 0 and total % factor == 0 else 0
        if len(unknown) == 1:
            self.sizes[unknown[0]] = total
        return total > 0

    def _value(self, size: str) -> Any:
        """None while it is unknown."""
        for sign, combine in (("+", int.__add__), ("*", int.__mul__)):
            if sign in size:
                left, right = map(self._value, size.split(sign, 1))
                return None if left is None or right is None else combine(int(left), int(right))
        if size.isdecimal():
            return int(size)
        return self.sizes[size] if size in self.sizes else self._argument(size)

    def _argument(self, path: str) -> Any:
        if "." not in path:
            return self.given.get(path)
        first, *steps = path.split(".")
        value = self.given.get(first)
        for step in steps:
            if value is not None:
                value = value[int(step)] if step.isdecimal() else getattr(value, step)
        return value

    def _misfit(self, problem: str) -> ValueError:
        operands = {path: self._argument(path) for path in _paths(self.kernel)}
        shapes = ", ".join(f"{path} {x.shape}" for path, x in operands.items() if hasattr(x, "shape"))
        return ValueError(
            f"The kernel {self.kernel} of the backend {self.backend.name} was given {shapes or 'operands'}: {problem}. "
            "The functions of rustingbrain.ops take any axes, strides and types."
        )


def first_out_of_range(indices: np.ndarray, size: int, ignorable: bool) -> str:
    """Such as "[0, 3] is 70", or "" if all are from 0 to below `size`, or IGNORED where that is allowed."""
    if indices.size <= 16 and all(0 <= i < size for i in indices.ravel().tolist()):  # sooner than one NumPy call
        return ""
    wrong = (indices < 0) | (indices >= size)
    if ignorable:
        wrong &= indices != IGNORED
    if not wrong.any():
        return ""
    place = np.argwhere(wrong)[0].tolist()
    return f"{place} is {indices[tuple(place)]}"

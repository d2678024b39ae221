"""cuDNN's attention, a candidate beside our own. Strides let it read and write the fused qkv rows in place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..operands import BFLOAT16, FLOAT32, Array, DType, Heads
from .device import Device
from .tuner import UnsupportedError

SEQ_MULTIPLE = 128
"""Each shape needs a plan, which is slow to build. Training lengths are round, and prompts seldom are."""
MAX_HEAD_DIM = 128
QUERY_AXIS, KEY_AXIS = 2, 3
"""Of the scores."""
FAULTY_FRONTENDS = ("1.23.", "1.24.", "1.25.", "1.26.")
RESHAPE_MODE_SINCE = 92200
"""Those frontends set a reshape mode in every backward graph, without asking whether the library knows of one."""


class Problem(NamedTuple):
    """All that a plan depends on."""

    heads: Heads
    batch: int
    seq_len: int
    packed: bool
    backward: bool


class Plan(NamedTuple):
    graph: Any
    tensors: dict[str, Any]
    """The graph's inputs and outputs, by the names that cuDNN's manual gives them."""


class CudnnAttention:
    def __init__(self, device: Device, cudnn: Any, handle: Any) -> None:
        self._device = device
        self._cudnn = cudnn
        self._handle = handle
        self._plans: dict[Problem, Plan] = {}
        number = cudnn.backend_version()
        self.version = f"{number // 10000}.{number // 100 % 100}.{number % 100} (frontend {cudnn.__version__})"

    def supports(self, dtype: DType, heads: Heads, seq_len: int) -> bool:
        head_fits = heads.head_dim <= MAX_HEAD_DIM and heads.head_dim % 8 == 0
        return dtype == BFLOAT16 and head_fits and seq_len % SEQ_MULTIPLE == 0

    def forward(self, qkv: Array, heads: Heads, seq_len: int, reach: Array | None = None) -> tuple[Array, Array]:
        batch = len(qkv) // seq_len
        y = self._device.xp.empty((len(qkv), heads.q_width), BFLOAT16)
        lse = self._device.xp.empty((batch, heads.n_heads, seq_len), FLOAT32)
        q, k, v = _split(qkv, heads)
        problem = Problem(heads, batch, seq_len, packed=reach is not None, backward=False)
        self._execute(problem, q=q, k=k, v=v, o=y, stats=lse, reach=reach)
        return y, lse

    def backward(
        self, dy: Array, qkv: Array, y: Array, lse: Array, heads: Heads, seq_len: int, reach: Array | None = None
    ) -> Array:
        dqkv = self._device.xp.empty(qkv.shape, BFLOAT16)
        q, k, v = _split(qkv, heads)
        dq, dk, dv = _split(dqkv, heads)
        problem = Problem(heads, len(lse), seq_len, packed=reach is not None, backward=True)
        self._execute(problem, q=q, k=k, v=v, o=y, stats=lse, reach=reach, dO=dy, dQ=dq, dK=dk, dV=dv)
        return dqkv

    def _execute(self, problem: Problem, **arrays: Array) -> None:
        if problem not in self._plans:
            self._device.refuse_in_capture()
            self._plans[problem] = build_plan(self._cudnn, problem, handle=self._handle)
        graph, tensors = self._plans[problem]
        self._device.retain(graph)
        workspace = self._device.xp.empty((max(graph.get_workspace_size(), 1),), np.uint8)
        addresses = {tensor: arrays[name].data.ptr for name, tensor in tensors.items()}
        graph.execute(addresses, workspace.data.ptr, handle=self._handle)


def _split(qkv: Array, heads: Heads) -> list[Array]:
    """Views that start at q, k and v. Only their addresses are used."""
    return [qkv[:, start:] for start in (0, heads.q_width, heads.q_width + heads.kv_width)]


def build_plan(cudnn: Any, problem: Problem, **target: Any) -> Plan:
    """`target` tells cuDNN which card to compile for: a handle, or a description of the card."""
    mismatched = cudnn.__version__.startswith(FAULTY_FRONTENDS) and cudnn.backend_version() < RESHAPE_MODE_SINCE
    if problem.backward and mismatched:
        raise RuntimeError(
            f"its frontend {cudnn.__version__} has no backward before cuDNN 9.22; "
            "run pip install 'nvidia-cudnn-frontend>=1.27,<1.29'"
        )
    graph = cudnn.pygraph(
        io_data_type=cudnn.data_type.BFLOAT16,
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        **target,
    )
    try:
        tensors = _add_attention(cudnn, graph, problem)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
        graph.build_plans()
    except cudnn.cudnnGraphNotSupportedError as error:
        raise UnsupportedError(f"cuDNN has no plan for this attention: {error}") from error
    return Plan(graph, tensors)


def _add_attention(cudnn: Any, graph: Any, problem: Problem) -> dict[str, Any]:
    heads, batch, seq_len = problem.heads, problem.batch, problem.seq_len

    def layout(n_heads: int, row_width: int) -> dict[str, Any]:
        """cuDNN's axes are [batch, head, seq, head_dim]."""
        dim = [batch, n_heads, seq_len, heads.head_dim]
        stride = [seq_len * row_width, heads.head_dim, row_width, 1]
        return dict(dim=dim, stride=stride, data_type=cudnn.data_type.BFLOAT16)

    q = layout(heads.n_heads, heads.width)
    kv = layout(heads.n_kv_heads, heads.width)
    y = layout(heads.n_heads, heads.q_width)
    lse = dict(
        dim=[batch, heads.n_heads, seq_len, 1],
        stride=[heads.n_heads * seq_len, seq_len, 1, 1],
        data_type=cudnn.data_type.FLOAT,
    )
    if problem.backward:
        input_layouts = dict(q=q, k=kv, v=kv, o=y, stats=lse, dO=y)
        output_layouts = dict(dQ=q, dK=kv, dV=kv)
    else:
        input_layouts = dict(q=q, k=kv, v=kv)
        output_layouts = dict(o=y, stats=lse)

    tensors = {name: graph.tensor(**described) for name, described in input_layouts.items()}
    arguments = dict(tensors, attn_scale=heads.head_dim**-0.5)
    if problem.packed:
        tensors["reach"] = graph.tensor(
            dim=[batch, 1, 1, seq_len], stride=[seq_len, seq_len, seq_len, 1], data_type=cudnn.data_type.INT32
        )
        arguments["score_mod"] = _packed_mask(cudnn, graph, tensors["reach"], heads.window)
    else:
        # A query sees the keys from `left_bound - 1` before its own to `right_bound` after it.
        arguments |= dict(diagonal_band_left_bound=heads.window, diagonal_band_right_bound=0)

    outputs = graph.sdpa_backward(**arguments) if problem.backward else graph.sdpa(**arguments, generate_stats=True)
    for (name, described), tensor in zip(output_layouts.items(), outputs, strict=True):
        tensor.set_output(True).set_data_type(described["data_type"])
        tensor.set_dim(described["dim"]).set_stride(described["stride"])
        tensors[name] = tensor
    return tensors


def _packed_mask(cudnn: Any, outer_graph: Any, reach: Any, window: int | None) -> Callable[[Any, Any], Any]:
    """A score modifier that hides a key from all queries before it, and from those beyond its reach or the window.

    cuDNN's own packed layout cannot express a prefix that the examples share, and a bias would be [seq, seq].
    A modifier replaces cuDNN's own masks. It needs no derivative, since a hidden score has a weight of zero.
    """
    int32, boolean = cudnn.data_type.INT32, cudnn.data_type.BOOLEAN
    minus_infinity = outer_graph.tensor_scalar(float("-inf"), cudnn.scalar_type.RUNTIME_PARAM)
    max_distances = [reach]
    if window is not None:
        max_distances.append(outer_graph.tensor_scalar(window - 1, cudnn.scalar_type.RUNTIME_PARAM))

    def mask(graph: Any, scores: Any) -> Any:
        def index(scores: Any, axis: int) -> Any:
            return graph.gen_index(input=scores, axis=axis).set_data_type(int32)

        def keep_where(scores: Any, compare: Any, left: Any, right: Any) -> Any:
            seen = compare(input=left, comparison=right, compute_data_type=boolean).set_data_type(boolean)
            return graph.binary_select(input0=scores, input1=minus_infinity, mask=seen)

        # This is the form that the frontend gives its own causal mask.
        scores = keep_where(scores, graph.cmp_ge, index(scores, QUERY_AXIS), index(scores, KEY_AXIS))
        for max_distance in max_distances:
            distance = graph.sub(a=index(scores, QUERY_AXIS), b=index(scores, KEY_AXIS), compute_data_type=int32)
            scores = keep_where(scores, graph.cmp_le, distance.set_data_type(int32), max_distance)
        return scores

    return mask

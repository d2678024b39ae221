"""cuDNN's frontend as its manual describes attention: tensors [batch, head, seq, dim] at addresses, with strides."""

from functools import partial
from types import SimpleNamespace

import numpy as np

from rustingbrain.backends.operands import BFLOAT16, FLOAT32

from .gpu import Fault

WORKSPACE_BYTES = 1000


class NotSupportedError(Exception):
    pass


class Tensor:
    def __init__(self, dim=None, stride=None, data_type=None):
        self.dim, self.stride, self.data_type, self.output = dim, stride, data_type, False

    def __getattr__(self, setter):
        return lambda value: setattr(self, setter.removeprefix("set_"), value) or self


class Operand:
    """A tensor inside a score modifier, with its values."""

    def __init__(self, values):
        self.values = values

    def set_data_type(self, data_type):
        return Operand(self.values.astype(data_type))


class Pointwise:
    """The graph that a score modifier is given. It computes at once."""

    def __init__(self, bound):
        self._bound = bound

    def _values(self, tensor):
        return tensor.values if isinstance(tensor, Operand) else self._bound[tensor]

    def gen_index(self, input, axis):
        return Operand(np.indices(input.values.shape, sparse=True)[axis])

    def sub(self, a, b, compute_data_type):
        return Operand(self._values(a) - self._values(b))

    def cmp_ge(self, input, comparison, compute_data_type):
        return Operand(self._values(input) >= self._values(comparison))

    def cmp_le(self, input, comparison, compute_data_type):
        return Operand(self._values(input) <= self._values(comparison))

    def binary_select(self, input0, input1, mask):
        return Operand(np.where(mask.values, self._values(input0), self._values(input1)))


def _masked(scores, bound, score_mod=None, diagonal_band_left_bound=None, diagonal_band_right_bound=None):
    if score_mod:
        assert diagonal_band_left_bound is None and diagonal_band_right_bound is None
        return score_mod(Pointwise(bound), Operand(scores)).values
    row, column = np.indices(scores.shape[2:])
    if diagonal_band_left_bound is not None:
        scores = np.where(column + diagonal_band_left_bound > row, scores, -np.inf)
    if diagonal_band_right_bound is not None:
        scores = np.where(row + diagonal_band_right_bound >= column, scores, -np.inf)
    return scores


def _attention(scale, mask, q, k, v, o=None, stats=None, do=None):
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat(group, axis=1), v.repeat(group, axis=1)
    scores = mask(scale * q @ k.mT)
    if do is None:
        stats = np.log(np.exp(scores).sum(axis=-1, keepdims=True))
        return np.exp(scores - stats) @ v, stats
    weights = np.exp(scores - stats)
    dscores = scale * weights * (do @ v.mT - (do * o).sum(axis=-1, keepdims=True))
    dk, dv = (x.reshape(len(x), -1, group, *x.shape[2:]).sum(axis=2) for x in (dscores.mT @ q, weights.mT @ do))
    return dscores @ k, dk, dv


class Graph:
    STEPS = ("validate", "build_operation_graph", "create_execution_plans", "check_support", "build_plans")
    tensor = Tensor

    def __init__(self, library, io_data_type, intermediate_data_type, compute_data_type, handle):
        self._library, self._done = library, []

    def tensor_scalar(self, value, scalar_type):
        return Operand(np.array(value))

    def sdpa(self, q, k, v, attn_scale, generate_stats, **masks):
        assert generate_stats
        self._masks = masks
        self._scale, self._inputs, self._outputs = attn_scale, [q, k, v], [Tensor(), Tensor()]
        return self._outputs

    def sdpa_backward(self, q, k, v, o, dO, stats, attn_scale, **masks):
        self._masks = masks
        self._scale, self._inputs, self._outputs = attn_scale, [q, k, v, o, stats, dO], [Tensor() for _ in range(3)]
        return self._outputs

    def __getattr__(self, step):
        if step == "check_support" and not self._library.supported:
            raise NotSupportedError
        return lambda *modes: self._done.append(step)

    def get_workspace_size(self):
        return WORKSPACE_BYTES

    def execute(self, addresses, workspace, handle):
        gpu = self._library.gpu
        if tuple(self._done) != self.STEPS or not self._library.streams[handle]:
            raise Fault("a graph that was not built, or a handle on the default stream")
        memories = [gpu.memory_at(workspace, workspace + WORKSPACE_BYTES)]

        def view(tensor):
            start, strides = addresses[tensor], [stride * tensor.data_type.itemsize for stride in tensor.stride]
            assert type(start) is int and start % 16 == 0 and tensor.output == (tensor in self._outputs)
            extent = sum((size - 1) * stride for size, stride in zip(tensor.dim, strides, strict=True))
            memories.append(memory := gpu.memory_at(start, start + extent + tensor.data_type.itemsize))
            return np.ndarray(tensor.dim, tensor.data_type, memory.bytes, start - memory.ptr, strides)

        inputs, outputs = [view(x) for x in self._inputs], [view(x) for x in self._outputs]
        others = {x: view(x) for x in addresses if x not in self._inputs + self._outputs}
        mask = partial(_masked, bound=others, **self._masks)

        def work():
            for out, value in zip(
                outputs, _attention(self._scale, mask, *(x.astype(float) for x in inputs)), strict=True
            ):
                out[...] = value
            return sum(x.nbytes for x in inputs + outputs)

        gpu.submit("cudnn", work, memories)


class Cudnn:
    data_type = SimpleNamespace(BFLOAT16=BFLOAT16, FLOAT=FLOAT32, INT32=np.dtype(np.int32), BOOLEAN=np.dtype(bool))
    scalar_type = SimpleNamespace(RUNTIME_PARAM=0)
    heur_mode = SimpleNamespace(A=0, FALLBACK=1)
    cudnnGraphNotSupportedError = NotSupportedError

    def __init__(self, gpu, supported=True, frontend="1.28.0"):
        self.__version__ = frontend
        self.gpu, self.supported, self.streams, self.pygraph = gpu, supported, [], partial(Graph, self)

    def backend_version(self):
        return 91900

    def create_handle(self):
        self.gpu.require_selected()
        self.streams.append(0)
        return len(self.streams) - 1

    def destroy_handle(self, handle):
        self.streams[handle] = None

    def set_stream(self, handle, stream):
        self.streams[handle] = stream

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


def _attention(scale, q, k, v, o=None, stats=None, do=None):
    group, seq = q.shape[1] // k.shape[1], q.shape[2]
    k, v = k.repeat(group, axis=1), v.repeat(group, axis=1)
    scores = np.where(np.tri(seq, dtype=bool), scale * q @ k.mT, -np.inf)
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

    def sdpa(self, q, k, v, attn_scale, use_causal_mask, generate_stats):
        assert use_causal_mask and generate_stats
        self._scale, self._inputs, self._outputs = attn_scale, [q, k, v], [Tensor(), Tensor()]
        return self._outputs

    def sdpa_backward(self, q, k, v, o, dO, stats, attn_scale, use_causal_mask):
        assert use_causal_mask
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

        def work():
            for out, value in zip(outputs, _attention(self._scale, *(x.astype(float) for x in inputs)), strict=True):
                out[...] = value
            return sum(x.nbytes for x in inputs + outputs)

        gpu.submit("cudnn", work, memories)


class Cudnn:
    data_type = SimpleNamespace(BFLOAT16=BFLOAT16, FLOAT=FLOAT32)
    heur_mode = SimpleNamespace(A=0, FALLBACK=1)
    cudnnGraphNotSupportedError = NotSupportedError

    def __init__(self, gpu, supported=True):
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

"""Each kernel function of `ops` in float32, forward and with its gradient, beside eager and compiled PyTorch."""

import time
from contextlib import ExitStack
from statistics import median

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.diagnostics.timing import time_calls

from .worker import OURS, Worker

MODES = (OURS, "eager", "compiled")
ROUNDS, TURN_SECONDS, PAUSE = 5, 0.1, 0.03
NAMES = "dense", "rms_norm", "swiglu", "rope", "attention", "route", "moe", "cross_entropy"
SIZES = {
    "tiny": dict(batch=1, seq=4, heads=1, head_dim=8, hidden=8, experts=4, vocab=8),
    "small": dict(batch=2, seq=96, heads=4, head_dim=32, hidden=320, experts=8, vocab=1000),
    "large": dict(batch=4, seq=640, heads=10, head_dim=64, hidden=1728, experts=16, vocab=12000),
}


def operands(name, batch, seq, heads, head_dim, hidden, experts, vocab):
    """The arrays of floats, and the other arguments."""
    rng, rows, d, h = np.random.default_rng(0), (batch, seq), heads * head_dim, max(hidden // 4, 4)
    q, kv = (*rows, heads, head_dim), (*rows, max(heads // 2, 1), head_dim)
    shapes, rest = {
        "dense": ([(*rows, d), (hidden, d)], []),
        "rms_norm": ([(*rows, d), (d,)], []),
        "swiglu": ([(*rows, hidden)] * 2, []),
        "rope": ([q], []),
        "attention": ([q, kv, kv], []),
        "route": ([(*rows, experts)], [2]),
        "moe": ([(*rows, d), (experts, d), (experts, 2 * h, d), (experts, d, h)], [2]),
        "cross_entropy": ([(*rows, vocab)], [rng.integers(vocab, size=rows)]),
    }[name]
    scales = [d**-0.5 if i and name in ("dense", "moe") else 1 for i in range(len(shapes))]
    return [rng.standard_normal(shape, np.float32) * scale for shape, scale in zip(shapes, scales, strict=True)], rest


def scalar_of(function):
    return lambda *arguments: (y[0] if isinstance(y := function(*arguments), tuple) else y).sum()


class Caller:
    """For a Worker. The gradient is that of the result's sum, for every array of floats."""

    def open(self, mode, name, size, gradient):
        arrays, rest = operands(name, **SIZES[size])
        if mode == OURS:
            function = getattr(rb.ops, name)
            function = rb.value_and_grad(scalar_of(function)) if gradient else function
            self.call = lambda: function(*arrays, *rest)
        else:
            self.call = self._theirs(mode, name, arrays, rest, gradient)
        self.call()
        self.call()

    def _theirs(self, mode, name, arrays, rest, gradient):
        import torch

        from tests.peers import torch_ops

        torch.compiler.reset()
        tensors = [torch.from_numpy(x).requires_grad_(gradient) for x in arrays]
        function, rest = getattr(torch_ops, name), [torch.from_numpy(x) if np.ndim(x) else x for x in rest]
        if name == "rope":  # it too keeps its table
            function, rest = torch_ops.rotated, torch_ops.rope_angles(*arrays[0].shape[1::2], 1e4, torch.float32)
        function = scalar_of(function) if gradient else function
        if mode == "compiled":
            function = torch.compile(function, dynamic=False)
        if gradient:
            return lambda: torch.autograd.grad(function(*tensors, *rest), tensors)
        return lambda: function(*tensors, *rest)

    def time(self):
        return time_calls(self.call, lambda _: None, TURN_SECONDS, 1)[0]


@pytest.fixture(scope="module")
def workers():
    with ExitStack() as stack:
        yield {mode: stack.enter_context(Worker(Caller)) for mode in MODES}


def microseconds(benchmark, workers, *case):
    times = {mode: [] for mode in workers}
    for mode, worker in workers.items():
        worker.call("open", mode, *case)

    def turns():
        for mode, worker in workers.items():
            time.sleep(PAUSE)
            times[mode].append(worker.call("time"))

    benchmark.pedantic(turns, rounds=ROUNDS)
    return {mode: 1e6 * median(each) for mode, each in times.items()}


@pytest.mark.parametrize("gradient", [False, True], ids=["forward", "gradient"])
@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("name", NAMES)
def test_ops(benchmark, record, workers, name, size, gradient):
    times = microseconds(benchmark, workers, name, size, gradient)
    ratio = min(times["eager"], times["compiled"]) / times[OURS]
    record("ops, microseconds", function=name, size=size, gradient="yes" if gradient else "no", **times, ratio=ratio)


@pytest.mark.parametrize("name", NAMES)
def test_tiny_ops(benchmark, record, workers, name):
    times = microseconds(benchmark, {mode: workers[mode] for mode in MODES[:2]}, name, "tiny", False)
    record("ops on tiny arrays, microseconds", function=name, **times)

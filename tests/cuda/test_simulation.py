"""The simulated card is only a proof if it fails where it says that it does."""

import numpy as np
import pytest

triton = pytest.importorskip("triton")

import triton.language as tl

from rustingbrain.backends.cuda.device import Matrices
from rustingbrain.backends.operands import BFLOAT16, FLOAT32
from rustingbrain.backends.signatures import trusted

from .simulated.gpu import Fault


@pytest.fixture
def backend(simulate):
    backend = simulate()
    with backend.active():
        yield backend


@triton.jit
def _count(x, offset):
    tl.store(x + offset + tl.program_id(0), tl.atomic_add(x, 1.0))


@triton.jit
def _square(x, DOT: tl.constexpr):
    at = x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)) if DOT else tl.load(at) * tl.load(at))


def test_fresh_and_reused_memory_is_poison(backend):
    backend.zeros((9,))
    assert np.isnan(backend.to_numpy(backend.empty((9,), FLOAT32))).all()


def test_programs_run_out_of_order(backend):
    x = backend.zeros((9,))
    backend.launch(_count, (8,), x, 1)
    turns = backend.to_numpy(x)[1:].tolist()
    assert turns != sorted(turns) == list(range(8))


@pytest.mark.parametrize("offset", [-1, 1])
def test_a_kernel_cannot_leave_its_array_even_for_a_live_neighbour(backend, offset):
    with pytest.raises(Fault, match="outside the array `x`"):
        backend.launch(_count, (4,), backend.zeros((12,))[4:8], offset)


@pytest.mark.parametrize(("dtype", "dot", "fault"), [(FLOAT32, True, "TF32"), (BFLOAT16, False, "widen")])
def test_narrow_arithmetic_is_refused(backend, dtype, dot, fault):
    with pytest.raises(Fault, match=fault):
        backend.launch(_square, (1,), backend.zeros((16, 16), dtype), DOT=dot)


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda xp, x: x + np.ones(2), TypeError),
        (lambda xp, x: np.asarray(x), TypeError),
        (lambda xp, x: xp.argsort(x), NotImplementedError),
        (lambda xp, x: xp.add.at(x, 0, x[0]), TypeError),
        (lambda xp, x: x[None] @ x, TypeError),
        (lambda xp, x: x.set(np.ones((2, 2), FLOAT32)), TypeError),
    ],
)
def test_arrays_refuse_what_cupy_refuses(backend, misuse, error):
    with pytest.raises(error):
        misuse(backend.xp, backend.zeros((2, 2), BFLOAT16))


def test_kernels_refuse_host_arrays_and_strided_views(backend):
    for x in (np.ones((4, 4), FLOAT32), backend.zeros((4, 8))[:, :4]):
        with pytest.raises(ValueError, match="contiguous device arrays"), trusted:  # past the check of operands
            backend.add(x, x)


@pytest.mark.parametrize(("leading", "fault"), [(3, "leading dimension"), (5, "outside any live buffer")])
def test_cublas_checks_its_addresses(backend, leading, fault):
    a, c = (Matrices(backend.zeros((4, 4)), False, size, 0) for size in (leading, 4))
    with pytest.raises(Fault, match=fault):
        backend.device.gemm(1, 4, 4, 4, a, a, c, beta=0)


def test_capture_runs_nothing_and_replay_runs_no_python(backend):
    x, step = backend.zeros((1,)), [1.0]
    graph = backend.device.capture(lambda: np.add(x, step.pop(), out=x))
    assert float(x[0]) == 0
    graph.launch()
    graph.launch()
    assert float(x[0]) == 2


@pytest.mark.parametrize(
    "work",
    [lambda b, x: float(x.sum()), lambda b, x: b.asarray([1]), lambda b, x: x[x > 0], lambda b, x: b.synchronize()],
)
def test_capture_refuses_the_host_and_recovers(backend, work):
    x = backend.zeros((2,))
    with pytest.raises(RuntimeError, match="capturing"):
        backend.device.capture(lambda: work(backend, x))
    assert float(x.sum()) == 0


def test_replay_over_freed_memory_is_a_fault(backend):
    with backend.xp.cuda.using_allocator(backend.xp.get_default_memory_pool().malloc):  # which no graph retains
        arrays = [backend.xp.zeros((2,))]
    graph = backend.device.capture(lambda: arrays[0].fill(1))
    arrays.clear()
    with pytest.raises(Fault, match="freed or reused"):
        graph.launch()


def test_no_context_is_made_on_another_card(backend):
    with pytest.raises(Fault, match="card 0, which this process was not given"):
        backend.xp.cuda.runtime.setDevice(0)


def test_a_pinned_buffer_cannot_be_refilled_too_early(backend, monkeypatch):
    monkeypatch.setattr("tests.cuda.simulated.libraries.Event.synchronize", lambda self: None)
    target = backend.empty((4,), np.uint8)
    with pytest.raises(Fault, match="pinned"):
        for _ in range(3):
            backend.device.upload(target, [(0, np.ones(1, np.int32))])

"""The mock objects to what it should, or the other tests here would show nothing."""

from contextlib import suppress

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.backends.cuda.device import Matrices
from rustingbrain.backends.operands import BFLOAT16

from . import library


def synchronize_in_capture(backend, x):
    backend.device.capture(backend.xp.cuda.runtime.deviceSynchronize)


def default_stream_in_capture(backend, x):
    def work():
        with backend.xp.cuda.Stream.null:
            x.fill(0)

    backend.device.capture(work)


def replay_on_freed_memory(backend, x):
    y = backend.zeros((8,))
    y.fill(1)
    backend.device.stream.begin_capture()
    y.fill(1)
    graph = backend.device.stream.end_capture()
    del y
    graph.launch()


def gemm(backend, x, n=8, leading=8, dtype=np.float32):
    good = Matrices(x, False, 8, 0)
    backend.device.gemm(1, 8, n, 8, Matrices(x, False, leading, 0), good, good._replace(array=x.astype(dtype)), 0.0)


def arguments_of_the_wrong_width(backend, x):
    backend.verify = False
    backend._loaded.clear()
    backend.add(x, x)
    (launch,) = backend._loaded.values()
    launch((1,), [x, x, x, np.int64(8), None, None])


@pytest.mark.parametrize(
    ("rule", "work"),
    [
        ("during capture", synchronize_in_capture),
        ("during capture", default_stream_in_capture),
        ("freed", replay_on_freed_memory),
        ("leading dimension", lambda backend, x: gemm(backend, x, leading=4)),
        ("types", lambda backend, x: gemm(backend, x, dtype=BFLOAT16)),
        ("outside any live array", lambda backend, x: gemm(backend, x, n=17)),
        ("do not fit its parameters", arguments_of_the_wrong_width),
    ],
)
def test_it_reports_a_breach(events, rule, work):
    backend = rb.get_backend("cuda")
    with backend.active(), suppress(Exception):
        work(backend, backend.zeros((8, 16)))
    assert any(event.kind == "breach" and rule in event.name for event in events)
    events.clear()


def test_it_tells_cupys_kernels_from_ours(events):
    backend = rb.get_backend("cuda")
    backend.verify = False
    with backend.active():
        x = backend.zeros((8, 16))
        events.clear()
        backend.add(x, x)
        assert library.count("kernel") == 1 and not library.cupy_kernels()
        x += x
    assert [event.name.split("__")[0] for event in library.cupy_kernels()] == ["cupy_add"]


def test_copies_are_real():
    backend = rb.get_backend("cupy")
    assert backend.to_numpy(backend.asarray(np.arange(5))).tolist() == [0, 1, 2, 3, 4]

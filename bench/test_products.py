"""Our float32 products beside NumPy's BLAS, on the shapes of a step. BLAS has no bfloat16 product."""

import time
from statistics import median

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import rustingbrain as rb
from rustingbrain.backends.operands import Weight
from rustingbrain.diagnostics.kernels import seconds_each

SHAPES = [(2048, 128, 768), (2048, 384, 2048), (512, 384, 1024), (1024, 1408, 768), (512, 768, 32000)]
SPIN = 0.3
"""Seconds for one pool's threads to stop spinning before the other's start."""


@pytest.mark.parametrize(("rows", "n_in", "n_out"), SHAPES)
def test_dense_layer(benchmark, record, rows, n_in, n_out):
    """Forward and both backward products, packing and the addition to the weight gradient included."""
    backend, rng = rb.get_backend("cpu"), np.random.default_rng(0)
    x, dy, w = (rng.standard_normal(shape, np.float32) for shape in [(rows, n_in), (rows, n_out), (n_out, n_in)])
    y, dx, dw = np.empty_like(dy), np.empty_like(x), np.zeros_like(w)

    def ours():
        backend.dense(x, Weight(w))
        backend.dense_backward(dy, x, Weight(w), dw, None, dx)

    def blas():  # spared the addition, which it could fold in
        np.matmul(x, w.T, y), np.matmul(dy, w, dx), np.matmul(dy.T, x, dw)

    times = {ours: [], blas: []}

    def one_round():
        for work, found in times.items():
            time.sleep(SPIN)
            found.append(seconds_each(backend, work, 0.3))

    benchmark.pedantic(one_round, rounds=5)
    our_speed, blas_speed = (6e-9 * rows * n_in * n_out / median(found) for found in times.values())
    kernel = next(pool.get("architecture") for pool in threadpool_info() if pool["user_api"] == "blas")
    row = {"rows x in x out": f"{rows} x {n_in} x {n_out}", "rustingbrain": our_speed, f"BLAS ({kernel})": blas_speed}
    record("float32 dense layer, GFLOP/s", **row, ratio=our_speed / blas_speed)

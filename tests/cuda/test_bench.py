"""`rustingbrain bench` and its profile take the GPU's path: recorded repeats, and the device's own peak memory."""

from dataclasses import replace

import pytest

import rustingbrain as rb
from rustingbrain.diagnostics import kernels, suite
from rustingbrain.diagnostics.workloads import Workload
from tests.toys import MOE

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_the_suite_runs_on_a_card(simulate, monkeypatch):
    backend, toy = simulate(), {"moe": Workload(replace(MOE, n_layers=1), 1, 18)}
    small = dict(training=toy, gpu_training={}, generation=toy, network=(5, 4, 3), round_seconds=0)
    monkeypatch.setattr(suite, "SUITE", replace(suite.SUITE, **small))
    monkeypatch.setattr(suite, "NETWORK_BATCHES", 3)
    monkeypatch.setattr(kernels, "COPY_BYTES", 1 << 16)
    monkeypatch.setattr(kernels, "GPU_MATMUL", (64, 64, 64))
    results = rb.bench(backend)["results"]
    assert [result["precision"] for result in results] == ["float32", "bfloat16"]
    for result in results:
        train, *_ = rows = result["rows"]
        assert [row["task"] for row in rows if row["tokens_per_second"] > 0] == ["train", "generate", "fit"]
        assert {entry["kernel"] for entry in train["kernels"]} == kernels.COSTS.keys() - {"muon", "sgd"}
        assert 0 < train["peak_bytes"] <= backend.peak_memory()

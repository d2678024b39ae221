"""Time to the first step, and memory against sequence length."""

import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from .worker import OURS, Worker
from .workloads import SHAPES, Workload

FIRST_STEP = """
from rustingbrain.diagnostics.workloads import SHAPES
float(SHAPES["tiny"].trainer("cpu", "auto").step(*SHAPES["tiny"].batch(0)))
"""


def test_first_step(benchmark, record, tmp_path):
    """The whole process, from starting Python to its exit."""

    def seconds():
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", FIRST_STEP], env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, check=True
        )
        return time.perf_counter() - start

    fresh = seconds()
    benchmark.pedantic(seconds, rounds=5)
    record("first step of tiny, seconds", fresh=fresh, cached=benchmark.stats["median"])


@pytest.mark.parametrize("seq_len", [1024, 2048, 4096, 8192])
def test_long_sequence(benchmark, record, seq_len):
    workload = Workload(replace(SHAPES["small"].config, max_seq_len=seq_len), 1, seq_len)
    with Worker() as worker:
        worker.call("open", workload, OURS, "cpu", "auto")
        benchmark.pedantic(worker.call, ("time", 0), rounds=2)
        row = {"tokens/s": seq_len / benchmark.stats["median"], "peak MiB": worker.call("peak_mib")}
    record("small, one sequence", seq_len=seq_len, **row)

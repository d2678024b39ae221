"""Threads, forks, memory, caches and other processors."""

import os
import platform
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.backends import cgroups
from rustingbrain.backends.cpu import attention, gemm, pool
from rustingbrain.diagnostics.cases import CASES
from rustingbrain.diagnostics.parity import compare
from rustingbrain.diagnostics.workloads import SHAPES, Workload
from tests.toys import DENSE, MOE, batch

ROOT = Path(__file__).parents[2]


def python(script, *, cwd=ROOT, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def trained(precision="auto", threads=None, config=MOE):
    lm = rb.TransformerLm(replace(config, max_seq_len=200), "cpu", precision, threads=threads)
    trainer = rb.Trainer(lm)
    for step in range(5):
        trainer.step(*batch(step, size=3, seq_len=150))
    return np.concatenate([value.ravel() for value in lm.state_dict().values()])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_same_seed_and_threads_give_the_same_bits(precision):
    np.testing.assert_array_equal(trained(precision), trained(precision))


def test_threads_can_be_limited():
    assert rb.TransformerLm(DENSE, "cpu", threads=1).backend.threads == 1
    np.testing.assert_allclose(trained("float32", threads=1), trained("float32"), atol=1e-4)
    with pytest.raises(ValueError, match="threads"):
        rb.get_backend("cpu", threads=0)


V1_QUOTA = {"cpu/job/cpu.cfs_quota_us": "300000", "cpu/job/cpu.cfs_period_us": "100000"}
V1_NO_QUOTA = {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/job/step", {"job/step/cpu.max": "400000 100000"}, 4),
        ("0::/job/step", {"job/step/cpu.max": "800000 100000", "job/cpu.max": "200000 100000"}, 2),
        ("0::/job", {"other/cpu.max": "100000 100000"}, 16),
        ("0::/unseen/from/inside", {"cpu.max": "500000 100000"}, 5),
        ("5:cpuset:/other\n4:cpu,cpuacct:/job/step\n0::/", V1_QUOTA | V1_NO_QUOTA, 3),
    ],
)
def test_the_tightest_quota_above_the_process_limits_the_threads(membership, files, threads, monkeypatch, tmp_path):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 16)
    assert pool.usable_threads(None) == threads


def test_two_python_threads_train_at_once():
    with ThreadPoolExecutor(2) as executor:
        for result in executor.map(trained, ["auto"] * 4):
            np.testing.assert_array_equal(result, trained())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_trains_on_threads_of_its_own():
    script = """
import multiprocessing, numpy as np
from tests.cpu.test_runtime import trained
wanted = trained()
with multiprocessing.get_context("fork").Pool(1) as children:
    print(np.array_equal(children.apply_async(trained).get(200), wanted))
"""
    assert python(script) == "True\n"


def test_every_task_runs_once_however_late_threads_come():
    """More threads than cores, on jobs that are over in microseconds."""
    backend, total, ones = rb.get_backend("cpu"), np.zeros((64, 1), np.float32), np.ones((64, 1), np.float32)
    for launch in range(20000):
        backend.threads = 1 + launch % 7
        backend.embedding_backward(ones, np.arange(64, dtype=np.int32), total)
    assert (total == 20000).all()


def traced(workload):
    """Peak bytes over the first steps, and how far a later step rises above where it starts."""
    workload.trainer("cpu", "auto").step(*workload.batch(0))
    tracemalloc.start()
    trainer = workload.trainer("cpu", "auto")
    for step in range(3):
        trainer.step(*workload.batch(step))
    steady, peak = tracemalloc.get_traced_memory()
    tracemalloc.reset_peak()
    trainer.step(*workload.batch(3))
    rise = tracemalloc.get_traced_memory()[1] - steady
    tracemalloc.stop()
    return peak, rise


def test_a_steady_step_makes_no_large_allocation():
    config = replace(SHAPES["tiny"].config, n_experts=4)
    assert traced(Workload(config, 16, 128, micro_batch_size=8))[1] < 400_000  # one activation takes 262,144 or more


def test_memory_grows_linearly_with_the_sequence(monkeypatch):
    monkeypatch.setattr("rustingbrain.backends.cpu.memory.SLAB", 1)
    short, long = (traced(Workload(replace(DENSE, max_seq_len=n), 1, n))[0] for n in (1024, 8192))
    assert long < 8 * short


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_work_cut_for_64_cores_gives_the_same_results(precision):
    backend = rb.get_backend("cpu")
    backend.threads = 64
    assert [outcome for case in CASES if not (outcome := compare(case, backend, precision)).passed] == []


def test_one_sequence_gives_64_cores_work(monkeypatch):
    backend, tasks = rb.get_backend("cpu"), {}
    backend.threads = 64

    def counted(launch, threads, n_tasks, *arguments):
        tasks[launch] = min(n_tasks, tasks.get(launch, n_tasks))
        launch(threads, n_tasks, *arguments)

    for module, names in {gemm: ("_gemm", "_add_outer"), attention: ("_forward", "_backward")}.items():
        for name in names:
            monkeypatch.setattr(module, name, partial(counted, getattr(module, name)))
    workload = Workload(replace(SHAPES["base"].config, n_layers=1, vocab_size=1000), 1, 1024)
    workload.trainer(backend, "auto").step(*workload.batch(0))
    assert len(tasks) == 4 and min(tasks.values()) >= 2 * 64, tasks


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="not x86")
def test_avx2():
    script = """
import rustingbrain as rb
from rustingbrain.backends.cpu import target
assert rb.get_backend("cpu").best_precision == "float32" and target.LANES == 8
print([outcome for outcome in rb.check("cpu") if not outcome.passed])
"""
    assert python(script, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="") == "[]\n"


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="not x86")
def test_kernels_use_only_the_features_that_numba_compiles_for():
    script = """
import rustingbrain as rb
from rustingbrain.diagnostics.parity import CASES, compare
backend = rb.get_backend("cpu")
cases = [case for case in CASES if case.name.startswith("dense")]
print(backend.best_precision, all(compare(case, backend, "bfloat16").passed for case in cases[:3]), len(cases) > 2)
"""
    assert python(script, NUMBA_ENABLE_AVX="0") == "float32 True True\n"


def test_the_vector_sizes_of_arm():
    """Compiled for this processor: it proves the tile's shape, not Arm's instructions."""
    script = """
import sys, types
target = sys.modules["rustingbrain.backends.cpu.target"] = types.ModuleType("target")
vars(target).update(NAME="arm", NATIVE_BFLOAT16=False, LANES=4, TILE_ROWS=6, TILE_VECTORS=4, PANEL=16, PAUSE=None)
import rustingbrain as rb
print([outcome for outcome in rb.check("cpu", "float32") if not outcome.passed])
"""
    assert python(script, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == "[]\n"


def test_the_cache_works_in_a_read_only_package_and_notices_any_edit(tmp_path):
    package = shutil.copytree(
        ROOT / "rustingbrain", tmp_path / "rustingbrain", ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "backends/cpu/__pycache__").touch()  # not a folder, so even root cannot write in it
    script = "import numpy as np, rustingbrain as rb; print(rb.get_backend('cpu').add(*np.ones((2, 1, 1), 'f')))"
    options = dict(cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path / "cache"), NUMBA_CACHE_DIR="", NUMBA_DEBUG_CACHE="1")
    assert "data saved" in python(script, **options)
    again = python(script, **options)
    assert "data saved" not in again and again.endswith("[[2.]]\n")
    simd = package / "backends/cpu/simd.py"
    simd.write_text(simd.read_text().replace('operator.iadd), "fadd"', 'operator.iadd), "fsub"'))
    assert python(script, **options).endswith("[[0.]]\n")

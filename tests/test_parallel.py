"""Several processes. What they run is in parallel_runs.py."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.backends import placement
from rustingbrain.backends.cpu import pool
from rustingbrain.backends.cuda import device
from rustingbrain.training.distributed import launched_processes

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="MPI is not installed")


def launch(n, *arguments, module="tests.parallel_runs"):
    command = [MPIEXEC, "-n", str(n), sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | {"MPIEXEC_TIMEOUT": "290"}  # it takes its processes with it, which a kill would not
    return subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[1], env=environment, timeout=300
    )


@needs_mpi
@pytest.mark.parametrize("n", [2, 3])
def test_processes_match_one(n):
    done = launch(n, "on_the_cpu")
    assert (done.returncode, done.stdout) == (0, f"{n} processes agree\n"), done.stderr


@needs_mpi
def test_a_run_moves_from_one_process_to_two_and_back(corpus, tmp_path):
    settings = dict(tokenizer="char", n_layers=1, seq_len=32, batch_size=5, optimizer="muon", precision="float32")
    for out in (tmp_path / "alone", tmp_path / "moved"):
        rb.train(corpus, out, steps=3, backend="cpu", progress=False, **settings)
        if out.name == "alone":
            rb.train(out=out, resume=True, steps=6, progress=False)
        else:
            done = launch(2, "train", "--out", out, "--resume", "--steps", 6, "--json", module="rustingbrain")
            assert done.returncode == 0 and json.loads(done.stdout) and done.stderr.count("2 processes") == 1, done
    alone, moved = (rb.train(out=tmp_path / name, resume=True, steps=9, progress=False) for name in ("alone", "moved"))
    np.testing.assert_allclose(moved.history.losses, alone.history.losses, rtol=1e-5)


@needs_mpi
def test_simulated_cards_match_one_inside_a_graph(monkeypatch, tmp_path):
    for library in ("cupy", "nvmath", "triton"):
        if importlib.util.find_spec(library) is None:
            pytest.skip(f"{library} is not installed")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    done = launch(2, "on_simulated_cards")
    assert (done.returncode, done.stdout) == (0, "2 processes agree\n"), done.stderr


@needs_mpi
@pytest.mark.parametrize("how", ["killed", "uncaught", "reported", "caught"])
def test_if_one_dies_all_stop(how):
    done = launch(2, "one_dies", how)
    assert done.returncode and "agree" not in done.stdout and "timed out" not in (done.stdout + done.stderr).lower()
    assert how == "killed" or "the disk is full" in done.stderr


JOB = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
SHELL = JOB | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "40001", "PMI_SIZE": "4"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 1),
        (JOB, 1),
        (JOB | {"SLURM_STEP_NUM_TASKS": "1"}, 1),
        (SHELL, 1),
        ({"PMI_SIZE": "1"}, 1),
        ({"PMI_SIZE": "3"}, 3),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, 2),
        (JOB | {"SLURM_STEP_NUM_TASKS": "4"}, 4),
        (JOB | {"SLURM_STEP_NUM_TASKS": "2", "PMI_SIZE": "8"}, 8),
        (SHELL | {"PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}, 2),
    ],
    ids=str,
)
def test_without_mpi_several_processes_are_refused_and_one_is_not(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert launched_processes() == expected
    if expected > 1:
        with pytest.raises(ValueError, match=rf"{expected} processes were launched.*pip install .*\[mpi\]"):
            rb.World.launched()
        return
    world = rb.World.launched()
    assert (world.size, world.gather_all(5), world.placement("auto", None)) == (1, [5], ("auto", None))


@needs_mpi
def test_a_launcher_of_another_mpi_is_refused():
    script = "import rustingbrain as rb; rb.World.launched()"
    environment = os.environ | {"SLURM_STEP_NUM_TASKS": "2"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert "2 processes were launched, but MPI counts 1" in done.stderr


@pytest.mark.parametrize(
    ("name", "visible", "others", "wanted"),
    [
        ("auto", "ABCD", "AB", "cuda:2"),
        ("cupy", "ABCD", "AB", "cupy:2"),
        ("cuda", "C", "AB", "cuda:0"),
        ("cuda:3", "ABCD", "AB", "cuda:3"),
        ("auto", "AB", "AB", "3 on this machine would share 2: start fewer"),
        ("cuda:0", "ABCD", "AA", "would share 1: leave the number out"),
    ],
)
def test_each_process_gets_a_card_of_its_own(monkeypatch, name, visible, others, wanted):
    monkeypatch.setattr(device, "visible_cards", lambda: list(visible))
    if " " in wanted:
        with pytest.raises(ValueError, match=wanted):
            placement.place(name, None, 2, lambda mine: [*others, mine])
    else:
        assert placement.place(name, None, 2, lambda mine: [*others, mine]) == (wanted, None)


@pytest.mark.parametrize(
    ("others", "asked", "wanted"), [(range(8), None, 2), (range(8, 16), None, 8), (range(8), 5, 5)]
)
def test_processes_share_only_the_cores_that_they_have_in_common(monkeypatch, others, asked, wanted):
    monkeypatch.setattr(device, "visible_cards", list)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(pool, "usable_threads", lambda _: 8)
    assert placement.place("auto", asked, 0, lambda mine: [mine, set(others), set(others)]) == ("auto", wanted)

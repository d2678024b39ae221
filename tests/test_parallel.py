"""Several processes. What they run is in parallel_runs.py."""

import importlib.util
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import rustingbrain as rb
from rustingbrain.backends import placement
from rustingbrain.backends.cpu import pool
from rustingbrain.backends.cuda import device
from rustingbrain.training.distributed import launched_processes
from tests.test_runs import EVERY_STATE, flags, steps_saved, wait_until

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
def test_three_sharded_processes_match_one():
    done = launch(3, "sharded")
    assert (done.returncode, done.stdout) == (0, "3 processes agree\n"), done.stderr


@needs_mpi
def test_a_sharded_fit_with_a_callback_in_one_process_is_saved_and_goes_on_unsharded(tmp_path):
    done = launch(2, "sharded_fit", tmp_path)
    assert (done.returncode, done.stdout) == (0, "2 processes agree\n"), done.stderr


@needs_mpi
def test_sharded_runs_begin_resume_and_finetune_as_one_process_does(corpus, tmp_path):
    shape = flags(dict(tokenizer="char", n_layers=2, seq_len=32, batch_size=5, n_experts=3, precision="float32"))

    def command(n, *arguments):
        done = launch(n, *arguments, "--backend", "cpu", "--json", module="rustingbrain")
        assert done.returncode == 0 and ("sharded" in done.stderr) == (n > 1), done.stderr
        return json.loads(done.stdout)

    for name, counts in {"alone": (1, 1, 1), "sharded": (3, 2, 2)}.items():
        command(counts[0], "train", corpus, "--out", tmp_path / name, "--steps", 3, "--shard", *shape)
        command(counts[1], "train", "--out", tmp_path / name, "--resume", "--steps", 6)
        tuning = "--full", "--shard", "--steps", 2, "--precision", "float32"
        command(counts[2], "finetune", tmp_path / name, corpus, "--out", tmp_path / f"{name}-tuned", *tuning)
    alone, sharded = (rb.load(tmp_path / f"{name}-tuned", "cpu").state_dict() for name in ("alone", "sharded"))
    assert all(np.linalg.norm(sharded[name] - x) < 1e-3 * np.linalg.norm(x) for name, x in alone.items())
    alone, sharded = (rb.train(out=tmp_path / name, resume=True, steps=8).history for name in ("alone", "sharded"))
    np.testing.assert_allclose(sharded.losses, alone.losses, rtol=1e-4)


@needs_mpi
def test_kills_of_any_sharded_process_change_no_bit(corpus, tmp_path):
    """KILLS=20 makes it a longer test."""
    n_kills, rng, out = int(os.environ.get("KILLS", 2)), random.Random(0), tmp_path / "killed"
    settings = EVERY_STATE | dict(steps=8 * n_kills + 8, save_every=2, keep=1, state="bfloat16", micro_batch_size=1)
    arguments = ["train", corpus, "--shard", "--resume", *flags(settings), "--out"]
    assert launch(3, *arguments, tmp_path / "whole", module="rustingbrain").returncode == 0
    command = list(map(str, [MPIEXEC, "-n", 3, sys.executable, "-m", "rustingbrain", *arguments, out]))
    for kill in range(n_kills):
        reached = max(steps_saved(out), default=0)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
            wait_until(launcher, lambda reached=reached: max(steps_saved(out), default=0) > reached)
            workers = [child for child in psutil.Process(launcher.pid).children(True) if "-m" in child.cmdline()]
            time.sleep(rng.uniform(0, 0.03))
            if kill % 2:
                wait_until(launcher, lambda: any((out / "checkpoints").glob(".rustingbrain-saving-*")))
            rng.choice(workers).kill()
        assert launcher.returncode
    assert launch(3, *arguments, out, module="rustingbrain").returncode == 0
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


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

"""Launchers that MPI cannot join."""

import pytest

import rustingbrain as rb

TORCHRUN = {"WORLD_SIZE": "4", "RANK": "1", "LOCAL_RANK": "1"}


@pytest.mark.parametrize(
    "environment",
    [TORCHRUN, TORCHRUN | {"SLURM_STEP_NUM_TASKS": "2"}, {"WORLD_SIZE": "4", "RANK": "0"}],
    ids=["torchrun", "torchrun under srun", "one process a pod"],
)
def test_processes_that_would_each_train_alone_are_refused(environment, monkeypatch, tmp_path):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "text.txt").write_text("once upon a time " * 500)
    with pytest.raises(ValueError, match="mpiexec -n 4"):
        rb.train(tmp_path / "text.txt", tmp_path / "run", steps=1, preset="tiny", progress=False)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("environment", [{"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0"}, {"WORLD_SIZE": "8"}])
def test_one_process_is_not(environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert rb.World.launched().size == 1

"""Damaged files and absurd sizes get one line of error, in a process that may take 2 GiB at most."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")


@pytest.mark.parametrize("part", ["files", "numbers", "sizes"])
def test_under_a_cap(part, tmp_path):
    command = [sys.executable, "-m", "tests.stored.damage", part, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["faults"] == [] and report["refused"] >= 10

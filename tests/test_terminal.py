"""The commands in a pipe, and under Ctrl-C."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.stored.make import TABLE

STORED = Path(__file__).parent / "stored/v1"
ENDLESS = ["generate", STORED / "lm", "a", "--max-new-tokens", 10**7, "--top-k", 1, "--backend", "numpy"]


def launch(*arguments):
    command = [sys.executable, "-m", "rustingbrain", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


@pytest.mark.parametrize("name", ["generate", "predict"])
def test_a_closed_pipe_ends_it_quietly(name, tmp_path):
    TABLE.sample(20_000, replace=True).to_csv(tmp_path / "table.csv", index=False)
    with launch(*ENDLESS if name == "generate" else ["predict", STORED / "table", tmp_path / "table.csv"]) as process:
        assert process.stdout.read(5)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send it")
def test_ctrl_c_ends_it_without_a_traceback():
    with launch(*ENDLESS) as process:
        assert process.stdout.read(5)
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1].strip(), process.returncode) == (b"", 130)


def test_a_log_gets_plain_lines(run, corpus):
    printed = run("train", corpus, "--out", "model", "--steps", 3, "--seq-len", 16)
    assert "step 3" in printed.err and not {"\x1b", "\r"} & {*printed.err, *printed.out}

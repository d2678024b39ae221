"""The benchmark's PyTorch model does the same work as ours, and the GPU report runs."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import rustingbrain as rb
from bench import peer
from tests.toys import DENSE, MOE, batch


@pytest.mark.parametrize(
    "config", [DENSE, MOE, replace(MOE, expert_d_ff=21, qkv_bias=True, qk_norm=True)], ids=["dense", "moe", "odd"]
)
def test_the_peer_trains_as_we_do(config):
    """Router losses, clipping, AdamW and accumulation included."""
    lm = rb.TransformerLm(config, "cpu", "float32")
    ours, theirs = rb.Trainer(lm, rb.AdamW(3e-3)), peer.Trainer(config, "cpu", "float32", "eager", 3e-3, 3)
    theirs.model.load_state_dict({name: torch.tensor(value) for name, value in lm.state_dict().items()})
    for step in range(20):
        inputs, targets = map(np.ascontiguousarray, batch(step, size=4))
        assert float(ours.step(inputs, targets)) == pytest.approx(float(theirs.step(inputs, targets)), abs=1e-4)


def test_gpu_report_rehearsal(tmp_path, story):
    modes, out, text = (
        {"base-1x512": 5, "moe-16x1024": 5, "qwen2.5-0.5b": 5},
        tmp_path / "report.json",
        tmp_path / "a.txt",
    )
    text.write_text(story)
    options = ["--rehearse", "--out", out, "--text", text, "--only", ",".join(["tests", *modes, "race", "decode"])]
    done = subprocess.run([sys.executable, "-m", "bench.gpu_report", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "not a GPU result" in done.stdout
    report = json.loads(out.read_text())
    assert [mode["tokens_per_second"] > 0 for mode in report["generation"]["decode"].values()] == [True] * 4
    assert {name: len(row) for name, row in report["rows"].items()} == modes
    assert all(mode["tokens_per_second"] > 0 for row in report["rows"].values() for mode in row.values())
    assert [result["steps"] for result in report["race"].values()] == [10, 20]

"""The memory plan beside the measured peak of a whole run: steps, validation and a checkpoint."""

import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest

import rustingbrain as rb
from rustingbrain.models.presets import PRESETS
from rustingbrain.runs import execute

from .worker import peak_resident_mib

CASES = {
    "tiny": ("tiny", {}, "auto", dict(batch_size=16)),
    "small": ("small", {}, "auto", dict(optimizer="muon")),
    "small, float32": ("small", {}, "float32", {}),
    "small, micro-batches of 1": ("small", {}, "auto", dict(micro_batch_size=1)),
    "small, 8,192 long, recomputed": (
        "small",
        dict(max_seq_len=8192),
        "auto",
        dict(batch_size=1, seq_len=8192, recompute=6),
    ),
    "moe": ("moe", {}, "auto", dict(batch_size=16)),
    "moe, Q/K norm, float32": ("moe", dict(qk_norm=True), "float32", dict(recompute=3)),
    "base, 16-bit moments": ("base", {}, "auto", dict(batch_size=2, moments="bfloat16")),
    "large": ("large", {}, "auto", dict(batch_size=1, seq_len=1024, moments="bfloat16")),
}


@pytest.fixture(scope="module", autouse=True)
def _compiled(tmp_path_factory):
    """Compiling kernels takes memory of its own, once an installation."""
    (text := tmp_path_factory.mktemp("text") / "text.txt").write_text("etaoin shrdlu " * 999)
    for precision in ("auto", "float32"):
        config = replace(PRESETS["tiny"].config, n_experts=4, moe_layers=(1,), n_layers=2)
        for settings in (dict(optimizer="muon"), dict(optimizer="adamw", moments="bfloat16")):
            rb.TransformerLm(config, "cpu", precision).fit(text, 2, tokenizer="byte", progress=False, **settings)


def measure(case, folder):
    name, changes, precision, settings = CASES[case]
    plans, plan_memory = [], execute.plan_memory
    execute.plan_memory = lambda *arguments: plans.append(plan_memory(*arguments)) or plans[-1]
    lm = rb.TransformerLm(replace(PRESETS[name].config, **changes), "cpu", precision)
    out = None if name == "large" else folder / f"run-{time.time_ns()}"  # which would write 12 GB
    settings = dict(optimizer="adamw", tokenizer="byte", val_fraction=0.1, progress=False) | settings
    history = lm.fit(folder / "text.txt", 3, out=out, **settings)
    return lm.n_parameters, plans[0].peak / 2**20, peak_resident_mib(), history


@pytest.mark.parametrize("case", CASES)
def test_planned_memory(benchmark, record, tmp_path, case):
    length = 10 * max(4200, CASES[case][3].get("seq_len", 0))  # a tenth is held out, and fills one pass
    (tmp_path / "text.txt").write_text("".join(random.Random(0).choices("etaoin shrdlu", k=length)))

    def run():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure, case, tmp_path).result()

    parameters, planned, measured, history = benchmark.pedantic(run)
    assert history.losses[-1] < history.losses[0]
    figures = {"planned": planned, "measured": measured, "ratio": planned / measured}
    record("peak memory, MiB", run=case, parameters=parameters, **figures)

"""SmolLM2-135M's generation on the CPU, beside `transformers` and, if it is on PATH, llama.cpp. All take turns."""

import inspect
import json
import pydoc_data.topics
import shutil
import subprocess
import textwrap
import time
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.backends import operands

from .worker import Worker
from .writers import BFLOAT16, EAGER, EAGER_FLOAT32, INT8, SMOLLM2, TASKS, Writer

MODEL = "HuggingFaceTB/SmolLM2-135M"
MODES, LLAMA_CPP = (INT8, BFLOAT16, EAGER, EAGER_FLOAT32), "llama.cpp Q8_0"
ROUNDS = 7
PAUSE = 0.1
"""Lets the last contender's threads stop spinning."""
TEXTS = {"code": inspect.getsource(textwrap), "prose": pydoc_data.topics.topics["types"][:20000]}


@pytest.fixture(scope="module")
def threads():
    return rb.get_backend("cpu").threads


@pytest.fixture(scope="module")
def writers(threads):
    with ExitStack() as stack:
        workers = {mode: stack.enter_context(Worker(Writer)) for mode in MODES}
        for mode, worker in workers.items():
            worker.call("open", MODEL, mode, "cpu", threads)
        yield workers


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    if not shutil.which("llama-bench"):
        return None
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    rb.load(MODEL, "cpu").export(path, "q8_0")
    return path


def llama_cpp_seconds(gguf, threads, task):
    """By its own clock, which leaves out tokenizing and sampling. Flash attention is the faster setting."""
    if task.batch > 1:
        command = "llama-batched-bench", "-npl", task.batch, "-npp", task.prompt, "-ntg", task.new, "-c", 2048
        command += "-fa", "on", "--output-format", "jsonl"
    else:
        prompt, new = (0, task.new) if task.new > 1 else (task.prompt, 0)
        command = "llama-bench", "-p", prompt, "-n", new, "-fa", 1, "-r", 1, "-o", "jsonl"
    printed = subprocess.run(list(map(str, (*command, "-m", gguf, "-t", threads))), capture_output=True, check=True)
    report = json.loads(printed.stdout.strip().splitlines()[-1])
    return report["t"] if task.batch > 1 else report["avg_ns"] / 1e9


@pytest.mark.parametrize("name", TASKS)
def test_generation(benchmark, record, writers, gguf, threads, name):
    task, times = TASKS[name], {mode: [] for mode in (*MODES, *[LLAMA_CPP] * bool(gguf))}
    for worker in writers.values():
        worker.call("time", replace(task, new=min(task.new, 4)))

    def turn(mode):
        time.sleep(PAUSE)
        times[mode] += (
            [llama_cpp_seconds(gguf, threads, task)] if mode == LLAMA_CPP else writers[mode].call("time", task)
        )

    def peers_turns():
        for mode in list(times)[1:]:
            turn(mode)

    benchmark.pedantic(lambda: turn(INT8), setup=peers_turns, rounds=ROUNDS)
    speeds = {mode: task.tokens / median(seconds) for mode, seconds in times.items()}
    ratios = {"bfloat16 / transformers": speeds[BFLOAT16] / max(speeds[EAGER], speeds[EAGER_FLOAT32])}
    if gguf:
        ratios["int8 / llama.cpp"] = speeds[INT8] / speeds[LLAMA_CPP]
    record("generation, tokens/s", task=name, **speeds, **ratios)
    if name == list(TASKS)[-1]:
        record("generation, peak MiB", **{mode: worker.call("peak_mib") for mode, worker in writers.items()})


OTHER_CASES = {
    "4,096-token prompt": (SMOLLM2, 4096),
    "32 experts, top 4": (replace(SMOLLM2, n_layers=12, n_experts=32, experts_per_token=4, expert_d_ff=384), 512),
}


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", OTHER_CASES)
def test_other_cases(benchmark, record, name, quantize):
    """Ours alone, with random weights: the prompt's speed up to the first piece, and the speed from there on."""
    (config, length), rng = OTHER_CASES[name], np.random.default_rng(0)
    noise = rng.normal(0, 0.05, 1_000_003).astype(operands.BFLOAT16)

    def weights(_, shape):
        return np.resize(noise, shape) if len(shape) > 1 else np.ones(shape)

    lm = rb.TransformerLm(config, "cpu", "bfloat16", weights=weights, quantize=quantize)
    lm.tokenizer = rb.Tokenizer.char([letters := "abcdefghijklmnopqrstuvwxyz"])
    prompt = "".join(rng.choice(list(letters), length))
    lm.generate(prompt[:100], 2)
    times = benchmark.pedantic(lambda: [time.perf_counter(), *(time.perf_counter() for _ in lm.stream(prompt, 65))])
    speeds = dict(prefill=length / (times[1] - times[0]), decode=64 / (times[-1] - times[1]))
    record("other cases, tokens/s", case=name, weights=quantize or "bfloat16", **speeds)


@pytest.mark.parametrize("name", TEXTS)
def test_int8_perplexity(benchmark, record, tmp_path, name):
    (file := tmp_path / "text.txt").write_text(TEXTS[name], "utf-8")

    def measured(precision, quantize=None):
        return rb.load(MODEL, "cpu", precision, quantize=quantize).evaluate(file, seq_len=512)

    exact, narrow = measured("float32"), measured("bfloat16")
    quantized = benchmark.pedantic(measured, ("bfloat16", "int8"), rounds=1)
    figures = {"float32": exact, "bfloat16": narrow, "int8": quantized}
    change = quantized["perplexity"] / exact["perplexity"] - 1
    cells = {kind: f"{report['perplexity']:.3f}" for kind, report in figures.items()}
    record("perplexity", text=name, tokens=exact["tokens"], **cells, **{"int8 against float32": f"{change:+.2%}"})

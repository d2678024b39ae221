"""A LoRA run on SmolLM2-135M-Instruct: its speed and memory beside transformers with peft, and what it learns."""

import time
from contextlib import ExitStack
from statistics import median

import numpy as np
import pytest

import rustingbrain as rb

from .conversations import DESKS, conversations
from .tuners import MODEL, N_EXAMPLES, PEERS, UNSHARED, Tuner
from .worker import OURS, Worker

MODES = (OURS, UNSHARED, *PEERS)
WARM_STEPS, ROUNDS, PAUSE = 2, 5, 0.05
N_HELD_OUT = 48


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_lora_speed(benchmark, record, precision):
    if precision not in ("float32", rb.get_backend("cpu").best_precision):
        pytest.skip("this processor has no bfloat16 products")
    speeds, losses = {mode: [] for mode in MODES}, {mode: [] for mode in MODES}
    with Worker(Tuner) as worker:  # our kernels compile once an installation, which takes memory
        worker.call("open", OURS, precision)
        worker.call("time", 1)
    with ExitStack() as stack:
        workers = {mode: stack.enter_context(Worker(Tuner)) for mode in MODES}
        for mode, worker in workers.items():
            worker.call("open", mode, precision)
            losses[mode].append(worker.call("time", WARM_STEPS)[1])

        def turn(*modes):
            for mode in modes:
                time.sleep(PAUSE)
                speed, loss = workers[mode].call("time", 1)
                speeds[mode].append(speed)
                losses[mode].append(loss)

        benchmark.pedantic(lambda: turn(OURS), setup=lambda: turn(*MODES[1:]), rounds=ROUNDS)
        peaks = {mode: worker.call("peak_mib") for mode, worker in workers.items()}

    for mode in PEERS:  # they have the same batches, and differ in the random start of A
        np.testing.assert_allclose(losses[mode], losses[UNSHARED], rtol=0.1)
    fastest = max(median(speeds[mode]) for mode in PEERS)
    for mode in MODES:
        speed = median(speeds[mode])
        row = {"tokens/s": speed, "to peft's best": speed / fastest, "peak MiB": peaks[mode]}
        record(f"LoRA steps, {precision}", contender=mode, **row)


def test_lora_answers(benchmark, record, tmp_path):
    import peft
    import torch

    found = conversations(N_EXAMPLES + N_HELD_OUT)
    prompts, wanted = zip(*((x["messages"][:1], x["messages"][1]["content"]) for x in found[N_EXAMPLES:]), strict=True)

    def score(name, lm):
        answers = [lm.chat(prompt, max_new_tokens=40, temperature=0) for prompt in prompts]
        pairs = list(zip(answers, wanted, strict=True))
        right_desk = sum(any(desk in answer and desk in truth for desk in DESKS.values()) for answer, truth in pairs)
        row = {"right desk": right_desk, "exact": sum(answer == truth for answer, truth in pairs)}
        record(f"Answers to {N_HELD_OUT} held-out complaints", model=name, **row, first=repr(answers[0][:100]))

    score("before", rb.load(MODEL, "cpu"))
    tuned = benchmark.pedantic(rb.finetune, (MODEL, found[:N_EXAMPLES], tmp_path / "lora"), {"backend": "cpu"})
    tuned.model.save(tmp_path / "merged")
    for name in ("lora", "merged"):
        score(name, rb.load(tmp_path / name, "cpu"))

    lm = rb.load(tmp_path / "lora", "cpu", "float32")
    ids = lm.tokenizer.chat_example(found[-1]["messages"])[0][None]
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "lora", dtype=torch.float32)
    others = {"peft": theirs(torch.tensor(ids).long()).logits.detach().numpy()}
    others["merged"] = rb.load(tmp_path / "merged", "cpu", "float32").logits(ids)
    differences = {name: f"{np.abs(logits - lm.logits(ids)).max():.1e}" for name, logits in others.items()}
    record("Largest difference from our adapter's float32 logits", **differences)

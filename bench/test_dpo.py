"""examples/extending/dpo.py: its step on `small` in float32 beside PyTorch's, and what it teaches SmolLM2."""

import time
from contextlib import ExitStack
from statistics import median

import numpy as np

import rustingbrain as rb
from examples.extending import dpo
from examples.extending.dpo import BETA, dpo_loss

from .conversations import DESKS, conversations
from .worker import LEARNING_RATE, OURS, Worker, peak_resident_mib
from .workloads import SHAPES

CONFIG, PAIRS, SEQ_LEN, PROMPT = SHAPES["small"].config, 4, 256, 64
MODES, ROUNDS, PAUSE = (OURS, "eager", "compiled"), 9, 0.05


def batch(step):
    rng = np.random.default_rng(step)
    ids = rng.integers(CONFIG.vocab_size, size=(PAIRS, 2, SEQ_LEN + 1))
    targets = np.where(np.arange(SEQ_LEN) < PROMPT, -100, ids[..., 1:])
    return ids[..., :-1].copy(), targets, rng.normal(-9 * (SEQ_LEN - PROMPT), 1, (PAIRS, 2)).astype(np.float32)


class Tuner:
    """For a Worker. Both sides start from the same weights."""

    def open(self, mode):
        lm = rb.TransformerLm(CONFIG, "cpu" if mode == OURS else "numpy", "float32")
        if mode == OURS:
            trainer = rb.Trainer(lm, rb.AdamW(LEARNING_RATE), loss=dpo_loss)
            self.step, self.gradients = trainer.step, trainer.gradients
            return
        import torch
        from torch.nn import functional as F

        from . import peer

        trainer = peer.Trainer(CONFIG, "cpu", "float32", "eager", LEARNING_RATE)
        model = trainer.model
        model.load_state_dict({name: torch.from_numpy(value) for name, value in lm.state_dict().items()})

        def loss(inputs, targets, reference):
            logits = model.logits(inputs.flatten(0, 1))[0]
            losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
            gains = -losses.view_as(targets).sum(-1) - reference
            return -F.logsigmoid(BETA * (gains[:, 0] - gains[:, 1])).mean()

        loss = torch.compile(loss, dynamic=False) if mode == "compiled" else loss

        def gradients(*arrays):
            found = torch.autograd.grad(loss(*trainer.uploaded(*arrays)), trainer.parameters)
            return {name: x.numpy() for (name, _), x in zip(model.named_parameters(), found, strict=True)}

        def step(*arrays):
            loss(*trainer.uploaded(*arrays)).backward()
            torch.nn.utils.clip_grad_norm_(trainer.parameters, 1.0, foreach=True)
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()

        self.step, self.gradients = step, gradients

    def first_gradients(self):
        return self.gradients(*batch(0))

    def time(self, step):
        arrays, start = batch(step), time.perf_counter()
        self.step(*arrays)
        return time.perf_counter() - start

    def peak_mib(self):
        return peak_resident_mib()


def test_dpo_step(benchmark, record):
    gradients = {}
    for mode in (OURS, "compiled"):  # this also fills both caches, so that compiling adds nothing to the peaks below
        with Worker(Tuner) as worker:
            worker.call("open", mode)
            gradients[mode] = worker.call("first_gradients")
    ours, theirs = gradients.values()
    error = max(np.linalg.norm(ours[name] - theirs[name]) / np.linalg.norm(theirs[name]) for name in theirs)
    assert error < 1e-4

    times = {mode: [] for mode in MODES}
    with ExitStack() as stack:
        workers = {mode: stack.enter_context(Worker(Tuner)) for mode in MODES}
        for mode, worker in workers.items():
            worker.call("open", mode)
            worker.call("time", 0)

        def turns():
            for mode, worker in workers.items():
                time.sleep(PAUSE)
                times[mode].append(worker.call("time", 1 + len(times[mode])))

        benchmark.pedantic(turns, rounds=ROUNDS)
        peaks = {f"{mode} MiB": worker.call("peak_mib") for mode, worker in workers.items()}
    ms = {mode: 1000 * median(each) for mode, each in times.items()}
    ratio = min(ms["eager"], ms["compiled"]) / ms[OURS]
    record("DPO step, ms", **ms, ratio=ratio, **peaks, **{"gradients' error": f"{error:.1e}"})


def test_dpo_on_smollm2(benchmark, record):
    """The rejected answer passes a complaint to the wrong desk."""
    rng, pairs = np.random.default_rng(0), []
    for example in conversations(260):
        asked, chosen = (message["content"] for message in example["messages"][:2])
        desks = [f"{clerk} in {team}" for team, clerk in DESKS.items()]
        right = next(desk for desk in desks if desk in chosen)
        wrong = rng.choice([desk for desk in desks if desk != right])
        pairs.append(dict(prompt=asked, chosen=chosen, rejected=chosen.replace(right, wrong)))
    lm = rb.load("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu")
    before = dpo.accuracy(lm, pairs[200:])
    history = benchmark.pedantic(lambda: dpo.train(lm, pairs[:200], steps=25, progress=False))
    after = dpo.accuracy(lm, pairs[200:])
    record("DPO, held-out accuracy", before=before, after=after, loss=history.loss, seconds=history.seconds)
    assert after > before

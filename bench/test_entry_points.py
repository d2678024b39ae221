"""Every way in that has no benchmark of its own, at a usual size and ten times that, beside a peer or a floor.

Warm is a Python call, the best of two. Cold is the whole command, with its kernels cached.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
from transformers import AutoModelForCausalLM

import rustingbrain as rb

from .corpus import write_text

CONFIG = rb.LmConfig(vocab_size=4000, d_model=256, n_layers=4, n_heads=4, n_kv_heads=2, max_seq_len=8192)
SEQ_LEN = 256

each_scale = pytest.mark.parametrize("scale", [1, 10])


def seconds(call, rounds=2):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def python(*arguments):
    return lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def command(*arguments):
    return python("-m", "rustingbrain", *arguments)


@pytest.fixture
def entry_point(benchmark, record):
    def measure(name, warm, cold, other_name, other):
        ours, theirs = seconds(warm) if warm else None, seconds(other)
        whole = benchmark.pedantic(seconds, (cold, 1 if warm else 3)) if cold else None
        times = {"warm": ours, "cold": whole, "its time": theirs}
        cells = {key: "" if value is None else f"{value:.3f}" for key, value in times.items()}
        record("entry points, seconds", entry_point=name, **cells, beside=other_name, times=theirs / (ours or whole))

    return measure


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, lm = tmp_path_factory.mktemp("entry_points"), rb.TransformerLm(CONFIG, "cpu")
    write_text(folder / "text.txt", 1 << 20, "lines", seed=1)
    lm.tokenizer = rb.Tokenizer.bpe([(folder / "text.txt").read_text()], CONFIG.vocab_size)
    lm.save(folder / "model")
    theirs = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=getattr(torch, lm.precision))
    return folder, lm, theirs.requires_grad_(False), (folder / "text.txt").read_text()


@pytest.mark.parametrize("arguments", ["", "--help", "train --help"])
def test_start(entry_point, arguments):
    ours = command(*arguments.split()) if arguments else python("-c", "import rustingbrain")
    entry_point(f"`{arguments or 'import rustingbrain'}`", None, ours, "starting Python", python("-c", ""))


@each_scale
def test_tokenizer(entry_point, tmp_path, saved, scale):
    write_text(tmp_path / "text.txt", scale * 10**6, "lines", seed=2)
    text, library = (tmp_path / "text.txt").read_text(), tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = saved[1].tokenizer.inner.pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=8000, min_frequency=2, show_progress=False)
    theirs = "tokenizers", lambda: library.train_from_iterator(text.splitlines(), trainer)
    entry_point(f"Learn BPE, {scale} MB", lambda: rb.Tokenizer.bpe([text], 8000), None, *theirs)


@each_scale
def test_eval(entry_point, tmp_path, saved, scale):
    folder, lm, peer, text = saved
    (file := tmp_path / "text.txt").write_text(text[: scale * 25_000])

    def theirs():
        ids = torch.tensor(lm.tokenizer.inner.encode(file.read_text()).ids)
        for batch in ids[: len(ids) // SEQ_LEN * SEQ_LEN].view(-1, SEQ_LEN).split(8):
            peer(batch, labels=batch, use_cache=False)

    cold = command("eval", folder / "model", file, "--seq-len", SEQ_LEN)
    entry_point(f"`eval`, {25 * scale} kB", lambda: lm.evaluate(file, seq_len=SEQ_LEN), cold, "transformers", theirs)


@each_scale
def test_logits(entry_point, saved, scale):
    (_, lm, peer, _), ids = saved, np.random.default_rng(0).integers(CONFIG.vocab_size, size=(3 * scale, 200))
    theirs = "transformers", lambda: peer(torch.tensor(ids), use_cache=False).logits.float().numpy()
    entry_point(f"`logits`, {3 * scale} x 200", lambda: lm.logits(ids), None, *theirs)


@each_scale
def test_long_prompt(entry_point, saved, scale):
    folder, lm, peer, text = saved
    ids = torch.tensor(lm.tokenizer.encode(text[:99_000])[None, : 700 * scale]).long()
    prompt, options = lm.tokenizer.decode(ids[0]), dict(max_new_tokens=32, do_sample=False)
    cold = command("generate", folder / "model", prompt, "--max-new-tokens", 32, "--temperature", 0)
    ours, theirs = (lambda: lm.generate(prompt, 32, temperature=0)), (lambda: peer.generate(ids, **options))
    entry_point(f"`generate` 32 after {700 * scale:,}", ours, cold, "transformers", theirs)


@each_scale
@pytest.mark.parametrize("name", ["save", "load", "resume"])
def test_storing(entry_point, tmp_path, saved, name, scale):
    out, text = tmp_path / "run", saved[0] / "text.txt"
    shape = dict(d_model=512, n_layers=3 * scale, n_heads=8, d_ff=1408, seq_len=8, batch_size=1, val_fraction=0)
    lm = rb.train(text, out, steps=1, tokenizer="byte", progress=False, **shape).model
    title = f"{name.capitalize()}, {lm.n_parameters / 1e6:.0f}M"

    def opened():
        """transformers only maps the file, so each tensor is read once."""
        return [weight.sum() for weight in AutoModelForCausalLM.from_pretrained(out).state_dict().values()]

    if name == "save":
        peer = AutoModelForCausalLM.from_pretrained(out)
        entry_point(
            title, lambda: lm.save(tmp_path / "a"), None, "transformers", lambda: peer.save_pretrained(tmp_path / "b")
        )
    elif name == "load":
        entry_point(title, lambda: rb.load(out), None, "transformers", opened)
    else:
        floor = "reading it and saving", lambda: ([f.read_bytes() for f in out.glob("checkpoints/*/*")], lm.save(out))
        cold = command("train", "--out", out, "--resume")  # which also writes a sample
        entry_point(title, lambda: lm.fit(text, out=out, resume=True, progress=False), cold, *floor)


@each_scale
def test_predict(entry_point, tmp_path, scale):
    rng, n = np.random.default_rng(0), 100_000 * scale
    table = pd.DataFrame(rng.normal(size=(n, 6)).round(3), columns=list("abcdef"))
    table["town"], file = rng.choice(["Ayr", "Bath", "Cork"], n), tmp_path / "table.csv"
    table.to_csv(file, index=False)
    model = rb.fit_table(table[:500].eval("y = a + b"), "y", out=tmp_path / "model", epochs=3, progress=False)
    floor = "pandas reading and writing it", lambda: pd.read_csv(file).assign(y=rng.random(n)).to_csv(index=False)
    cold = command("predict", tmp_path / "model", file)
    entry_point(f"`predict`, {n:,} rows", lambda: list(model.predict_csv(file)), cold, *floor)


@each_scale
def test_plot(entry_point, tmp_path, saved, scale):
    out, n = tmp_path / "run", 20_000 * scale
    rb.train(saved[0] / "text.txt", out, steps=2, tokenizer="byte", progress=False)
    line = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    losses = 3 + np.random.default_rng(0).random(n)
    lines = (line | {"step": i + 1, "tokens": i, "loss": loss} for i, loss in enumerate(losses.tolist()))
    Path(out, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    def theirs():
        frame = pd.read_json(out / "metrics.jsonl", lines=True)
        for ax, key in zip(rb.plots.panels(4), ["loss", "learning_rate", "gradient_norm", "seconds"], strict=True):
            ax.plot(frame["tokens"], frame[key])
        ax.figure.savefig(tmp_path / "b.png")

    ours = (lambda: rb.plots.runs(out).savefig(tmp_path / "a.png")), command("plot", out)
    entry_point(f"`plot`, {n:,} steps", *ours, "pandas and Matplotlib", theirs)

"""Runs llama.cpp's programs, if they are on PATH."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest


def _run(program, model, *arguments):
    if not shutil.which(program):
        pytest.skip(f"{program} of llama.cpp is not on PATH")
    done = subprocess.run([program, "-m", model, *map(str, arguments)], capture_output=True, check=False)
    printed = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 0, printed[-3000:]
    return printed


def _text_file(model, text):
    file = model.with_suffix(".txt")
    file.write_bytes(text.encode())
    return file


def tokenize(model, text):
    printed = _run("llama-tokenize", model, "-f", _text_file(model, text), "--ids", "--no-escape", "--log-disable")
    return json.loads(re.search(r"^\[.*\]", printed, re.MULTILINE)[0])


def last_logits(model, text):
    folder = model.with_suffix(".logits")
    options = "--save-logits", "--logits-output-dir", folder, "--tensor-filter", "none", "--no-warmup", "-t", 1
    _run("llama-debug", model, "-p", text, "-c", 256, *options)
    return np.fromfile(folder / f"llamacpp-{model.stem}.bin", np.float32)


def perplexity(model, text, window, n_windows):
    """From the log-probabilities that llama-perplexity saves: it can exit before its logger prints the result."""
    file = model.with_suffix(".logprobs")
    options = "-c", window, "-b", window, "--chunks", n_windows, "--no-escape", "--no-warmup", "-t", 1
    _run("llama-perplexity", model, "-f", _text_file(model, text), "--save-all-logits", file, *options)
    with file.open("rb") as saved:
        assert saved.read(8) == b"_logits_"
        saved_window, vocab_size, saved_windows = np.fromfile(saved, np.int32, 3)
        assert (saved_window, saved_windows) == (window, n_windows)
        ids = np.fromfile(saved, np.int32, window * n_windows).reshape(n_windows, window)
        rows = np.fromfile(saved, [("scale", "f4"), ("least", "f4"), ("codes", "u2", vocab_size + vocab_size % 2)])
    targets = ids[:, window // 2 + 1 :].ravel()
    assert len(rows) == len(targets)
    logprobs = rows["least"] + rows["scale"] * rows["codes"][np.arange(len(rows)), targets]
    return float(np.exp(-logprobs.mean(dtype=np.float64)))


def our_perplexity(lm, text, window, n_windows):
    """By llama-perplexity's rule, which scores only the second half of each window."""
    losses = []
    for ids in lm.tokenizer.encode(text)[: window * n_windows].reshape(n_windows, window):
        logits = lm.logits([ids])[0, window // 2 : -1].astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), ids[window // 2 + 1 :]])
    return float(np.exp(np.mean(losses)))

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
    options = "-c", window, "-b", window, "--chunks", n_windows, "--no-escape", "--no-warmup", "-t", 1
    for _ in range(10):  # on a busy machine, about one run in eight exits before it has printed its last lines
        printed = _run("llama-perplexity", model, "-f", _text_file(model, text), *options)
        if found := re.search(r"Final estimate: PPL = ([\d.]+)", printed):
            return float(found[1])
    raise AssertionError(printed[-3000:])


def our_perplexity(lm, text, window, n_windows):
    """By llama-perplexity's rule, which scores only the second half of each window."""
    losses = []
    for ids in lm.tokenizer.encode(text)[: window * n_windows].reshape(n_windows, window):
        logits = lm.logits([ids])[0, window // 2 : -1].astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), ids[window // 2 + 1 :]])
    return float(np.exp(np.mean(losses)))

"""Network beside PyTorch and scikit-learn, in float32 with Adam. Contenders take turns."""

import os
import subprocess
import sys
import time
import warnings
from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np
import pytest
import torch
from sklearn.neural_network import MLPClassifier

import rustingbrain as rb
from rustingbrain.diagnostics.timing import time_calls

NETS = {
    "784-256-128-10": ([784, 256, 128, 10], 60000, 128),
    "2-16-1": ([2, 16, 1], 32000, 32),
    "30-64-64-3": ([30, 64, 64, 3], 32000, 64),
    "300-1000-500-7": ([300, 1000, 500, 7], 20000, 500),
}
"""Sizes, rows and batch size."""
SPIN = 0.3
"""Seconds for one contender's threads to stop spinning before the next one's start."""


def ours(sizes, x, y, batch_size):
    net = rb.Network(sizes, output="sigmoid" if sizes[-1] == 1 else "softmax", backend="cpu")
    return lambda: net.fit(x, y, 1, batch_size, rb.Adam(), progress=False), lambda: net.predict(x[:1])


def pytorch(sizes, x, y, batch_size, compiled=False):
    """With fused Adam and no DataLoader."""
    layers = [part for pair in pairwise(sizes) for part in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    net, binary = torch.nn.Sequential(*layers[:-1]), sizes[-1] == 1
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    loss = torch.nn.BCEWithLogitsLoss() if binary else torch.nn.CrossEntropyLoss()
    inputs, targets = torch.from_numpy(x), torch.from_numpy(y[:, None].astype(np.float32) if binary else y)

    def objective(x, y):
        return loss(net(x), y)

    def probabilities(x):
        return net(x).sigmoid() if binary else net(x).softmax(1)

    if compiled:
        torch.compiler.reset()
        objective, probabilities = (torch.compile(function, dynamic=False) for function in (objective, probabilities))

    def epoch():
        for rows in torch.randperm(len(x)).split(batch_size):
            optimizer.zero_grad()
            objective(inputs[rows], targets[rows]).backward()
            optimizer.step()

    def predict():
        with torch.inference_mode():
            return probabilities(torch.from_numpy(x[:1])).numpy()

    return epoch, predict


def scikit_learn(sizes, x, y, batch_size):
    net = MLPClassifier(sizes[1:-1], batch_size=batch_size, max_iter=1, alpha=0, warm_start=True)
    return lambda: net.fit(x, y), lambda: net.predict_proba(x[:1])


@pytest.mark.parametrize("name", NETS)
def test_epoch_and_single_row(benchmark, record, name):
    warnings.simplefilter("ignore")  # scikit-learn has not converged in one epoch
    (sizes, n_rows, batch_size), rng = NETS[name], np.random.default_rng(0)
    x, y = rng.random((n_rows, sizes[0]), np.float32), rng.integers(max(sizes[-1], 2), size=n_rows)
    builders = {
        "rustingbrain": ours,
        "PyTorch": pytorch,
        "compiled": partial(pytorch, compiled=True),
        "scikit-learn": scikit_learn,
    }
    contenders = {label: build(sizes, x, y, batch_size) for label, build in builders.items()}
    times = {label: ([], []) for label in contenders}

    def one_round():
        for label, calls in contenders.items():
            time.sleep(SPIN)
            for call, found in zip(calls, times[label], strict=True):
                found += time_calls(call, lambda _: None, 0.1, 1)

    benchmark.pedantic(one_round, rounds=7, warmup_rounds=1)
    for i, (title, unit) in enumerate([("Network, ms an epoch", 1e3), ("Network, µs to predict one row", 1e6)]):
        row = {label: unit * median(found[i][1:]) for label, found in times.items()}
        record(title, net=name, **row, ratio=min(list(row.values())[1:]) / row["rustingbrain"])


def test_xor_from_a_cold_start(benchmark, record, tmp_path):
    """The whole process, with no kernel ever compiled."""
    options = dict(env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, check=True, capture_output=True, cwd=tmp_path)
    script = "from examples.xor import train; train('tanh')"
    options["env"]["PYTHONPATH"] = os.getcwd()
    benchmark.pedantic(subprocess.run, ([sys.executable, "-c", script],), options, rounds=3)
    record("XOR from a cold start", seconds=benchmark.stats["max"])

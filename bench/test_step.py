"""The CPU's training step beside PyTorch's. Contenders take turns, so that a drifting machine slows them alike."""

import time
from contextlib import ExitStack
from statistics import median

import pytest

import rustingbrain as rb
from rustingbrain.diagnostics.kernels import product_ceiling

from .worker import OURS, Worker
from .workloads import SHAPES, drawn

MODES = (OURS, "eager", "compiled")
ROUNDS, TURN_SECONDS = 7, 0.5
PAUSE = 0.05
"""Lets the last contender's threads stop spinning."""

each_precision = pytest.mark.parametrize("precision", ["bfloat16", "float32"])


def compare(benchmark, record, table, name, workload, precision):
    backend = rb.get_backend("cpu")
    if precision not in ("float32", backend.best_precision):
        pytest.skip("this processor has no bfloat16 products")
    workload.trainer(backend, precision).step(*workload.batch(0))  # our kernels compile once an installation
    times, ceilings = {mode: [] for mode in MODES}, []
    with ExitStack() as stack:
        workers = {mode: stack.enter_context(Worker()) for mode in MODES}
        for mode, worker in workers.items():
            worker.call("open", workload, mode, "cpu", precision)
            worker.call("time", 0, 2)

        def turn(mode):
            times[mode] += workers[mode].call("time", TURN_SECONDS)

        def peers_turns():
            ceilings.append(product_ceiling(backend, precision, seconds=0.05))
            for mode in MODES[1:]:
                time.sleep(PAUSE)
                turn(mode)
            time.sleep(PAUSE)

        benchmark.pedantic(lambda: turn(OURS), setup=peers_turns, rounds=ROUNDS)
        peaks = {mode: worker.call("peak_mib") for mode, worker in workers.items()}

    speeds = {mode: workload.tokens / median(times[mode]) for mode in MODES}
    ratio = speeds[OURS] / max(speeds["eager"], speeds["compiled"])
    share = f"{speeds[OURS] * workload.flops_per_token / median(ceilings):.0%} of {median(ceilings) / 1e9:,.0f}"
    memory = {"MiB": peaks[OURS], "compiled MiB": peaks["compiled"]}
    record(f"{table}, {precision}, tokens/s", shape=name, **speeds, ratio=ratio, **{"GFLOP/s": share}, **memory)


@each_precision
@pytest.mark.parametrize("name", SHAPES)
def test_preset(benchmark, record, name, precision):
    compare(benchmark, record, "presets", name, SHAPES[name], precision)


@each_precision
@pytest.mark.parametrize("name", drawn(0))
def test_drawn(benchmark, record, request, name, precision):
    compare(benchmark, record, "drawn", name, drawn(request.config.getoption("draw"))[name], precision)

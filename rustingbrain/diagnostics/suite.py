"""The fixed benchmark suite, whose results compare across machines."""

import gc
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np

from ..api.lm import TransformerLm
from ..api.network import Network
from ..backends import NAMES, Backend, BackendUnavailableError, choose_dtype, get_backend
from ..backends.operands import Sampling
from ..inference.generation import Continuation, generate
from ..models.config import LmConfig
from . import kernels, machine
from .timing import time_calls, time_steps
from .workloads import SHAPES, Workload

ROUNDS = 3


@dataclass(frozen=True)
class Suite:
    """The portable backends run only the first workload of each kind."""

    version: int
    """Raise it with any change to what is timed."""
    training: dict[str, Workload]
    gpu_training: dict[str, Workload]
    """Too slow to wait for on a CPU."""
    generation: dict[str, Workload]
    """A batch of prompts of 16 tokens, each continued to seq_len."""
    network: tuple[int, ...]
    """The sizes of a Network to fit, whose rows count as tokens."""
    profiled: tuple[str, ...]
    round_seconds: float


SUITE = Suite(
    version=1,
    training=SHAPES,
    gpu_training={"base-8x1024": Workload(SHAPES["base"].config, 8, 1024)},
    generation={name: Workload(SHAPES[name].config, 1, 80) for name in ("tiny", "base")},
    network=(784, 256, 128, 10),
    profiled=("moe", "base-8x1024"),
    round_seconds=0.5,
)
PROMPT_TOKENS = 16
NETWORK_BATCH, NETWORK_BATCHES = 128, 200


def bench(
    backend: str | Backend | None = None,
    precision: str | None = None,
    *,
    threads: int | None = None,
    profile: bool = False,
    report: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Run the suite on one backend or on all that this machine has, in float32 and in the best or the given precision.

    `profile` breaks every training step down by kernel, not only those of the suite's own choice.
    """
    if precision == "float8":
        raise ValueError("The suite runs in float32 and bfloat16. In a checkout, make gpu-report times float8.")
    results = []
    for name in [backend] if backend else list(NAMES):
        # Each workload opens the backend afresh, which resets its peak memory.
        opened = partial(get_backend, name, threads=threads)
        with suppress(*[] if backend else [BackendUnavailableError]):
            device = opened()
            for each in dict.fromkeys(["float32", choose_dtype(device, precision or "auto").name]):
                results.append(_measure(opened, each, profile, report))
    return {
        "suite_version": SUITE.version,
        "hardware": machine.hardware(),
        "versions": machine.versions(),
        "results": results,
    }


def _measure(
    opened: Callable[[], Backend], precision: str, profile: bool, report: Callable[[str], None]
) -> dict[str, Any]:
    backend = opened()
    dtype, portable = choose_dtype(backend, precision), backend.name in ("numpy", "cupy")
    report(f"{backend.name} {precision}: ceilings")
    flops = kernels.product_ceiling(backend, precision, SUITE.round_seconds)
    bandwidth = kernels.copy_ceiling(backend, SUITE.round_seconds)
    datasheet, rows = backend.datasheet_flops(dtype), []

    def train(name: str, workload: Workload) -> dict[str, Any]:
        row = _train(opened, precision, workload)
        if profile or portable or name in SUITE.profiled:
            times = kernels.profile(opened(), precision, workload, flops, bandwidth, SUITE.round_seconds / 10)
            row["kernels"] = [asdict(entry) for entry in times]
        return row | of_peak(row, workload.flops_per_token)

    def fit(_: str, sizes: tuple[int, ...]) -> dict[str, Any]:
        row, products = _fit(opened, precision, sizes), [a * b for a, b in pairwise(sizes)]
        return row | of_peak(row, 6 * sum(products) - 2 * products[0])  # the inputs get no gradient

    def of_peak(row: dict[str, Any], flop_each: int) -> dict[str, Any]:
        achieved = row["tokens_per_second"] * flop_each
        return {"share_of_ceiling": achieved / flops, "share_of_datasheet": datasheet and achieved / datasheet}

    def continue_prompts(_: str, workload: Workload) -> dict[str, Any]:
        row = _generate(opened, precision, workload)
        return row | {
            "share_of_ceiling": row["tokens_per_second"] * workload.active_weights * dtype.itemsize / bandwidth
        }

    tasks: list[tuple[str, Callable[..., dict[str, Any]], dict[str, Any]]] = [
        ("train", train, SUITE.training | ({} if backend.xp is np else SUITE.gpu_training)),
        ("generate", continue_prompts, SUITE.generation),
        ("fit", fit, {"-".join(map(str, SUITE.network)): SUITE.network}),
    ]
    for task, measure, workloads in tasks:
        for name in list(workloads)[: 1 if portable else None]:
            report(f"{backend.name} {precision}: {task} {name}")
            try:
                rows.append({"task": task, "workload": name} | measure(name, workloads[name]))
            except MemoryError as error:
                rows.append({"task": task, "workload": name, "error": str(error) or "out of memory"})
    return {
        "backend": backend.name,
        "precision": precision,
        "kernel_path": backend.describe(),
        "threads": getattr(backend, "threads", None),
        "product_flops": flops,
        "copy_bytes_per_second": bandwidth,
        "datasheet_flops": datasheet,
        "rows": rows,
    }


def _train(opened: Callable[[], Backend], precision: str, workload: Workload) -> dict[str, Any]:
    def prepare(backend: Backend) -> Any:
        trainer = workload.trainer(backend, precision)
        time_steps(trainer, workload, 0, 2)
        return trainer

    # A small step first: compiling under tracemalloc is slow, and would count as memory.
    small = Workload(replace(workload.config, n_layers=1, vocab_size=256), 1, 16)
    small.trainer(opened(), precision).step(*small.batch(0))
    trainer, peak = _with_peak(opened, prepare)
    return _row(workload.tokens, time_steps(trainer, workload, SUITE.round_seconds, ROUNDS), peak)


def _generate(opened: Callable[[], Backend], precision: str, workload: Workload) -> dict[str, Any]:
    prompts, n_new = workload.batch(0)[0][:, :PROMPT_TOKENS].tolist(), workload.seq_len - PROMPT_TOKENS
    rng, allowed = np.random.default_rng(0), np.arange(workload.config.vocab_size)

    def prepare(backend: Backend, config: LmConfig = workload.config) -> Callable[[], Any]:
        lm = TransformerLm(config, backend, precision)

        def call() -> object:
            batch = [Continuation(list(prompt), rng) for prompt in prompts]
            return list(generate(lm, batch, n_new, Sampling(temperature=0), allowed))

        call()
        return call

    prepare(opened(), replace(workload.config, n_layers=1))
    call, peak = _with_peak(opened, prepare)
    return _row(len(prompts) * n_new, time_calls(call, lambda _: None, SUITE.round_seconds, ROUNDS), peak)


def _fit(opened: Callable[[], Backend], precision: str, sizes: tuple[int, ...]) -> dict[str, Any]:
    rng, n_rows = np.random.default_rng(0), NETWORK_BATCH * NETWORK_BATCHES
    x, y = rng.random((n_rows, sizes[0]), np.float32), rng.integers(sizes[-1], size=n_rows)

    def prepare(backend: Backend) -> Callable[[], Any]:
        net = Network(sizes, output="softmax", backend=backend, precision=precision)
        call = partial(net.fit, x, y, 1, NETWORK_BATCH, progress=False)
        call()
        return call

    prepare(opened())
    call, peak = _with_peak(opened, prepare)
    return _row(n_rows, time_calls(call, lambda _: None, SUITE.round_seconds, ROUNDS), peak)


def _with_peak(opened: Callable[[], Backend], prepare: Callable[[Backend], Any]) -> tuple[Any, int]:
    """The most bytes of arrays held while preparing: on the device, or as NumPy reports them to tracemalloc."""
    gc.collect()
    backend = opened()
    tracemalloc.start()
    try:
        return prepare(backend), backend.peak_memory() or tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _row(tokens: int, times: list[float], peak: int) -> dict[str, Any]:
    typical = median(times)
    spread = (max(times) - min(times)) / typical
    return {"tokens_per_second": tokens / typical, "seconds": typical, "spread": spread, "peak_bytes": peak}

"""The fixed benchmark suite, whose results compare across machines."""

import gc
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from ..api.lm import TransformerLm
from ..backends import NAMES, Backend, BackendUnavailableError, choose_dtype, get_backend
from ..inference.generation import generate
from ..inference.sampling import Sampling
from ..models.config import LmConfig
from . import kernels, machine
from .timing import time_calls, time_steps
from .workloads import SHAPES, Workload

ROUNDS = 3


@dataclass(frozen=True)
class Suite:
    version: int
    """Raise it with any change to what is timed."""
    training: dict[str, Workload]
    gpu_training: dict[str, Workload]
    """Too slow to wait for on a CPU."""
    generation: dict[str, Workload]
    """A batch of prompts of 16 tokens, each continued to seq_len."""
    portable: str
    """The one workload of each kind that the portable backends run."""
    profiled: tuple[str, ...]
    round_seconds: float


SUITE = Suite(
    version=1,
    training=SHAPES,
    gpu_training={"base-8x1024": Workload(SHAPES["base"].config, 8, 1024)},
    generation={name: Workload(SHAPES[name].config, 1, 80) for name in ("tiny", "base")},
    portable="tiny",
    profiled=("moe", "base-8x1024"),
    round_seconds=0.5,
)
PROMPT_TOKENS = 16


def bench(
    backend: str | None = None,
    precision: str | None = None,
    *,
    threads: int | None = None,
    profile: bool = False,
    report: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Run the suite on one backend or on all that this machine has, in float32 and in the best or the given precision.

    `profile` breaks every training step down by kernel, not only those of the suite's own choice.
    """
    results = []
    for name in [backend] if backend else NAMES:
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

    training = SUITE.training | ({} if backend.xp is np else SUITE.gpu_training)
    for task, workloads in (("train", training), ("generate", SUITE.generation)):
        for name in [SUITE.portable] if portable else workloads:
            report(f"{backend.name} {precision}: {task} {name}")
            workload, row = workloads[name], dict[str, Any](task=task, workload=name)
            try:
                row |= (_train if task == "train" else _generate)(opened, precision, workload)
                speed = row["tokens_per_second"]
                if task == "generate":
                    row["share_of_ceiling"] = speed * workload.active_weights * dtype.itemsize / bandwidth
                else:
                    row["share_of_ceiling"] = speed * workload.flops_per_token / flops
                    row["share_of_datasheet"] = datasheet and speed * workload.flops_per_token / datasheet
                    if profile or portable or name in SUITE.profiled:
                        times = kernels.profile(
                            opened(), precision, workload, flops, bandwidth, SUITE.round_seconds / 10
                        )
                        row["kernels"] = [asdict(entry) for entry in times]
            except MemoryError as error:
                row["error"] = str(error) or "out of memory"
            rows.append(row)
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
    rngs, allowed = [np.random.default_rng(0)] * len(prompts), np.arange(workload.config.vocab_size)

    def prepare(backend: Backend, config: LmConfig = workload.config) -> Callable[[], Any]:
        lm = TransformerLm(config, backend, precision)
        call = partial(generate, lm, prompts, rngs, n_new, Sampling(temperature=0), allowed, None)
        call()
        return call

    prepare(opened(), replace(workload.config, n_layers=1))
    call, peak = _with_peak(opened, prepare)
    return _row(len(prompts) * n_new, time_calls(call, lambda _: None, SUITE.round_seconds, ROUNDS), peak)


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

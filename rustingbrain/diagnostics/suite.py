"""The fixed benchmark suite, whose results compare across machines."""

import gc
import tracemalloc
from collections.abc import Callable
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
from ..checks import known_names
from ..inference.generation import Continuation, generate
from ..models.config import LmConfig
from ..runs.settings import STEP_SETTINGS
from . import kernels, machine
from .timing import time_calls, time_steps
from .workloads import SHAPES, Workload

ROUNDS = 3
PORTABLE = ("numpy", "cupy")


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
    **settings: Any,
) -> dict[str, Any]:
    """Run the suite on one backend or on all that this machine has, in float32 and in the best or the given precision.

    With `settings` of `rb.train`, such as preset, d_model or batch_size, it times that training step alone, on the
    backend and in the precision that `train` would take. `profile` breaks every training step down by kernel, not only
    those of the suite's own choice. `report` gets a line for each finished row. After Ctrl-C the result has the rows
    that were finished, and "interrupted".
    """
    known_names("setting of bench", settings, STEP_SETTINGS)
    if precision == "float8" and (profile or not settings):
        raise ValueError("float8 is timed only for a shape of your own, such as --preset base, and without --profile.")
    results: list[dict[str, Any]] = []
    whole = {"suite_version": SUITE.version, "hardware": machine.hardware(), "versions": machine.versions()}
    try:
        for name in [backend or "auto"] if backend or settings else list(NAMES):
            # Each workload opens the backend afresh, which resets its peak memory.
            opened = partial(get_backend, name, threads=threads)
            try:
                device = opened()
            except BackendUnavailableError:
                if backend:
                    raise
                continue
            best = choose_dtype(device, precision or "auto").name if precision != "float8" else precision
            own = Workload.of_train(device, best, settings) if settings else None
            for each in [best] if own else dict.fromkeys(["float32", best]):
                results.append(result := _heading(device, each))
                tasks = _tasks(device, own, " ".join(f"{name}={value}" for name, value in sorted(settings.items())))
                for task, name, workload in tasks:
                    report(_measure(opened, result, task, name, workload, profile))
    except KeyboardInterrupt:
        whole["interrupted"] = True
    return whole | {"results": [result for result in results if result["rows"]]}


def _heading(backend: Backend, precision: str) -> dict[str, Any]:
    """The ceilings here are the highest that any row saw."""
    return {
        "backend": backend.name,
        "precision": precision,
        "kernel_path": backend.describe(),
        "threads": getattr(backend, "threads", None),
        "product_flops": 0.0,
        "copy_bytes_per_second": 0.0,
        "datasheet_flops": backend.datasheet_flops(choose_dtype(backend, precision)),
        "rows": [],
    }


def _tasks(backend: Backend, own: Workload | None, own_name: str) -> list[tuple[str, str, Any]]:
    if own:
        return [("train", own_name, own)]
    kinds: dict[str, dict[str, Any]] = {
        "train": SUITE.training | ({} if backend.xp is np else SUITE.gpu_training),
        "generate": SUITE.generation,
        "fit": {"-".join(map(str, SUITE.network)): SUITE.network},
    }
    n = 1 if backend.name in PORTABLE else None
    return [(task, *named) for task, workloads in kinds.items() for named in list(workloads.items())[:n]]


def _measure(
    opened: Callable[[], Backend], result: dict[str, Any], task: str, name: str, workload: Any, profile: bool
) -> str:
    """Adds a row to the result, and says it in a line.

    A busy machine's speed drifts, so the row's ceiling is timed just before and just after it, and is the higher.
    """
    precision, seconds = result["precision"], SUITE.round_seconds / 2
    label = f"{result['backend']} {precision}: {task} {name}"
    profiled = task == "train" and (profile or result["backend"] in PORTABLE or name in SUITE.profiled)

    def ceilings() -> tuple[float, float]:
        flops = kernels.product_ceiling(opened(), precision, seconds)
        measured = task == "generate" or profiled or not result["copy_bytes_per_second"]
        return flops, kernels.copy_ceiling(opened(), seconds) if measured else result["copy_bytes_per_second"]

    try:
        before = ceilings()
        measure: Any = {"train": _train, "generate": _generate, "fit": _fit}[task]
        row = measure(opened, precision, workload)
        flops, bandwidth = map(max, before, ceilings())
        if profiled:
            times = kernels.profile(opened(), precision, workload, flops, bandwidth, SUITE.round_seconds / 10)
            row["kernels"] = [asdict(entry) for entry in times]
    except MemoryError as error:
        result["rows"].append({"task": task, "workload": name, "error": str(error) or "out of memory"})
        return f"{label}: out of memory"
    result["product_flops"] = max(result["product_flops"], flops)
    result["copy_bytes_per_second"] = max(result["copy_bytes_per_second"], bandwidth)

    speed, datasheet = row["tokens_per_second"], result["datasheet_flops"]
    if task == "generate":
        weight_bytes = workload.active_weights * (2 if precision == "bfloat16" else np.dtype(precision).itemsize)
        row["share_of_ceiling"] = speed * weight_bytes / bandwidth
    else:
        achieved = speed * (workload.flops_per_token if task == "train" else _network_flops(workload))
        row |= {"share_of_ceiling": achieved / flops, "share_of_datasheet": datasheet and achieved / datasheet}
    result["rows"].append({"task": task, "workload": name} | row)
    return f"{label}: {speed:,.0f} tokens/s, {row['share_of_ceiling']:.0%} of the ceiling"


def _network_flops(sizes: tuple[int, ...]) -> int:
    products = [a * b for a, b in pairwise(sizes)]
    return 6 * sum(products) - 2 * products[0]  # the inputs get no gradient


def _train(opened: Callable[[], Backend], precision: str, workload: Workload) -> dict[str, Any]:
    def prepare(backend: Backend) -> Any:
        trainer = workload.trainer(backend, precision)
        time_steps(trainer, workload, 0, 2)
        return trainer

    # A small step first: compiling under tracemalloc is slow, and would count as memory.
    shallow = replace(workload.config, n_layers=1, vocab_size=256, moe_layers=None)
    small = replace(workload, config=shallow, batch_size=1, seq_len=min(16, workload.seq_len))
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

"""Fine-tuning: opens the model to start from, and prepares it for LoRA or for training all weights."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..backends import choose_backend, choose_dtype
from ..formats import checkpoints
from ..training import adapters
from .execute import execute
from .history import History
from .run import Run
from .settings import ADAPTER, Settings
from .tuning_data import tuning_data

if TYPE_CHECKING:
    from ..api.lm import TransformerLm


def split_data(data: Any) -> tuple[list[Any], list[Any] | None]:
    """The paths, or else the examples, that `data` holds."""
    items = [data] if isinstance(data, str | os.PathLike | Mapping) else list(data)
    if all(isinstance(item, str | os.PathLike) for item in items):
        return items, None
    return [], items


def check_settings(given: Settings) -> None:
    unused = [name for name in (*ADAPTER, "merge") if given.get(name)]
    if unused and not given.get("lora", True):
        raise ValueError(f"--{unused[0]} is for an adapter, and --full (lora=False) trains the weights themselves.")


def open_start(run: Run, load: Callable[..., "TransformerLm"]) -> "TransformerLm":
    """The model that the config names or, on resuming, the checkpoint's. `load` takes the arguments of `rb.load`."""
    config, checkpoint = run.config, run.checkpoint
    start = Path(config.model).resolve() if config.model else None
    out = run.out and run.out.resolve()
    if start and out and (start == out or start.is_relative_to(out / checkpoints.FOLDER)):
        raise ValueError(f"{run.out} holds the model to start from. Choose another --out.")
    backend, threads = run.world.placement(config.backend, config.threads)
    precision = config.precision
    if precision == "auto" and not config.lora:  # a run and its resumption open different folders, and must agree
        precision = choose_dtype(choose_backend(backend, threads)[0], precision).name
    options: dict[str, Any] = dict(backend=backend, precision=precision, seed=config.seed, threads=threads)
    if not checkpoint:
        return load(config.model, **options)

    stored = run.record.settings.get("model")
    if not config.lora:
        if stored and os.path.exists(stored) and Path(stored).resolve() != start:
            raise ValueError(f"MODEL is {config.model}, but the run in {run.out} has {stored}. Leave it out to resume.")
        return load(checkpoint, **options)
    # A checkpoint names its base. MODEL says where that is now, and the checkpoint's digest refuses any other.
    if config.model == stored:
        try:
            return load(checkpoint, **options)
        except (OSError, ValueError):
            if not config.model or (Path(config.model).is_absolute() and not os.path.exists(config.model)):
                raise
    return load(config.model, **options)


def tune(lm: "TransformerLm", records: list[Any] | None, run: Run, opened_here: bool) -> tuple[History, dict[str, int]]:
    """Trains on `records`, or else on the run's files. Returns the history and the counts of examples."""
    lm.refuse_if_quantized("fine-tuned")
    lm.config.checked_seq_len(run.config.seq_len)
    if not run.checkpoint:
        run.config = replace(run.config, seed=run.record.given.get("seed", lm.seed), n_shares=run.world.size)
    with tuning_data(run, records, lm.need_tokenizer(), lm.config) as data:
        _prepare(lm, run, opened_here)
        return execute(lm, data, run), data.counts


def _prepare(lm: "TransformerLm", run: Run, opened_here: bool) -> None:
    """Gives the model its adapter, or none."""
    config = run.config
    if not config.lora:
        if lm.adapter_config:
            adapters.merge(lm)
        return
    if not lm.adapter_config:
        lm.add_adapter(config.rank, config.alpha, config.targets)
    elif not run.checkpoint and (asked := [name for name in ADAPTER if name in run.record.given]):
        raise ValueError(f"The model has an adapter, which goes on training as it is; leave --{asked[0]} out.")
    # The exact weights stay where they are stored, and are needed only for a merged result.
    if opened_here and lm.source and not config.merge and not checkpoints.is_checkpoint(lm.source):
        adapters.round_frozen_weights(lm)

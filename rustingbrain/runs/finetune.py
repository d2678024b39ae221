"""Fine-tuning: opens the model to start from, and prepares it for LoRA or for training all weights."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backends import choose_backend, choose_dtype
from ..backends.operands import IGNORED
from ..data.examples.reader import Example
from ..formats import adapter as adapter_format
from ..formats import checkpoints
from ..training import adapters
from ..training.evaluation import total_loss
from .execute import execute
from .history import History
from .run import Run
from .settings import ADAPTER, Settings
from .training_data import TrainingData
from .tuning_data import tuning_data

if TYPE_CHECKING:
    from ..api.lm import TransformerLm

N_PROBES = 4
"""The examples on which the loss of an added token is measured."""
UNTRAINED_LOSS = 1.25
"""As a multiple of a uniform guess's. On <|im_end|>, base SmolLM2 has 1.8 at its best, and the instruct model 0.1."""


def split_data(data: Any) -> tuple[list[Any], list[Any] | None]:
    """The paths, or else the examples, that `data` holds."""
    items = [data] if isinstance(data, str | os.PathLike | Mapping) else list(data)
    if all(isinstance(item, str | os.PathLike) for item in items):
        return items, None
    return [], items


def check_settings(given: Settings) -> None:
    unused = [name for name in (*ADAPTER, "merge", "quantize") if given.get(name)]
    if unused and not given.get("lora", True):
        raise ValueError(f"--{unused[0]} is for an adapter, and --full (lora=False) trains the weights themselves.")


def _check_quantized(lm: "TransformerLm", run: Run) -> None:
    if run.config.merge or not run.config.lora:
        lm.refuse_if_quantized("trained whole, or merged in the run (rustingbrain merge does that afterwards)")
    if run.config.quantize not in (None, lm.quantize):
        raise ValueError("quantize is for a model that finetune opens; this one is open already.")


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
    # Whether the model will be sharded is not known yet, and it may be too large for one process.
    options |= dict(quantize=config.quantize, lazy=run.world.size > 1 and not config.lora)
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
    _check_quantized(lm, run)
    lm.config.checked_seq_len(run.config.seq_len)
    if not run.checkpoint:
        run.config = replace(run.config, seed=run.record.given.get("seed", lm.seed), n_shares=run.world.size)
    with tuning_data(run, records, lm.need_tokenizer(), lm.config) as data:
        _prepare(lm, data, run, opened_here)
        return execute(lm, data, run), data.counts


def preview(lm: "TransformerLm", records: list[Any] | None, run: Run) -> tuple[dict[str, int], str]:
    """For a dry run: the counts of examples, and a description of the data with its first example."""
    with tuning_data(run, records, lm.need_tokenizer(), lm.config) as data:
        example = data.examples[0] if data.examples else Example(*(ids[0] for ids in data.batch(0)))
        marked = example.marked(data.tokenizer or lm.need_tokenizer(), "⟦", "⟧")
    return data.counts, f"{data.description}\nThe first example, with what is learnt in ⟦ ⟧:\n{marked}"


def _untrained_tokens(lm: "TransformerLm", data: TrainingData) -> list[int]:
    """The examples' added tokens, such as <|im_end|>, if the model has not learnt one that it is to write.

    Such a token's row of the head has only ever been pushed down, and no adapter below it could make the token likely.
    """
    added = list((data.tokenizer or lm.need_tokenizer()).inner.get_added_tokens_decoder())
    losses: dict[int, list[float]] = {}
    for inputs, targets in data.examples:
        for token in np.intersect1d(targets, added).tolist():
            if len(losses.setdefault(token, [])) < N_PROBES:
                only_it = np.where(targets == token, token, IGNORED)
                total, n = total_loss(lm, *lm.check_batch(inputs[None], only_it[None]))
                losses[token].append(total / n)
    if all(min(each) <= UNTRAINED_LOSS * math.log(lm.config.vocab_size) for each in losses.values()):
        return []
    return sorted({*losses, *(token for x in data.examples for token in np.intersect1d(x.inputs, added).tolist())})


def _prepare(lm: "TransformerLm", data: TrainingData, run: Run, opened_here: bool) -> None:
    """Gives the model its adapter, or none."""
    config = run.config
    if not config.lora:
        if lm.adapter_config:
            adapters.merge(lm)
        return
    if not lm.adapter_config:
        if run.checkpoint:
            tokens = adapter_format.read(run.checkpoint, lm)[0].tokens.get("embedding", [])
        else:
            tokens = _untrained_tokens(lm, data)
        lm.add_adapter(config.rank, config.alpha, config.targets, run.world.broadcast(tokens))
    elif not run.checkpoint and (asked := [name for name in ADAPTER if name in run.record.given]):
        raise ValueError(f"The model has an adapter, which goes on training as it is; leave --{asked[0]} out.")
    # The exact weights stay where they are stored, and are needed only for a merged result.
    if opened_here and lm.source and not (config.merge or lm.merged_digest or checkpoints.is_checkpoint(lm.source)):
        adapters.round_frozen_weights(lm)

"""From a trained model and examples to a tuned one in one call: what `rustingbrain finetune` does."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..checks import known_names, whole_number
from ..data.text import Paths, StrPath
from ..formats import adapter as adapter_format
from ..formats import checkpoints
from ..runs import schema
from ..runs.run import Run, Settings, open_run, overridden
from ..runs.running import run_training
from ..runs.step_loop import History
from ..runs.tuning_data import tuning_data
from ..training import adapters
from ..training.adapters import RANK
from ..training.settings import BUDGETS, ModelSettings, RunSettings, TextSettings, default_learning_rate
from .lm import TransformerLm
from .loading import find_model, open_model

EPOCHS = 3
MIN_LORA_RATE = 2e-4
"""An adapter's best rate falls more slowly with the model's width than that of whole weights does."""
FULL_RATE_SHARE = 0.1
"""Of the rate for training from scratch, which would undo what the model knows."""

ADAPTER = ("rank", "alpha", "targets")
PLACEMENT = ("backend", "precision", "threads")
SETTINGS = (
    *("lora", *ADAPTER, "merge", "epochs", "seed", *PLACEMENT),
    *(name for name in schema.values(RunSettings(), TextSettings()) if name != "tokenizer"),
)


@dataclass(frozen=True)
class Finetuned:
    model: TransformerLm
    """After a LoRA run it has its adapter, unmerged."""
    history: History
    out: Path | None
    counts: dict[str, int]
    """The `examples` trained on, those `held_out`, and the over-long ones `truncated` or `dropped`. Empty for text."""
    rank: int = 0
    """Which of the run's processes this is."""


def finetune(
    model: StrPath | TransformerLm | None = None,
    data: Paths | Iterable[Mapping[str, Any]] = (),
    out: StrPath | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Finetuned:
    """Train a LoRA adapter for a model or, with lora=False, all of its weights, and save the result to `out`.

    `model` is a folder, a Hub name, or a TransformerLm, which is then changed in place. `data` is files of text, or
    examples in JSONL files or as dicts: {"messages": [...]} or {"prompt": ..., "completion": ...}, of which only the
    answers are learnt. `settings` are the command's flags, such as rank, alpha, targets, merge, epochs and lr.
    """
    known_names("setting of finetune", settings, SETTINGS)
    given, records = _given(model, data, settings)
    with open_run(out, resume, overwrite, command="finetune") as run:
        defaults = schema.values(RunSettings(), TextSettings()) | {"n_shares": run.world.size}
        defaults |= {"lora": True, "merge": False, "rank": RANK, "seed": getattr(model, "seed", 0)}
        chosen = run.settle(given, lambda given: defaults | given)
        how = schema.pick(RunSettings, chosen)
        if not (model or chosen.get("model")) or (records is None and not chosen.get("data")):
            raise ValueError("Give a model and the data to tune it on; or --resume with the --out of a run.")
        lm = model if isinstance(model, TransformerLm) else _opened(run)
        lm.refuse_if_quantized("fine-tuned")
        how.completed(lm.config)
        with tuning_data(run, records, lm.need_tokenizer(), lm.config, progress) as tuning:
            if (epochs := chosen.get("epochs")) or not any(map(chosen.get, BUDGETS)):
                budget = {name: run.given.get(name) for name in BUDGETS}
                budget["steps"] = min(filter(None, [tuning.steps(epochs or EPOCHS), budget["steps"]]))
                run.given, run.settings = overridden(run.given, budget), overridden(run.settings, budget)
            _prepare(lm, run, opened_here=lm is not model)
            lm.tokenizer = tuning.tokenizer
            how = replace(schema.pick(RunSettings, run.settings), batch_size=tuning.shape[0], seq_len=tuning.shape[1])
            if how.lacks_rate:
                rate = default_learning_rate(lm.config.d_model)
                how = replace(how, lr=max(rate, MIN_LORA_RATE) if chosen["lora"] else FULL_RATE_SHARE * rate)
            history = run_training(lm, tuning.data, how.completed(lm.config), run, partial(_save, lm, run), progress)
    return Finetuned(lm, history, run.out, tuning.counts, run.world.rank)


def _given(model: Any, data: Any, settings: Settings) -> tuple[Settings, list[Any] | None]:
    """The settings to store, and the examples if `data` is not paths."""
    given = schema.given(settings)
    if "epochs" in given:
        whole_number("epochs", given["epochs"])
    if isinstance(model, str | os.PathLike):
        given["model"] = str(Path(model).absolute() if Path(model).exists() else model)
    elif model is not None and not isinstance(model, TransformerLm):
        raise ValueError(f"model must be a folder, a Hub name or a TransformerLm, not {type(model).__name__}.")
    elif model is not None and (placed := [name for name in PLACEMENT if name in given]):
        raise ValueError(f"{placed[0]} is for a model that finetune opens; this one is open already.")
    if not given.get("lora", True) and (unused := [name for name in (*ADAPTER, "merge") if given.get(name)]):
        raise ValueError(f"--{unused[0]} is for an adapter, and --full (lora=False) trains the weights themselves.")
    items = [data] if isinstance(data, str | os.PathLike | Mapping) else list(data)
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return given, items
    return given | ({"data": schema.absolute(items)} if items else {}), None


def _opened(run: Run) -> TransformerLm:
    chosen, where = run.settings, schema.pick(ModelSettings, run.settings)
    start, out = Path(chosen["model"]).resolve(), run.out and run.out.resolve()
    if out and (start == out or start.is_relative_to(out / checkpoints.FOLDER)):
        raise ValueError(f"{run.out} holds the model to start from. Choose another --out.")
    backend, threads = run.world.placement(where.backend, where.threads)
    path = run.checkpoint if run.checkpoint and not chosen["lora"] else chosen["model"]
    lm = open_model(find_model(path), backend, where.precision, seed=where.seed, threads=threads)
    if not isinstance(lm, TransformerLm):
        raise ValueError(f"{path} holds a {type(lm).__name__}, and only a language model can be fine-tuned.")
    if lm.source and (checkpoints.unfinished(Path(lm.source)) or Path(lm.source, checkpoints.PROGRESS).exists()):
        lm.source = None  # a run deletes its checkpoints, and an adapter is lost with its base
    return lm


def _prepare(lm: TransformerLm, run: Run, opened_here: bool) -> None:
    """Gives the model its adapter, or none, and the weights of the run's checkpoint."""
    chosen = run.settings
    if not chosen["lora"]:
        if lm.adapter_config:
            lm.merge_adapter()
        lm.source = None
        if run.checkpoint and not opened_here:
            lm.load_state_dict(open_model(find_model(run.checkpoint), "numpy", "float32", block=lm.block).state_dict())
        return
    if not lm.adapter_config:
        lm.add_adapter(chosen["rank"], chosen.get("alpha"), chosen.get("targets"))
    elif not run.checkpoint and (asked := [name for name in ADAPTER if name in run.given]):
        raise ValueError(f"The model has an adapter, which goes on training as it is; leave --{asked[0]} out.")
    if opened_here and lm.source and not chosen["merge"]:  # the exact weights stay where they are stored
        adapters.round_frozen_weights(lm)
    if run.out and not chosen["merge"]:
        adapter_format.check_destination(run.out, lm.source, overwrite=True)
    if run.checkpoint:
        adapters.restore(lm, run.checkpoint)


def _save(lm: TransformerLm, run: Run, folder: Path) -> None:
    """A checkpoint holds the adapter alone. So does the result, unless its base could not be found again."""
    if lm.adapter_config and (folder != run.out or (lm.source and not run.settings["merge"])):
        adapter_format.save(folder, lm, lm.adapter_config, lm.source, True, lm.need_tokenizer().save)
    else:
        lm.save(folder, overwrite=True)

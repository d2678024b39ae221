"""`train`, `finetune` and `plan`: from files to a saved model in one call. The commands of these names call them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checks import byte_count, whole_number
from ..data.text import Paths, StrPath, standard_library_sources
from ..runs import finetune as finetuning
from ..runs import pretrain
from ..runs.config import BUDGETS
from ..runs.history import History
from ..runs.run import open_run
from ..runs.settings import PLACEMENT, collect
from .lm import TransformerLm
from .loading import find_model, open_model

MAX_PLANNED_PROCESSES = 4096
DEMO_MINUTES = 1.0
DEMO_PROMPT = "def parse("


@dataclass(frozen=True)
class Trained:
    model: TransformerLm
    history: History
    sample: str
    """A prompt and how the model continues it. Empty if it was interrupted or sharded, and in all processes but one."""
    out: Path | None
    """Where it was saved."""
    rank: int = 0
    """Which of the run's processes this is."""


def train(
    text: Paths = (),
    out: StrPath | None = None,
    *,
    demo: bool = False,
    config: StrPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    callbacks: Sequence[Callable[[History], object]] = (),
    **settings: Any,
) -> Trained:
    """Train a preset on text, or with `demo` for a minute on Python's own source, and save it to `out`.

    `settings` are the command's flags, such as preset, steps, lr or any field of LmConfig. They override those in the
    TOML file `config`, which override the preset's. With `resume`, the run in `out` goes on as it was set up.
    The model's vocabulary is the tokenizer's, and its max_seq_len is by default seq_len. Each of `callbacks` gets
    the history after every step, and ends the run by returning True.
    """
    given = collect("train", settings, config, text)
    if demo:
        if "text" in given:
            raise ValueError("The demo trains on Python's own source; give text files or --demo, not both.")
        given["text"] = standard_library_sources()
        if not given.keys() & BUDGETS:
            given["minutes"] = DEMO_MINUTES
    with open_run("train", given, out, resume, overwrite, progress, callbacks=callbacks) as run:
        lm, corpus = pretrain.build_model(run, TransformerLm)
        history = pretrain.fit(lm, corpus, run)
    sample = ""
    if not history.interrupted and run.world.rank == 0 and not lm.shards:
        sample = pretrain.sample(lm, corpus, DEMO_PROMPT if demo else None)
    return Trained(lm, history, sample, run.out, run.world.rank)


def plan(
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    resume: bool = False,
    gpu_memory: str | int | None = None,
    processes: int | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """What `train` would do with these settings: parameter counts and the memory plan, in bytes for each process.

    It reads no text and builds no model, so a vocabulary that is yet to be learnt counts as the largest allowed.
    With `gpu_memory`, such as "24G" or a number of bytes, and `processes`, it plans for hardware that is not here.
    """
    n_bytes = None if gpu_memory is None else byte_count("gpu_memory", gpu_memory)
    processes = None if processes is None else whole_number("processes", processes, most=MAX_PLANNED_PROCESSES)
    with open_run("train", collect("train", settings, config, ()), out, resume, dry_run=True) as run:
        return pretrain.dry_run(run, n_bytes, processes)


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
    preview: str = ""
    """After a dry run: what the data holds, and its first example as the model sees it."""


def finetune(
    model: StrPath | TransformerLm | None = None,
    data: Paths | Iterable[Mapping[str, Any]] = (),
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: bool = True,
    callbacks: Sequence[Callable[[History], object]] = (),
    **settings: Any,
) -> Finetuned:
    """Train a LoRA adapter for a model or, with lora=False, all of its weights, and save the result to `out`.

    `model` is a folder, a Hub name, or a TransformerLm, which is then changed in place. `data` is files of text, or
    examples in JSONL files or as dicts: {"messages": [...]} or {"prompt": ..., "completion": ...}, of which only the
    answers are learnt. `settings` are the command's flags, such as rank, alpha, targets, merge, epochs and lr. They
    override those in the TOML file `config`. A `dry_run` reads the data, fills in `preview`, and trains nothing.
    """
    paths, records = finetuning.split_data(data)
    given = collect("finetune", settings, config, paths)
    if isinstance(model, TransformerLm):
        if placed := [name for name in PLACEMENT if name in given]:
            raise ValueError(f"{placed[0]} is for a model that finetune opens; this one is open already.")
    elif isinstance(model, str | os.PathLike):
        given["model"] = os.fspath(model)
    elif model is not None:
        raise ValueError(f"model must be a folder, a Hub name or a TransformerLm, not {type(model).__name__}.")
    if "model" in given and os.path.exists(given["model"]):
        given["model"] = os.path.abspath(given["model"])
    finetuning.check_settings(given)
    with open_run("finetune", given, out, resume, overwrite, progress, dry_run, callbacks) as run:
        if not (model or run.config.model or run.checkpoint) or not (records or run.config.text):
            raise ValueError("Give a model and the data to tune it on; or --resume with the --out of a run.")
        lm = model if isinstance(model, TransformerLm) else finetuning.open_start(run, _language_model)
        if dry_run:
            counts, preview = finetuning.preview(lm, records, run)
            return Finetuned(lm, History(), None, counts, run.world.rank, preview)
        history, counts = finetuning.tune(lm, records, run, opened_here=lm is not model)
    return Finetuned(lm, history, run.out, counts, run.world.rank)


def _language_model(path: StrPath, **options: Any) -> TransformerLm:
    model = open_model(find_model(path), **options)
    if not isinstance(model, TransformerLm):
        raise ValueError(f"{path} holds a {type(model).__name__}, and only a language model can be fine-tuned.")
    return model

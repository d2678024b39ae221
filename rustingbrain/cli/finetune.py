"""The command that fine-tunes a language model."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import rustingbrain as rb

from .options import Json
from .output import print_json
from .settings import given_flags, with_settings
from .train import FIGURES

SHARED = (
    *("minutes", "optimizer", "weight_decay", "clip_norm", "moments", "schedule", "warmup"),
    *("micro_batch_size", "recompute", "save_every", "save_minutes", "keep"),
    *("val", "val_fraction", "text_field", "encoding", "seed", "backend", "precision", "threads"),
)
"""The flags that mean what they do for `train`."""


@with_settings(SHARED)
def finetune(
    model: Annotated[str | None, Argument(help="A model's folder or Hub name, or an adapter's.")] = None,
    data: Annotated[list[Path] | None, Argument(help="Text, or JSONL of messages or of prompt and completion.")] = None,
    out: Annotated[Path | None, Option(help="The folder for the result, its checkpoints and its metrics.")] = None,
    lora: Annotated[bool | None, Option("--lora/--full", help="Train an adapter (the default) or all weights.")] = None,
    rank: Annotated[int | None, Option(help="Of the adapter; 16 by default.")] = None,
    alpha: Annotated[
        float | None, Option(help="Scales the adapter by alpha / rank; twice the rank by default.")
    ] = None,
    targets: Annotated[str | None, Option(help="The projections to adapt, such as q_proj,v_proj.")] = None,
    merge: Annotated[bool | None, Option("--merge", help="Save a whole model with the adapter merged in.")] = None,
    epochs: Annotated[int | None, Option(help="Passes over the data; 3 if no budget is given.")] = None,
    steps: Annotated[int | None, Option(help="Train for this many optimiser steps.")] = None,
    batch_size: Annotated[int | None, Option(help="Examples, or sequences of text, a step; 8 by default.")] = None,
    seq_len: Annotated[
        int | None, Option(help="The most tokens of an example (2048), or of text a sequence (512).")
    ] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate; by default it follows the model's width.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out, as it was set up.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Save even if --out is not empty.")] = False,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Fine-tune a language model on conversations, prompts with completions, or text."""
    if out is None:
        raise ValueError("Give a model, the data and --out, the folder to save the result in.")
    settings |= dict(lora=lora, rank=rank, alpha=alpha, targets=targets, merge=merge)
    settings |= dict(epochs=epochs, steps=steps, batch_size=batch_size, seq_len=seq_len, lr=lr)
    result = rb.finetune(model, data or (), out, resume=resume, overwrite=overwrite, **given_flags(settings))
    lm, history = result.model, result.history
    if result.rank:
        return
    if as_json:
        trained = sum(parameter.size for parameter in lm.parameters().values() if parameter.trainable)
        report = {"out": str(out), "trained_parameters": trained, "backend": lm.backend.name, "precision": lm.precision}
        print_json(report | result.counts | {name: getattr(history, name) for name in FIGURES})
    elif not history.interrupted:
        alone = lm.adapter_config and (out / "adapter_config.json").exists()
        print(f"Saved {f'an adapter for {lm.source}' if alone else 'the whole model'} to {out}.", file=sys.stderr)
    if history.interrupted:
        raise Exit(128 + history.interrupted)

"""The command that trains a language model."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rustingbrain as rb

from .options import Backend, Encoding, Json, Precision, Threads
from .output import print_json, print_text


def train(
    text: Annotated[list[Path] | None, Argument(help="Text files.")] = None,
    out: Annotated[Path | None, Option(help="The folder to save the model in.")] = None,
    demo: Annotated[bool, Option("--demo", help="Learn from Python's own source for a minute.")] = False,
    preset: Annotated[str, Option(help="tiny, small, base or moe.")] = "tiny",
    steps: Annotated[int | None, Option(help="Optimiser steps. [default: 2000]")] = None,
    minutes: Annotated[float | None, Option(help="Train for this long instead.")] = None,
    batch_size: Annotated[int | None, Option(help="Sequences a step. [default: the preset's]")] = None,
    micro_batch_size: Annotated[int | None, Option(help="Sequences at a time; fewer take less memory.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens a sequence. [default: the preset's]")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate. [default: by the model's width]")] = None,
    tokenizer: Annotated[str, Option(help="bpe, byte, char or the path of a tokenizer.json.")] = "bpe",
    vocab_size: Annotated[int | None, Option(help="The most tokens to have. [default: the preset's]")] = None,
    val_fraction: Annotated[float, Option(help="The share at the end of each text to hold out.")] = 0.05,
    encoding: Encoding = "utf-8",
    seed: int = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Save even if --out is not empty.")] = False,
    backend: Backend = "auto",
    precision: Precision = "auto",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Train a language model on text files."""
    options = {name: value for name, value in locals().items() if name not in ("text", "as_json")}
    if not demo and (not text or out is None):
        raise ValueError("Give text files and --out, the folder to save the model in; or try --demo.")
    result = rb.train(text or (), **options)
    lm, history = result.model, result.history
    if as_json:
        figures = "steps", "tokens", "loss", "val_loss", "tokens_per_second", "seconds", "skipped_updates"
        model = {
            "out": result.out and str(result.out),
            "parameters": lm.n_parameters,
            "backend": lm.backend.name,
            "precision": lm.precision,
        }
        print_json(model | {name: getattr(history, name) for name in figures} | {"sample": result.sample})
    else:
        print(f"Saved to {result.out}. A sample:" if out else "A sample:", file=sys.stderr)
        print_text(result.sample)

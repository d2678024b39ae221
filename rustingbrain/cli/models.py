"""The commands that make and use a model."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rustingbrain as rb

from .options import Backend, Encoding, Json, Precision, Threads
from .output import print_json, print_text

Model = Annotated[Path, Argument(help="A model folder.")]


def _language_model(path: Path, backend: str, precision: str, threads: int | None) -> "rb.TransformerLm":
    model = rb.load(path, backend, precision, threads=threads)
    if not isinstance(model, rb.TransformerLm):
        raise ValueError(f"{path} holds a {type(model).__name__}, not a language model; see rustingbrain predict.")
    return model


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


def generate(
    model: Model,
    prompt: str,
    max_new_tokens: int = 200,
    temperature: Annotated[float, Option(help="0 always takes the most likely token.")] = 0.8,
    top_k: Annotated[int | None, Option(help="Sample among this many most likely tokens.")] = None,
    top_p: Annotated[float, Option(help="Sample among the likeliest tokens that make up this share.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes sampling repeat.")] = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Print a prompt and how a model continues it."""
    lm = _language_model(model, backend, precision, threads)
    text = lm.generate(prompt, max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    if as_json:
        print_json({"prompt": prompt, "text": text})
    else:
        print_text(prompt + text)


def evaluate(
    model: Model,
    text: Annotated[list[Path], Argument(help="Text files.")],
    seq_len: Annotated[int | None, Option(help="Tokens a window. [default: the model's max_seq_len]")] = None,
    encoding: Encoding = "utf-8",
    backend: Backend = "auto",
    precision: Precision = "auto",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Measure a model's loss, perplexity and bits per byte on text files."""
    report = _language_model(model, backend, precision, threads).evaluate(text, seq_len=seq_len, encoding=encoding)
    if as_json:
        print_json(report)
    else:
        line = "loss {loss:.4f}  perplexity {perplexity:.2f}  bits per byte {bits_per_byte:.4f}  ({tokens:,} tokens)"
        print_text(line.format(**report))

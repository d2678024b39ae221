"""The command that writes text."""

from typing import Annotated

from typer import Option

from .models import Model, language_model
from .options import Backend, Json, Precision, Threads
from .output import print_json, print_text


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
    lm = language_model(model, backend, precision, threads)
    text = lm.generate(prompt, max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    if as_json:
        print_json({"prompt": prompt, "text": text})
    else:
        print_text(prompt + text)

"""The command that writes text."""

import sys
from collections.abc import Iterable
from typing import Annotated, Any

from typer import Argument, Option

import rustingbrain as rb

from .models import Model, Quantize, language_model
from .options import Backend, Json, Precision, Threads
from .output import print_json, print_text, printable


def generate(
    model: Model,
    prompt: Annotated[
        str | None, Argument(help="The text to continue; with --chat, the one message to answer.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Answer as an assistant: without PROMPT, each line typed.")] = False,
    system: Annotated[str | None, Option(help="The system message, for --chat.")] = None,
    max_new_tokens: int = 200,
    temperature: Annotated[float, Option(help="0 always takes the most likely token.")] = 0.8,
    top_k: Annotated[int | None, Option(help="Sample among this many most likely tokens.")] = None,
    top_p: Annotated[float, Option(help="Sample among the likeliest tokens up to this total probability.")] = 1.0,
    min_p: Annotated[float, Option(help="Leave out tokens below this fraction of the top probability.")] = 0.0,
    repetition_penalty: Annotated[float, Option(help="Above 1, makes tokens that have appeared less likely.")] = 1.0,
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeat it for several.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling reproducible.")] = None,
    quantize: Quantize = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Print a prompt and how a model continues it, or hold a conversation."""
    if prompt is None and not chat:
        raise ValueError("Give a PROMPT to continue, or --chat for a conversation.")
    if system is not None and not chat:
        raise ValueError("--system is a message of a conversation, so it needs --chat.")
    lm = language_model(model, backend, precision, threads, quantize)
    options: dict[str, Any] = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, stop=stop, seed=seed)
    options |= dict(repetition_penalty=repetition_penalty, max_new_tokens=max_new_tokens)
    if prompt is None:
        _converse(rb.Conversation(lm, system, **options), as_json)
        return
    pieces = rb.Conversation(lm, system, **options).say(prompt) if chat else lm.stream(prompt, **options)
    if as_json:
        print_json({"prompt": prompt, "text": "".join(pieces)})
    else:
        _show(pieces, "" if chat else prompt)


def _show(pieces: Iterable[str], start: str = "") -> None:
    print_text(start, end="")
    try:
        for piece in pieces:
            print_text(piece, end="")
    finally:
        print_text("")


def _converse(conversation: "rb.Conversation", as_json: bool) -> None:
    """Answers each line of standard input. At a terminal, neither Ctrl-C nor a refused message ends it."""
    interactive = sys.stdin.isatty()
    if interactive:
        print("Ctrl-C stops an answer, and Ctrl-D (on Windows, Ctrl-Z) ends the conversation.", file=sys.stderr)
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            break
        if not line.strip():
            continue
        try:
            answer = conversation.say(line.rstrip("\r\n"))
            if as_json:
                list(answer)  # generating it adds it to the messages
            else:
                _show(answer)
        except KeyboardInterrupt:
            if not interactive:
                raise
        except ValueError as error:
            if not interactive:
                raise
            print(f"Error: {printable(str(error))}", file=sys.stderr)
    if as_json:
        print_json({"messages": conversation.messages})

"""The command that writes text."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import rustingbrain as rb

from .models import Model, Quantize, language_model
from .options import Backend, Json, Precision, Threads
from .output import print_json, print_text, printable

if TYPE_CHECKING:
    from ..inference.completion import Completion


def generate(
    model: Model,
    prompt: Annotated[
        str | None, Argument(help="The text to continue; with --chat, the one message to answer.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Answer as an assistant: without PROMPT, each line typed.")] = False,
    system: Annotated[str | None, Option(help="The system message, for --chat.")] = None,
    tools: Annotated[Path | None, Option(help="A JSON file that lists the tools, for --chat.")] = None,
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
    if (system is not None or tools) and not chat:
        raise ValueError(f"{'--tools' if tools else '--system'} is part of a conversation, so it needs --chat.")
    lm = language_model(model, backend, precision, threads, quantize)
    options: dict[str, Any] = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, stop=stop, seed=seed)
    options |= dict(repetition_penalty=repetition_penalty, max_new_tokens=max_new_tokens)
    if tools:
        from ..data.records import records

        options["tools"] = [tool for _, tool in records(tools)]
    if prompt is None:
        _converse(rb.Conversation(lm, system, **options), as_json)
        return
    messages = [] if system is None else [{"role": "system", "content": system}]
    pieces = lm.stream([*messages, {"role": "user", "content": prompt}] if chat else prompt, **options)
    if as_json:
        print_json({"prompt": prompt, "text": "".join(pieces)} | vars(pieces.completion))
    else:
        _show(pieces, "" if chat else prompt)
        _say_if_cut(pieces.completion)


def _say_if_cut(completion: "Completion | None") -> None:
    if completion is not None and completion.finish_reason == "length":
        print(f"Cut off after {completion.completion_tokens:,} tokens; --max-new-tokens allows more.", file=sys.stderr)


def _show(pieces: Iterable[str], start: str = "") -> None:
    print_text(start, end="")
    try:
        for piece in pieces:
            print_text(piece, end="")
    finally:
        print_text("")


def _converse(conversation: "rb.Conversation", as_json: bool) -> None:
    """Answers each line of standard input. At a terminal, neither Ctrl-C nor a refused message ends it."""
    interactive, answers = sys.stdin.isatty(), []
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
                answers.append(vars(conversation.completion))
            else:
                _show(answer)
                _say_if_cut(conversation.completion)
        except KeyboardInterrupt:
            if not interactive:
                raise
        except ValueError as error:
            if not interactive:
                raise
            print(f"Error: {printable(str(error))}", file=sys.stderr)
    if as_json:
        print_json({"messages": conversation.messages, "answers": answers})

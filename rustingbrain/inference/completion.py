"""From prompts or messages to generated text, all at once or as a stream."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import numpy as np

from ..backends.operands import Sampling
from ..checks import whole_number
from ..data.tokenizer import Tokenizer
from ..data.tokenizer.chat import Messages
from ..models.transformer import Transformer
from .generation import Continuation, generate
from .text import TextStream

PROMPTS_AT_ONCE = 32
NEW_TOKENS = 200


class Options(TypedDict, total=False):
    """`Sampling`'s fields, and two more."""

    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    stop: str | Sequence[str] | None
    seed: int | None


def complete(
    model: Transformer, tokenizer: Tokenizer, prompts: Sequence[object], max_new_tokens: int, options: Options
) -> list[str]:
    """The text that follows each prompt."""
    prompt_ids = [_prompt_ids(model, tokenizer, prompt) for prompt in prompts]
    pieces: list[list[str]] = [[] for _ in prompts]
    for index, piece in _pieces(model, tokenizer, prompt_ids, max_new_tokens, options):
        pieces[index].append(piece)
    return ["".join(text) for text in pieces]


def stream_text(
    model: Transformer, tokenizer: Tokenizer, prompt: str, max_new_tokens: int, options: Options
) -> Iterator[str]:
    ids = _prompt_ids(model, tokenizer, prompt)
    return (piece for _, piece in _pieces(model, tokenizer, [ids], max_new_tokens, options))


def stream_answer(
    model: Transformer, tokenizer: Tokenizer, messages: Messages, max_new_tokens: int, options: Options
) -> Iterator[str]:
    ids = tokenizer.encode_chat(messages).tolist()
    _check_length(model, "conversation", ids)
    return (piece for _, piece in _pieces(model, tokenizer, [ids], max_new_tokens, options, continues=False))


def _prompt_ids(model: Transformer, tokenizer: Tokenizer, prompt: object) -> list[int]:
    if not isinstance(prompt, str):
        raise ValueError(f"A prompt must be a string, not {type(prompt).__name__}. For messages, call chat.")
    ids = tokenizer.encode_prompt(prompt).tolist()
    if not ids:
        raise ValueError("The prompt is empty; give at least one character to continue from.")
    _check_length(model, "prompt", ids)
    return ids


def _check_length(model: Transformer, what: str, ids: list[int]) -> None:
    limit = model.config.max_seq_len
    if len(ids) > limit:
        raise ValueError(f"The {what} has {len(ids)} tokens, past the model's max_seq_len ({limit}).")


def _pieces(
    model: Transformer,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    max_new_tokens: int,
    options: Options,
    continues: bool = True,
) -> Iterator[tuple[int, str]]:
    """Text as it becomes final, with the index of its prompt. Mistakes are raised before the first piece."""
    sampling, stops, entropy = check_options(max_new_tokens, options)
    # A prompt's random numbers do not depend on its neighbours, yet a repeated prompt gets new ones.
    repeats: Counter[tuple[int, ...]] = Counter()
    texts = {}
    for index, ids in enumerate(prompts):
        rng = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=[repeats[tuple(ids)]]))
        repeats[tuple(ids)] += 1
        texts[Continuation(ids, rng)] = index, TextStream(tokenizer.decode, ids if continues else [], stops)

    def pieces() -> Iterator[tuple[int, str]]:
        rows = sorted(texts, key=lambda row: len(row.context))
        for start in range(0, len(rows), PROMPTS_AT_ONCE):
            batch = rows[start : start + PROMPTS_AT_ONCE]
            for row, token in generate(model, batch, max_new_tokens, sampling, tokenizer.ids):
                index, text = texts[row]
                ended = token in tokenizer.end_ids
                yield index, "" if ended else text.add(token)
                row.finished = ended or text.stopped
        yield from ((index, text.finish()) for index, text in texts.values())

    return ((index, piece) for index, piece in pieces() if piece)


def check_options(max_new_tokens: int, options: Options) -> tuple[Sampling, Sequence[str], Any]:
    """The sampling, the stop strings, and the entropy of the random numbers."""
    whole_number("max_new_tokens", max_new_tokens, least=0)
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"There is no option {min(unknown)!r}; there are {', '.join(Options.__annotations__)}.")
    rest: dict[str, Any] = dict(options)
    stop, seed = rest.pop("stop", None), rest.pop("seed", None)
    stops = [] if stop is None else list(stop) if isinstance(stop, list | tuple | set) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"stop must be a string that is not empty, or a list of such, not {stop!r}.")
    entropy = np.random.SeedSequence(None if seed is None else whole_number("seed", seed, least=0)).entropy
    return Sampling(**rest), stops, entropy

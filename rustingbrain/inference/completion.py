"""From prompts or messages to generated text, all at once or as a stream."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from ..backends.operands import Sampling
from ..checks import whole_number
from ..data.tokenizer import Tokenizer
from ..models.transformer import Transformer
from .generation import Continuation, generate
from .text import TextStream

PROMPTS_AT_ONCE = 32
NEW_TOKENS = 200
_USUAL_VARIABLES = {"tools", "documents", "enable_thinking"}


class Options(TypedDict, total=False):
    """`Sampling`'s fields, and two more."""

    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    stop: str | Sequence[str] | None
    seed: int | None


class Completion(str):
    """Generated text, which also says why it ends."""

    finish_reason: str
    """It is "stop" at an end token or a stop string, and "length" if max_new_tokens cut it."""
    prompt_tokens: int
    completion_tokens: int
    """With the end token, if one came."""


class Stream(Iterator[str]):
    """Pieces of text as they are written. Once they are exhausted, `completion` is the whole."""

    def __init__(self, events: Iterator[tuple[int, str]]) -> None:
        self._events = events
        self.completion: Completion | None = None

    def __next__(self) -> str:
        while isinstance(piece := next(self._events)[1], Completion):
            self.completion = piece
        return piece

    def close(self) -> None:
        """Stop, and free the key/value cache."""
        self._events = iter(())


def complete(
    model: Transformer, tokenizer: Tokenizer, prompts: Sequence[object], max_new_tokens: int, options: Options
) -> list[Completion]:
    """The text that follows each prompt."""
    prompt_ids = [_prompt_ids(model, tokenizer, prompt) for prompt in prompts]
    return _completions(_events(model, tokenizer, prompt_ids, max_new_tokens, options))


def answer(
    model: Transformer, tokenizer: Tokenizer, chats: Sequence[Any], max_new_tokens: int, settings: Mapping[str, Any]
) -> list[Completion]:
    """The next message of each conversation. `settings` are options, and variables of the chat template."""
    options, variables = split_settings(tokenizer, settings)
    prompt_ids = [_chat_ids(model, tokenizer, messages, variables) for messages in chats]
    return _completions(_events(model, tokenizer, prompt_ids, max_new_tokens, options, continues=False))


def _completions(events: Iterator[tuple[int, str]]) -> list[Completion]:
    return [piece for _, piece in events if isinstance(piece, Completion)]


def stream(model: Transformer, tokenizer: Tokenizer, prompt: Any, max_new_tokens: int, settings: Any) -> Stream:
    """After a text or after messages."""
    if isinstance(prompt, str):
        return Stream(_events(model, tokenizer, [_prompt_ids(model, tokenizer, prompt)], max_new_tokens, settings))
    options, variables = split_settings(tokenizer, settings)
    ids = _chat_ids(model, tokenizer, prompt, variables)
    return Stream(_events(model, tokenizer, [ids], max_new_tokens, options, continues=False))


def split_settings(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The options, and the chat template's variables. A name that is neither stays an option, and is refused as one."""
    words = set(re.findall(r"\w+", tokenizer.template(tools=settings.get("tools")).source))
    names = (words | _USUAL_VARIABLES) - Options.__annotations__.keys() - {"messages", "add_generation_prompt"}
    variables = {name: value for name, value in settings.items() if name in names}
    for name in ("tools", "documents"):
        if variables.get(name) and name not in words:
            warnings.warn(f"The chat template does not write {name}, so the model does not see them.", stacklevel=4)
    return {name: value for name, value in settings.items() if name not in names}, variables


def _chat_ids(model: Transformer, tokenizer: Tokenizer, messages: Any, variables: Mapping[str, Any]) -> list[int]:
    ids = tokenizer.encode_chat(messages, **variables).tolist()
    _check_length(model, "conversation", ids)
    return ids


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


def _events(
    model: Transformer,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    max_new_tokens: int,
    options: Options,
    continues: bool = True,
) -> Iterator[tuple[int, str]]:
    """Text as it becomes final, with the index of its prompt, and at the end each prompt's Completion.

    Mistakes are raised before the first piece.
    """
    sampling, stops, entropy = check_options(max_new_tokens, options)
    # A prompt's random numbers do not depend on its neighbours, yet a repeated prompt gets new ones.
    repeats: Counter[tuple[int, ...]] = Counter()
    texts = {}
    for index, ids in enumerate(prompts):
        rng = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=[repeats[tuple(ids)]]))
        repeats[tuple(ids)] += 1
        texts[Continuation(ids, rng)] = index, TextStream(tokenizer.decode, ids if continues else [], stops)

    def events() -> Iterator[tuple[int, str]]:
        rows = sorted(texts, key=lambda row: len(row.context))
        written: list[list[str]] = [[] for _ in prompts]  # a piece for each token, if only an empty one
        for start in range(0, len(rows), PROMPTS_AT_ONCE):
            batch = rows[start : start + PROMPTS_AT_ONCE]
            for row, token in generate(model, batch, max_new_tokens, sampling, tokenizer.ids):
                index, text = texts[row]
                ended = token in tokenizer.end_ids
                written[index].append("" if ended else text.add(token))
                yield index, written[index][-1]
                row.finished = ended or text.stopped
        for row, (index, text) in texts.items():
            yield index, (rest := text.finish())
            whole = Completion("".join(written[index]) + rest)
            whole.finish_reason = "stop" if row.finished or text.stopped else "length"
            whole.prompt_tokens = lengths[index]
            whole.completion_tokens = len(written[index])
            yield index, whole

    lengths = [len(ids) for ids in prompts]  # each list grows as its text does
    return ((index, piece) for index, piece in events() if piece or isinstance(piece, Completion))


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

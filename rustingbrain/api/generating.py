"""The language model's calls that write text."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack, overload

import numpy as np

from ..backends.operands import Sampling
from ..checks import whole_number
from ..data.tokenizer.chat import Messages
from ..inference.generation import Continuation, generate
from ..inference.text import TextStream
from .text_model import TextModel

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


class Generating(TextModel):
    @overload
    def generate(self, prompt: str, max_new_tokens: int = ..., **options: Unpack[Options]) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[str], max_new_tokens: int = ..., **options: Unpack[Options]) -> list[str]: ...

    def generate(
        self, prompt: str | Sequence[str], max_new_tokens: int = NEW_TOKENS, **options: Unpack[Options]
    ) -> str | list[str]:
        """The text that follows a prompt, or each of a list, up to an end token or a `stop` string.

        The options are temperature=0.8 (0 is greedy), top_k=None, top_p=1, min_p=0, repetition_penalty=1, stop=None
        (one string or several) and seed=None, which makes sampling repeat.
        """
        prompts = [prompt] if isinstance(prompt, str | bytes | Mapping) else list(prompt)
        pieces: list[list[str]] = [[] for _ in prompts]
        for index, piece in self._pieces([self._prompt_ids(text) for text in prompts], max_new_tokens, options):
            pieces[index].append(piece)
        texts = ["".join(text) for text in pieces]
        return texts[0] if isinstance(prompt, str) else texts

    def chat(self, messages: Messages, max_new_tokens: int = NEW_TOKENS, **options: Unpack[Options]) -> str:
        """The assistant's answer to messages such as [{"role": "user", "content": "Hello"}]."""
        return "".join(self._answer(messages, max_new_tokens, options))

    def stream(
        self, prompt: str | Messages, max_new_tokens: int = NEW_TOKENS, **options: Unpack[Options]
    ) -> Iterator[str]:
        """What `generate` gives for a prompt, or `chat` for messages, in pieces as it is written."""
        if not isinstance(prompt, str):
            return self._answer(prompt, max_new_tokens, options)
        return (piece for _, piece in self._pieces([self._prompt_ids(prompt)], max_new_tokens, options))

    def _answer(self, messages: Messages, max_new_tokens: int, options: Options) -> Iterator[str]:
        ids = self._fitting("conversation", self._need_tokenizer().encode_chat(messages).tolist())
        return (piece for _, piece in self._pieces([ids], max_new_tokens, options, continues=False))

    def _prompt_ids(self, prompt: object) -> list[int]:
        if not isinstance(prompt, str):
            raise ValueError(f"A prompt must be a string, not {type(prompt).__name__}. For messages, call chat.")
        ids = self._need_tokenizer().encode_prompt(prompt).tolist()
        if not ids:
            raise ValueError("The prompt is empty; give at least one character to continue from.")
        return self._fitting("prompt", ids)

    def _fitting(self, what: str, ids: list[int]) -> list[int]:
        if len(ids) > self.config.max_seq_len:
            raise ValueError(
                f"The {what} has {len(ids)} tokens, past the model's max_seq_len ({self.config.max_seq_len})."
            )
        return ids

    def _pieces(
        self, prompts: list[list[int]], max_new_tokens: int, options: Options, continues: bool = True
    ) -> Iterator[tuple[int, str]]:
        """Text as it becomes final, with the index of its prompt. Mistakes are raised before the first piece."""
        tokenizer, (sampling, stops, entropy) = self._need_tokenizer(), _checked(max_new_tokens, options)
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
                for row, token in generate(self, batch, max_new_tokens, sampling, tokenizer.ids):
                    (index, text), ended = texts[row], token in tokenizer.end_ids
                    yield index, "" if ended else text.add(token)
                    row.finished = ended or text.stopped
            yield from ((index, text.finish()) for index, text in texts.values())

        return ((index, piece) for index, piece in pieces() if piece)


def _checked(max_new_tokens: int, options: Options) -> tuple[Sampling, Sequence[str], Any]:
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


class Conversation:
    """Messages that a model answers one after another. When they outgrow it, it forgets the earliest exchanges."""

    def __init__(
        self, lm: Generating, system: str | None = None, max_new_tokens: int = NEW_TOKENS, **options: Unpack[Options]
    ) -> None:
        _checked(max_new_tokens, options)
        self._lm, self._max_new_tokens, self._options = lm, max_new_tokens, options
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._length([{"role": "user", "content": "Hello"}])  # a model that cannot chat says so before anyone types
        self.messages: list[dict[str, str]] = []
        """Every question and answer so far, forgotten or not."""

    def _length(self, messages: list[dict[str, str]]) -> int:
        return len(self._lm._need_tokenizer().encode_chat(self._system + messages))

    def say(self, text: str) -> Iterator[str]:
        """The answer, in pieces. One that is cut short is remembered as far as it got."""
        question, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        limit, known = self._lm.config.max_seq_len, [*self.messages, question]
        while len(known) > 1 and self._length(known) > limit - min(self._max_new_tokens, limit // 2):
            known = known[2:]
        pieces = self._lm.stream(self._system + known, self._max_new_tokens, **self._options)
        self.messages += [question, answer]
        for piece in pieces:
            answer["content"] += piece
            yield piece

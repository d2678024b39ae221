"""Turns conversations and prompts with their completions into tokens, of which only the answers are targets."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...backends.operands import IGNORED
from ..text import json_lines
from ..tokenizer import Tokenizer

Record = tuple[str, Any]
"""Its file and line, for error messages, and its value."""

FORMS = '{"messages": [{"role": ..., "content": ...}, ...]} or {"prompt": ..., "completion": ...}'


class Example(NamedTuple):
    """int32 arrays of one length. The last target is a real one."""

    inputs: np.ndarray
    targets: np.ndarray

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.inputs.tobytes() + self.targets.tobytes()).digest()


@dataclass
class Examples:
    kept: list[Example] = field(default_factory=list)
    cut: list[str] = field(default_factory=list)
    """The file and line of each example that was truncated, and lost the end of its answers."""
    dropped: list[str] = field(default_factory=list)
    """The same for those whose first answer starts past the limit."""
    longest: int = 0
    """Before any was cut."""


def records_in(files: Iterable[Path], encoding: str) -> Iterator[Record]:
    return ((f"{file}, line {number}", value) for file in files for number, value in json_lines(file, encoding))


class ExampleReader:
    """Once it has met a conversation, `tokenizer` is one with a chat template, which the model must keep."""

    def __init__(self, tokenizer: Tokenizer, seq_len: int) -> None:
        self.tokenizer, self.seq_len, self._chats = tokenizer, seq_len, False

    def read(self, records: Iterable[Record]) -> Examples:
        examples = Examples()
        for place, record in records:
            try:
                ids, is_answer = self._tokens(record)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            # What follows the last answer teaches nothing.
            answers = np.flatnonzero(is_answer[1:])
            examples.longest = max(examples.longest, int(answers[-1]) + 1)
            if answers[0] >= self.seq_len:
                examples.dropped.append(place)
                continue
            if answers[-1] >= self.seq_len:
                examples.cut.append(place)
            n = answers[answers < self.seq_len][-1] + 1
            examples.kept.append(Example(ids[:n].copy(), np.where(is_answer, ids, IGNORED)[1 : n + 1].copy()))
        return examples

    def _tokens(self, record: Any) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(record, Mapping):
            raise ValueError(f"an example is one JSON object, {FORMS}, not a {type(record).__name__}.")
        if record.get("messages") is not None:
            return self._conversation(record["messages"], record)
        prompt, completion = record.get("prompt"), record.get("completion")
        if prompt is None or completion is None:
            found = [key for key, value in record.items() if value is not None]
            raise ValueError(f"an example is {FORMS}, but this one has the keys {found!r:.200}.")
        if isinstance(prompt, list) and isinstance(completion, list):
            ids, is_answer = self._conversation(prompt + completion, record)
            # Answers within the prompt are context only.
            is_answer[: len(self.tokenizer.encode_chat(prompt, True, **_variables(record))) - 1] = False
            if not is_answer.any():
                raise ValueError("the completion has no message of the assistant's to learn from.")
            return ids, is_answer
        return self._completion(_text("prompt", prompt), _text("completion", completion))

    def _conversation(self, messages: Any, record: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        if not self._chats:
            self.tokenizer, self._chats = self.tokenizer.for_chat(), True
        for message in messages if isinstance(messages, list) else ():
            if isinstance(message, Mapping) and message.get("weight") not in (None, 1):
                raise ValueError('a message has a "weight", which is not supported: every answer counts alike.')
            if isinstance(message, Mapping) and isinstance(message.get("content"), str):
                _text("content", message["content"])
        return self.tokenizer.chat_example(messages, **_variables(record))

    def _completion(self, prompt: str, completion: str) -> tuple[np.ndarray, np.ndarray]:
        """The prompt has the ids that `generate` would give it, even where a token could span the two."""
        tokenizer = self.tokenizer
        asked, ids = tokenizer.encode_prompt(prompt), tokenizer.encode_prompt(prompt + completion)
        if not np.array_equal(ids[: len(asked)], asked):
            ids = np.concatenate([asked, tokenizer.encode(completion)])
        if not len(asked) or not completion:
            raise ValueError(f'"{"prompt" if completion else "completion"}" is empty.')
        if tokenizer.end_ids and ids[-1] not in tokenizer.end_ids:
            ids = np.append(ids, tokenizer.end_ids[0] if tokenizer.end_id is None else tokenizer.end_id)
        return ids.astype(np.int32), np.arange(len(ids)) >= len(asked)


def _variables(record: Mapping[str, Any]) -> dict[str, Any]:
    return {"tools": record["tools"]} if record.get("tools") else {}


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f'"{name}" must be text in quotes, not {value!r:.60}.')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f'"{name}" holds {value[error.start]!a}, which is half of a character.') from None
    return value


def split_examples(examples: Sequence[Example], fraction: float) -> tuple[list[Example], list[Example]]:
    """Those to train on and those to hold out, chosen by content alone, so that copies stay on one side."""
    digests = [example.digest for example in examples]
    distinct = sorted(set(digests))
    held = set(distinct[: min(round(fraction * len(distinct)), len(distinct) - 1)])
    training = [example for example, digest in zip(examples, digests, strict=True) if digest not in held]
    validation = [example for example, digest in zip(examples, digests, strict=True) if digest in held]
    return training, validation

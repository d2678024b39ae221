"""Turns conversations and prompts with their completions into tokens, of which only the answers are targets."""

import hashlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from ...backends.operands import IGNORED
from ..records import Record
from ..tokenizer import Tokenizer
from ..tokenizer.chat import Passage, TemplateMismatchError
from .spellings import Conversation, read_example


class Example(NamedTuple):
    """int32 arrays of one length. The last target is a real one."""

    inputs: np.ndarray
    targets: np.ndarray

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.inputs.tobytes() + self.targets.tobytes()).digest()

    def marked(self, tokenizer: Tokenizer, opening: str, closing: str) -> str:
        """Its text, with each stretch that is learnt between the two marks."""
        ids = np.append(self.inputs, self.targets[-1])
        changes = np.flatnonzero(np.diff(self.targets != IGNORED, prepend=False, append=False)) + 1
        text, marked, start = tokenizer.decode(ids), "", 0
        for change, mark in zip(changes, cycle([opening, closing])):
            stop = len(tokenizer.decode(ids[:change]))
            marked += text[start:stop] + mark
            start = stop
        return marked


@dataclass
class Examples:
    kept: list[Example] = field(default_factory=list)
    origins: list[bytes] = field(default_factory=list)
    """For each, the digest of the first example from the same record."""
    unlearnt: int = 0
    """The records that are marked as not to be learnt."""
    cut: list[str] = field(default_factory=list)
    """The file and line of each example that was truncated, and lost the end of its answers."""
    dropped: list[str] = field(default_factory=list)
    """The same for those whose first answer starts past the limit."""
    longest: int = 0
    """Before any was cut."""

    def check(self, what: str, seq_len: int, max_seq_len: int) -> None:
        """Refuses if none is kept, and warns of those that are not whole."""
        n_long, n_all = len(self.cut) + len(self.dropped), len(self.kept) + len(self.dropped)
        if not n_all:
            raise ValueError(f"The {what} has no examples{' that are to be learnt' if self.unlearnt else ''}.")
        cure = f"The longest has {self.longest:,}"
        if self.longest <= max_seq_len:
            cure += f", and --seq-len {self.longest} (seq_len= in Python) would keep all of them whole."
        else:
            cure += f", and the model's max_seq_len is {max_seq_len:,}."
        if not self.kept:
            raise ValueError(f"No example in the {what} reaches an answer within {seq_len:,} tokens. {cure}")
        if n_long:
            fates = {"cut short": self.cut, "left out, having no answer within that": self.dropped}
            told = " and ".join(f"{len(at):,} {fate} (first: {at[0]})" for fate, at in fates.items() if at)
            warnings.warn(
                f"{n_long:,} of {n_all:,} examples are longer than {seq_len:,} tokens: {told}. {cure}", stacklevel=2
            )


class ExampleReader:
    """Once it has met a conversation, `tokenizer` is one with a chat template, which the model must keep."""

    def __init__(self, tokenizer: Tokenizer, seq_len: int = 0) -> None:
        self.tokenizer, self.seq_len, self._chats = tokenizer, seq_len, False

    def read(self, records: Iterable[Record]) -> Examples:
        examples = Examples()
        for place, record in records:
            first, n_sequences = len(examples.kept), 0
            with self._blaming(place):
                for ids, is_answer in self._sequences(record):
                    self._add(examples, place, ids, is_answer)
                    n_sequences += 1
            examples.unlearnt += not n_sequences
            if new := examples.kept[first:]:
                examples.origins += [new[0].digest] * len(new)
        return examples

    def texts(self, place: str, record: Any) -> list[str]:
        """A record as documents of a corpus, of which every token is learnt."""
        with self._blaming(place):
            example = read_example(record)
            if not isinstance(example, Conversation):
                return [] if example is None else [example.text]
            if any(any(message.unlearnt.values()) for message in example.messages if message["role"] == "assistant"):
                raise ValueError("an answer is marked as not to be learnt, which only finetune can leave out.")
            passages, start = self._passages(example), self.tokenizer.decode(self.tokenizer.start_ids)
            return [passage.text.removeprefix(start) for passage in passages]

    @contextmanager
    def _blaming(self, place: str) -> Iterator[None]:
        try:
            yield
        except TemplateMismatchError as error:
            raise TemplateMismatchError(
                f"{place}: {error} Give finetune another with --chat-template (chat_template= in Python): a Jinja "
                f"file, or {self.tokenizer.complete_template}, which writes everything."
            ) from None
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None

    def _add(self, examples: Examples, place: str, ids: np.ndarray, is_answer: np.ndarray) -> None:
        # What follows the last answer teaches nothing.
        if not len(answers := np.flatnonzero(is_answer[1:])):
            raise ValueError("the answer has no tokens.")
        examples.longest = max(examples.longest, int(answers[-1]) + 1)
        if answers[0] >= self.seq_len:
            examples.dropped.append(place)
            return
        if answers[-1] >= self.seq_len:
            examples.cut.append(place)
        n = answers[answers < self.seq_len][-1] + 1
        examples.kept.append(Example(ids[:n].copy(), np.where(is_answer, ids, IGNORED)[1 : n + 1].copy()))

    def _passages(self, conversation: Conversation) -> Iterator[Passage]:
        if not self._chats:
            self.tokenizer, self._chats = self.tokenizer.for_chat(), True
        return self.tokenizer.template(**conversation.variables).passages(conversation.messages)

    def _sequences(self, record: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        example = read_example(record)
        if isinstance(example, Conversation):
            for passage in self._passages(example):
                ids, is_answer = self.tokenizer.encode_passage(passage)
                if ids[-1] not in self.tokenizer.end_ids:
                    raise TemplateMismatchError(
                        f"The answer closes with {self.tokenizer.decode(ids[-1:])!r}, at which the model does not stop."
                    )
                yield ids, is_answer
        elif example is not None:
            yield self._completion(example)

    def _completion(self, passage: Passage) -> tuple[np.ndarray, np.ndarray]:
        """With the start token that `generate` would give its prompt, and with an end token."""
        tokenizer = self.tokenizer
        ids, is_answer = tokenizer.encode_passage(passage)
        start = [] if tuple(ids[: len(tokenizer.start_ids)]) == tokenizer.start_ids else list(tokenizer.start_ids)
        end = []
        if tokenizer.end_ids and is_answer[-1] and ids[-1] not in tokenizer.end_ids:
            end = [tokenizer.end_ids[0] if tokenizer.end_id is None else tokenizer.end_id]
        ids = np.concatenate([start, ids, end]).astype(np.int32)
        return ids, np.pad(is_answer, (len(start), len(end)), constant_values=(False, True))


def split_examples(
    examples: Sequence[Example], fraction: float, origins: Sequence[bytes] = ()
) -> tuple[list[Example], list[Example]]:
    """Those to train on and those to hold out, chosen by content alone, so that copies stay on one side.

    So do the examples of one origin.
    """
    digests = origins or [example.digest for example in examples]
    distinct = sorted(set(digests))
    held = set(distinct[: min(round(fraction * len(distinct)), len(distinct) - 1)])
    training = [example for example, digest in zip(examples, digests, strict=True) if digest not in held]
    validation = [example for example, digest in zip(examples, digests, strict=True) if digest in held]
    return training, validation

"""From messages to text through a model's chat template, for generation and for training alike.

To see what a template does with a conversation, it is rendered once more with a numbered probe at the end of each
message, call, tool and piece of reasoning. A probe that does not come out is something that the template drops.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from .messages import Message, Messages

END_OF_TRANSMISSION = "\x04"
"""Closes an answer for a byte tokenizer, which has no end token."""

_PROBE = re.compile(r"Zq(\d+)Prb")
"""Letters and digits, which pass through `tojson` and `trim` as they are."""
_THINK, _END_THINK = "<think>", "</think>"
_EMPTY_THOUGHT = re.compile(r"^(<think>)?\s*</think>")
_HELLO = {"role": "user", "content": "Hello"}


class TemplateMismatchError(ValueError):
    """The template cannot write a conversation, or leaves some of it out."""


class Passage(NamedTuple):
    """The text of one training sequence."""

    text: str
    learnt: list[tuple[int, int]]
    """Spans of it, in order."""


class _Probes:
    """A conversation and its tools with probes in them. `names[i]` says what probe i stands for."""

    def __init__(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> None:
        self.names: list[str] = []
        self.optional: set[int] = set()
        """Reasoning, which a template may drop from the history, as it does in generation."""
        self.variables = dict(variables)
        if variables.get("tools"):
            self.variables["tools"] = [self._function(tool, "the tools") for tool in variables["tools"]]
        self.messages, self.firsts = [], []
        for number, message in enumerate(messages, 1):
            self.firsts.append(len(self.names))
            self.messages.append(self._message(message, f"message {number}"))
        self.firsts.append(len(self.names))

    def _message(self, message: Message, name: str) -> dict[str, Any]:
        probed, content = dict(message), message["content"]
        if reasoning := message.get("reasoning_content"):
            self.optional.add(len(self.names))
            marked = self._text(reasoning, f"the reasoning of {name}")
            probed |= {key: marked for key, value in message.items() if value == reasoning and key != "content"}
        thought = ""
        if message["role"] == "assistant" and _END_THINK in content:
            thought, _, content = content.rpartition(_END_THINK)
            if thought.strip().removeprefix(_THINK).strip():
                self.optional.add(len(self.names))
                thought = self._text(thought, f"the reasoning of {name}")
            thought += _END_THINK
        # A probe in an empty text would make the template take another branch.
        if content.strip() or not message.get("tool_calls"):
            content = self._text(content, f"{name} ({message['role']})")
        probed["content"] = thought + content
        if calls := message.get("tool_calls"):
            probed["tool_calls"] = [self._function(call, f"the tool calls of {name}") for call in calls]
        return probed

    def _function(self, item: Any, name: str) -> Any:
        if not isinstance(item, Mapping):
            return item
        if "function" in item:
            return {**item, "function": self._function(item["function"], name)}
        probed = {key: self._text(item[key], name) for key in ("name",) if isinstance(item.get(key), str)}
        if isinstance(arguments := item.get("arguments"), Mapping):
            probed["arguments"] = {self._text(str(key), name): value for key, value in arguments.items()}  # type: ignore[assignment]
        return {**item, **probed}

    def _text(self, text: str, name: str) -> str:
        self.names.append(name)
        body = text.rstrip()
        return f"{body}Zq{len(self.names) - 1}Prb{text[len(body) :]}"

    def check(self, text: str, wanted: Collection[int]) -> None:
        if lost := set(wanted) - set(map(int, _PROBE.findall(text))):
            names = list(dict.fromkeys(self.names[probe] for probe in sorted(lost)))
            raise TemplateMismatchError(f"The chat template leaves out {' and '.join(names[:3])}.")


@lru_cache(maxsize=32)
def _writes_role(source: str, role: str) -> bool:
    """Whether a first message of that role comes out, and in another way than an answer."""
    from . import sandbox

    def written(role: str) -> str:
        messages = [{"role": role, "content": "Zq0Prb"}, _HELLO]
        try:
            return sandbox.render(source, messages=messages, bos_token="", eos_token="", tools=None)
        except ValueError:
            return ""

    return "Zq0Prb" in written(role) and written(role) != written("assistant")


@dataclass(frozen=True)
class Template:
    source: str
    variables: Mapping[str, Any]
    markers: Sequence[Collection[str]]
    """The text of each token that can close a turn: the special ones, and then the other added ones."""
    ends: Sequence[str]
    """The text of each token that ends generation, the usual one first."""

    def render(self, messages: Messages, add_generation_prompt: bool) -> str:
        from . import sandbox

        if any(m["role"] == "developer" for m in messages) and not _writes_role(self.source, "developer"):
            messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
        variables = {"tools": None, "documents": None, **self.variables}
        variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return sandbox.render(self.source, **variables)
        except ValueError as error:
            raise TemplateMismatchError(str(error)) from None

    @cached_property
    def _after_answer(self) -> str:
        return self.render([_HELLO, {"role": "assistant", "content": "Zq0Prb"}], False).partition("Zq0Prb")[2]

    @property
    def closing(self) -> str | None:
        """The token that the template writes after an answer, if it writes one."""
        after = self._after_answer
        for markers in (*self.markers, [END_OF_TRANSMISSION]):
            if found := [marker for marker in markers if marker in after]:
                return min(found, key=lambda marker: (after.index(marker), -len(marker)))
        return None

    def passages(self, messages: Sequence[Message]) -> Iterator[Passage]:
        """Each answer after the very prompt that would generate it, and closed by an end token.

        Answers share a passage as long as each prompt extends the text before it. An assistant's message that opens
        the conversation answers no prompt, and is only context.
        """
        if not any(message["role"] == "assistant" for message in messages[1:]):
            raise ValueError("The conversation has no message of the assistant's to learn from.")
        self._check_roles(messages)
        probes, text = _Probes(messages, self.variables), ""
        learnt: list[tuple[int, int]] = []
        for turn, message in enumerate(messages):
            if turn and message["role"] == "assistant" and message.learnt:
                prompt = self.render(messages[:turn], True)
                answer = self._answer(messages[: turn + 1], prompt, probes)
                if not prompt.startswith(text):
                    yield Passage(text, learnt)
                    learnt = []
                text = prompt + answer
                learnt += [(len(prompt) + start, len(prompt) + stop) for start, stop in _learnt(message, answer)]
        if learnt:
            yield Passage(text, learnt)

    def _check_roles(self, messages: Sequence[Message]) -> None:
        for role in sorted({message["role"] for message in messages} - {"user", "assistant"}):
            if _writes_role(self.source, role):
                continue
            text = self.render(messages, False)
            try:
                other = self.render([{**m, "role": "assistant"} if m["role"] == role else m for m in messages], False)
            except TemplateMismatchError:
                continue
            if text == other:
                raise TemplateMismatchError(f'The chat template writes the role "{role}" as it writes the assistant.')

    def _answer(self, messages: Sequence[Message], prompt: str, probes: _Probes) -> str:
        """What the model should write after `prompt` for the last of the messages."""
        turn, probing = len(messages) - 1, replace(self, variables=probes.variables)
        history = set(range(probes.firsts[turn])) - probes.optional
        own = range(probes.firsts[turn], probes.firsts[turn + 1])
        whole, probed = self.render(messages, False), probing.render(probes.messages[: turn + 1], False)
        if whole.startswith(prompt):
            probes.check(probed, history)
            answer = whole[len(prompt) :]
        else:
            probed_prompt = probing.render(probes.messages[:turn], True)
            probes.check(probed_prompt, history)
            answer = _PROBE.sub("", _last_turn(probed_prompt, probed, turn))

        # Some templates only ever meet answers as history, which has no reasoning. The model does write it.
        opened = prompt.rstrip().endswith(_THINK)
        dropped = any(probe in probes.optional and f"Zq{probe}Prb" not in probed for probe in own)
        if (opened and _END_THINK not in answer) or (dropped and _END_THINK in self.source):
            reasoning = ("" if opened else f"{_THINK}\n") + _reasoning(probes.messages[turn])
            answer = _PROBE.sub("", reasoning) + _EMPTY_THOUGHT.sub("", answer)
            probed = reasoning + probed
        probes.check(probed, own)
        return self._closed(answer, after_last_probe=_PROBE.split(probed)[-1])

    def _closed(self, answer: str, after_last_probe: str) -> str:
        """Up to its end token. That is sought after the answer's own text, which may quote it."""
        ends = [end for end in (self.closing, *self.ends) if end]
        if not ends:
            raise TemplateMismatchError("Neither the chat template nor the tokenizer has a token to end an answer.")
        start = len(answer) - len(after_last_probe) if answer.endswith(after_last_probe) else 0
        if end := re.compile("|".join(map(re.escape, ends))).search(answer, start):
            return answer[: end.end()]
        # The template closes it with plain text or with nothing, at which generation would not stop.
        return answer.removesuffix(self._after_answer) + ends[0]


def _reasoning(message: Mapping[str, Any]) -> str:
    """What follows "<think>" and its line break, through the closing tag."""
    thought, end, _ = message["content"].rpartition(_END_THINK)
    if end:
        return thought.lstrip().removeprefix(_THINK).removeprefix("\n") + end
    return f"{message.get('reasoning_content', '')}\n{_END_THINK}\n\n"


def _last_turn(prompt: str, whole: str, turn: int) -> str:
    """The answer in `whole`, which does not start with the answer's `prompt`. Both have probes."""
    *_, anchor = _PROBE.finditer(prompt)
    header, after = prompt[anchor.end() :], whole.partition(anchor.group())[2]
    for start in (header, header.rstrip(), header.partition(_THINK)[0]):
        if after.startswith(start) and (start == header or _THINK not in after):
            return after[len(start) :]
    raise TemplateMismatchError(
        f"The chat template opens message {turn + 1} in one way when it asks for that answer and in another once it "
        "has it, so training would not match generation."
    )


def _learnt(message: Message, answer: str) -> Iterator[tuple[int, int]]:
    """The spans of an answer that remain without the parts that are marked as not to be learnt."""
    start, cursor = 0, 0
    for key in ("reasoning_content", "content"):
        text, spans = message.get(key) or "", message.unlearnt.get(key, ())
        if (found := answer.find(text.strip(), cursor)) < 0:
            if spans:
                raise TemplateMismatchError("The chat template rewrites an answer, so its marked parts are not found.")
            continue
        cursor, offset = found + len(text.strip()), found - (len(text) - len(text.lstrip()))
        for first, stop in sorted(spans):
            if offset + first > start:
                yield start, offset + first
            start = max(start, min(offset + stop, cursor))
    yield start, len(answer)

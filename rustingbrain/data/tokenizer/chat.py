"""From messages to text through a model's chat template, for generation and for training alike."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

Messages: TypeAlias = Sequence[Mapping[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
END_OF_TRANSMISSION = "\x04"
"""Closes an answer for a byte tokenizer, which has no end token."""

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_PROBE = "\U0010fffdhere\U0010fffd"


def default_template(start: str, closing: str) -> str:
    """Plain words for headers, because a trained model has no embeddings for new tokens."""
    start, closing = (json.dumps(text, ensure_ascii=False) for text in (start, closing))
    return (
        f"{{{{ {start} }}}}"
        "{% for message in messages %}"
        r"{{ message['role'] | capitalize + ':\n' + message['content'] }}"
        f"{{% if message['role'] == 'assistant' %}}{{{{ {closing} }}}}{{% endif %}}"
        r"{{ '\n' }}"
        "{% endfor %}"
        r"{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
    )


def checked(messages: Any) -> list[dict[str, Any]]:
    example = '{"role": "user", "content": "Hello"}'
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError(f"messages must be a list of one or more such as {example}.")
    result = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping):
            raise ValueError(f"Message {number} must be like {example}, not {type(message).__name__}.")
        # A template would print a null as "None".
        message = {key: value for key, value in message.items() if value is not None}
        if message.get("role") not in ROLES:
            raise ValueError(f"Message {number} has the role {message.get('role')!r}; roles are {', '.join(ROLES)}.")
        if message.get("tool_calls"):
            message.setdefault("content", "")
        if not isinstance(message.get("content"), str):
            raise ValueError(f'Message {number} needs text as its "content", not {message.get("content")!r:.60}.')
        if _SURROGATE.search(message["content"]):
            raise ValueError(f"Message {number} holds half of a surrogate pair, which is no character.")
        result.append(message)
    return result


@dataclass(frozen=True)
class Template:
    source: str
    variables: Mapping[str, Any]
    markers: Collection[str]
    """The text of each special token."""
    ends: Collection[str]
    """The text of each token that ends generation."""

    def render(self, messages: Messages, add_generation_prompt: bool) -> str:
        from . import sandbox

        variables = {"tools": None, "documents": None, **self.variables}
        return sandbox.render(self.source, **variables, messages=messages, add_generation_prompt=add_generation_prompt)

    @cached_property
    def closing(self) -> str:
        """The first special token after an answer or, in a template of plain text, all that follows one."""
        text = self.render([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}], False)
        after = text.partition(_PROBE)[2]
        found = [marker for marker in self.markers if marker in after]
        if END_OF_TRANSMISSION in after:
            found.append(END_OF_TRANSMISSION)
        return min(found, key=lambda marker: (after.index(marker), -len(marker)), default=after)

    def answers(self, messages: Messages) -> tuple[str, list[tuple[int, int]]]:
        """The conversation's text, and the span of each answer in it.

        An answer starts where the prompt that would have generated it ends, and stops after its end marker.
        """
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        if not turns:
            raise ValueError("The conversation has no message of the assistant's to learn from.")
        if turns[0] == 0:
            raise ValueError("The conversation starts with the assistant, whose message then answers nothing.")
        if not self.closing:
            raise ValueError("The chat template writes nothing after an answer, so a model could not learn to end one.")
        text = self.render(messages, False)
        end = re.compile("|".join(re.escape(marker) for marker in (self.closing, *self.ends) if marker))
        spans = []
        for turn in turns:
            prompt = self.render(messages[:turn], True)
            # The end marker is sought after the answer's own text, which may quote it.
            probed = [*messages[:turn], {**messages[turn], "content": messages[turn]["content"] + _PROBE}]
            _, shown, after = self.render([*probed, *messages[turn + 1 :]], False).rpartition(_PROBE)
            answered = len(text) - len(after) if shown and text.endswith(after) else 0
            marker = end.search(text, max(len(prompt), answered))
            if not text.startswith(prompt) or not marker or not (shown or messages[turn].get("tool_calls")):
                raise ValueError(
                    f"The chat template writes the conversation up to message {turn + 1} in one way when it asks for "
                    "that answer and in another once it has it, so training would not match generation. "
                    "Give the tokenizer a template that only appends: lm.tokenizer = lm.tokenizer.for_chat(template)."
                )
            spans.append((len(prompt), marker.end()))
        return text, spans

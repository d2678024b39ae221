"""Checks messages, and turns the spellings of OpenAI, ShareGPT and axolotl into the one that chat templates read."""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

type Messages = Sequence[Mapping[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "function_call_output", "tool_response"], "tool"),
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MARKS = ("weight", "train", "training", "loss")
_EXAMPLE = '{"role": "user", "content": "Hello"}'


class Message(dict[str, Any]):
    """The fields that a template sees. What is learnt is kept beside them."""

    learnt = True
    unlearnt: Mapping[str, Sequence[tuple[int, int]]] = {}
    """The spans of "content" and "reasoning_content" that are marked as not to be learnt."""


def checked(messages: Any) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError(f"messages must be a list of one or more such as {_EXAMPLE}.")
    result = []
    for number, message in enumerate(messages, 1):
        try:
            result.append(message if isinstance(message, Message) else _message(message))
        except ValueError as error:
            raise ValueError(f"Message {number} {error}") from None
    return result


def _message(given: Any) -> Message:
    if not isinstance(given, Mapping):
        raise ValueError(f"must be like {_EXAMPLE}, not {type(given).__name__}.")
    # A template would print a null as "None", and take an empty list of calls for a call.
    message = Message({key: value for key, value in given.items() if value is not None and value != []})
    spelt = message.get("role") or message.pop("from", None) or message.get("type")
    role = str(spelt).lower()
    message["role"] = _OTHER_ROLES.get(role, role)
    if message["role"] not in ROLES:
        raise ValueError(f"has the role {spelt!r:.60}; roles are {', '.join(ROLES)}.")
    for key in ("value", "output", "refusal"):
        if key in message and not message.get("content"):
            message["content"] = message.pop(key)
    if message.get("audio"):
        raise ValueError("has audio, and a model here reads only text.")

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in ("function_call", "tool_call") and not calls:
        calls = message.pop("content", given)  # ShareGPT's is JSON text, and the Responses API's is the item itself
        if isinstance(calls, str) and calls.lstrip().startswith("<think>"):
            thought, end, calls = calls.partition("</think>")
            message["content"] = thought + end
    if calls:
        message["tool_calls"] = [_call(call) for call in listed(calls, "has a tool call that")]
    if reasoning := next((message[key] for key in _REASONING_KEYS if message.get(key)), None):
        message["reasoning_content"] = reasoning
    if calls or reasoning:
        message.setdefault("content", "")
    if message["role"] == "tool" and "content" in message and not _is_text(message["content"]):
        message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
    _join_parts(message)
    return message


def _is_text(content: Any) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, Mapping) and "text" in str(part.get("type")) for part in content)
    return isinstance(content, str)


def _join_parts(message: Message) -> None:
    """Makes one text of a list of parts, and notes the marks on the message and on its parts."""
    learnt = is_learnt(message, _MARKS) and message.get("masked") is not True
    message.learnt, unlearnt = False, {}
    for key in ["content", "reasoning_content"] if message.get("reasoning_content") else ["content"]:
        text, spans, parts = "", [], message.get(key)
        for part in parts if isinstance(parts, list) else [parts]:
            fields = part if isinstance(part, Mapping) else {"text": part}
            piece = next(
                (fields[k] for k in ("text", "refusal", "content", "value") if fields.get(k) is not None), None
            )
            if not isinstance(piece, str):
                raise ValueError(f'needs text as its "{key}", not {part!r:.60}.')
            if is_learnt(fields, _MARKS, learnt):
                message.learnt = True
            else:
                spans.append((len(text), len(text) + len(piece)))
            text += piece
        message[key], unlearnt[key] = text, spans
    for detail in message.get("train_detail") or message.get("training_detail") or ():
        try:
            if not detail["train"]:
                unlearnt["content"].append((int(detail["begin_offset"]), int(detail["end_offset"]) + 1))
        except (LookupError, TypeError):
            raise ValueError(f"has {detail!r:.60}, not a begin_offset, an end_offset and train.") from None
    message.unlearnt = unlearnt


def is_learnt(fields: Mapping[str, Any], marks: Sequence[str], default: bool = True) -> bool:
    """By the first of the marks that is set. A CSV file has them as text."""
    for mark in marks:
        if (value := str(fields.get(mark)).strip().lower()) in ("true", "1", "1.0"):
            return True
        if value in ("false", "0", "0.0"):
            return False
        if value not in ("none", ""):
            raise ValueError(f'has "{mark}": {fields[mark]!r:.60}, but an answer is either learnt (1) or not (0).')
    return default


def _call(call: Any) -> dict[str, Any]:
    function = parsed(call.get("function") or call, "has a tool call that") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f'has the tool call {call!r:.60}, which needs a "name" and "arguments".')
    arguments = function.get("arguments") or function.get("parameters") or {}
    arguments = parsed(arguments, f'calls {function["name"]} with an "arguments" that')
    named = {"id": name} if (name := call.get("call_id") or call.get("id")) else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def parsed(value: Any, what: str) -> Any:
    """A field that may be stored as JSON text or, as pandas writes a CSV cell, as a Python literal."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(literal := ast.literal_eval(value), list | dict):
            return literal
    raise ValueError(f"{what} is not JSON: {value!r:.60}.")


def listed(value: Any, what: str) -> list[Any]:
    """One object or a list of them, where the list or each item may be JSON text."""
    value = parsed(value, what)
    return [parsed(item, what) for item in (value if isinstance(value, list | tuple) else [value])]

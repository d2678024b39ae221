"""Turns a record as OpenAI, ShareGPT, Alpaca, LLaMA-Factory, axolotl or TRL spells it into a conversation or a text."""

import os
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from ..tokenizer.chat import Passage
from ..tokenizer.messages import Message, checked, is_learnt, listed, parsed

FORMS = (
    '{"messages": [{"role": ..., "content": ...}, ...]}, {"prompt": ..., "completion": ...}, '
    'ShareGPT\'s {"conversations": [...]} or Alpaca\'s {"instruction": ..., "output": ...}'
)

_MESSAGES = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "question", "prompt", "query", "input", "context")
"""All of these that a record has make up the user's message, a line each."""
_ANSWERS = ("output", "response", "answer", "completion")
_CHOSEN = ("chosen", "preferred_output")
_NOT_TEXT = ("image", "images", "video", "videos", "audio", "audios")
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{.*["'](role|from)["']\s*:""", re.DOTALL)


class Conversation(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]
    """For the chat template."""


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Without what a table gives for a missing value: null, or pandas's NaN."""
    present = {key: x for key, x in record.items() if x is not None and not (isinstance(x, float) and x != x)}
    return {str(key).lower(): value for key, value in present.items()} | present


def is_example(record: Any) -> bool:
    """Whether it has the keys of one. Beside a "text", keys as common as "answer" do not count."""
    keys = _fields(record).keys() if isinstance(record, Mapping) else set()
    if keys & {"messages", "conversations", "completion", "completions", *_CHOSEN} or {"instruction", "output"} <= keys:
        return True
    return "text" not in keys and bool(keys & {*_MESSAGES, "segments"} or (keys & {*_QUESTIONS} and keys & {*_ANSWERS}))


def read_example(record: Any) -> Conversation | Passage | None:
    """None if the whole record is marked as not to be learnt."""
    if not isinstance(record, Mapping):
        raise ValueError(f"an example is one JSON object, not a {type(record).__name__}: {FORMS}.")
    fields = _fields(record)
    if isinstance(fields.get("input"), Mapping):  # OpenAI's preference format
        fields |= _fields(fields.pop("input"))
    if media := [key for key in _NOT_TEXT if fields.get(key)]:
        raise ValueError(f'the example has "{media[0]}", and a model here reads only text.')
    if _is_rejected(fields):
        return None
    if "segments" in fields or "completions" in fields:
        return _segments(fields)
    for key in ("prompt", "completion", "chosen"):
        if isinstance(fields.get(key), str) and _LIST_OF_MESSAGES.match(fields[key]):
            fields[key] = parsed(fields[key], f'"{key}"')
    answer_key = next((key for key in (*_CHOSEN, "completion") if key in fields), "")
    in_chat = any(fields.get(key) for key in (*_MESSAGES, "system", "system_prompt", "tools", "instruction"))
    if (
        answer_key
        and not in_chat
        and not any(isinstance(fields.get(k), list | Mapping) for k in ("prompt", answer_key))
    ):
        return _pair(fields, answer_key)
    return Conversation(_with_system(_messages(fields), fields), _variables(fields))


def _is_rejected(fields: dict[str, Any]) -> bool:
    label = str(fields.get("label")).strip().lower()
    if label in ("0", "0.0"):
        raise ValueError(
            '"label" is 0, which may be a class or may mark a bad answer. Write true and false to leave bad answers '
            "out, or rename the field."
        )
    return label == "false" or str(fields.get("weight")) in ("0", "0.0") or not is_learnt(fields, ["kto_tag"])


def _text(fields: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := fields.get(key, ""), str):
        raise ValueError(f'"{key}" must be text in quotes, not {value!r:.60}.')
    return value


def _pair(fields: dict[str, Any], key: str) -> Passage:
    prompt, completion = _text(fields, "prompt"), _text(fields, key)
    if "prompt" not in fields and "rejected" in fields:  # the prompt is the words that both begin with
        common = os.path.commonprefix([completion, _text(fields, "rejected")])  # noqa: RUF071 (not paths)
        prompt = common.rpartition(" ")[0]
        completion = completion[len(prompt) :]
    if not prompt or not completion:
        raise ValueError(f'"{"prompt" if completion else key}" is empty.')
    return Passage(prompt + completion, [(len(prompt), len(prompt) + len(completion))])


def _segments(fields: dict[str, Any]) -> Passage | None:
    """axolotl's texts with a label each, or TRL's steps of an answer with a label each."""
    try:
        if "segments" in fields:
            parts = [(x["text"], is_learnt(x, ["label"])) for x in listed(fields["segments"], '"segments"')]
        else:
            steps, labels = parsed(fields["completions"], '"completions"'), parsed(fields["labels"], '"labels"')
            parts = [(fields["prompt"], False), *(("\n" + x, bool(y)) for x, y in zip(steps, labels, strict=True))]
        text, stops = "".join(part for part, _ in parts), accumulate(len(part) for part, _ in parts)
    except (LookupError, TypeError, AttributeError):
        raise ValueError('"segments" or "completions" must list texts, with a label for each.') from None
    spans = [(stop - len(part), stop) for (part, learnt), stop in zip(parts, stops, strict=True) if learnt and part]
    return Passage(text, spans) if spans else None


def _turns(value: Any, role: str) -> list[Any]:
    return [{"role": role, "content": value}] if isinstance(value, str) else listed(value, "a message")


def _messages(fields: dict[str, Any]) -> list[Message]:
    whole = next((listed(fields[key], f'"{key}"') for key in _MESSAGES if fields.get(key)), None)
    chosen = next((_turns(fields[key], "assistant") for key in _CHOSEN if key in fields), None)
    if chosen and len(chosen) > 1 and checked(chosen)[0]["role"] != "assistant":  # it has its prompt
        return _learning_from(len(chosen) - 1, chosen)
    if whole:
        messages = checked(whole)
        if messages[-1]["role"] == "assistant" or not (chosen or fields.get("completion")):
            return messages
        return _learning_from(len(whole), whole + (chosen or _turns(fields["completion"], "assistant")))

    key = next((key for key in _ANSWERS if key in fields), None)
    if not (chosen or key) or not fields.keys() & {*_QUESTIONS}:
        raise ValueError(f"an example is {FORMS}, but this one has the keys {list(fields)!r:.200}.")
    if key and not chosen:
        if not isinstance(fields[key], list | Mapping) and not _text(fields, key):
            raise ValueError(f'"{key}" is empty.')
        chosen = _turns(fields[key], "assistant")
    assert chosen
    if asked := next((fields[key] for key in ("prompt", "input") if isinstance(fields.get(key), list)), None):
        return _learning_from(len(asked), listed(asked, "a message") + chosen)
    if unplaced := [key for key in ("choices", "options", "article", "passage") if fields.get(key)]:
        raise ValueError(f'"{unplaced[0]}" has no place in a conversation. Write it into the question, or remove it.')
    history = parsed(fields.get("history") or [], '"history"')
    if not isinstance(history, list) or not all(isinstance(x, list | tuple) and len(x) == 2 for x in history):
        raise ValueError(f'"history" must be pairs of a question and an answer, not {history!r:.60}.')
    earlier = [turn for asked, said in history for turn in _turns(asked, "user") + _turns(said, "assistant")]
    question = "\n".join(dict.fromkeys(text for key in _QUESTIONS if (text := _text(fields, key))))
    return checked(earlier + _turns(question, "user") + chosen)


def _learning_from(first: int, messages: list[Any]) -> list[Message]:
    """Answers within a prompt are context only."""
    result = checked(messages)
    if not any(message["role"] == "assistant" for message in result[first:]):
        raise ValueError("the completion has no message of the assistant's to learn from.")
    for message in result[:first]:
        message.learnt = False
    return result


def _with_system(messages: list[Message], fields: dict[str, Any]) -> list[Message]:
    system = _text(fields, "system") or _text(fields, "system_prompt") or _text(fields, "instructions")
    if system and messages[0]["role"] != "system":
        return checked(_turns(system, "system")) + messages
    if system and system != messages[0]["content"]:
        messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"
    return messages


def _variables(fields: dict[str, Any]) -> dict[str, Any]:
    variables = parsed(fields.get("chat_template_kwargs") or {}, '"chat_template_kwargs"')
    if not isinstance(variables, Mapping):
        raise ValueError(f'"chat_template_kwargs" must be an object, not {variables!r:.60}.')
    variables = {name: value for name, value in variables.items() if value is not None}
    if tools := listed(fields.get("tools") or fields.get("functions") or [], '"tools"'):
        variables["tools"] = [_tool(tool) for tool in tools]
    return variables


def _tool(tool: Any) -> dict[str, Any]:
    function = (tool.get("function") or tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise ValueError(f'each of "tools" needs a "name", but one is {tool!r:.60}.')
    function = {key: value for key, value in function.items() if value is not None and key != "type"}
    if function.get("parameters"):
        function["parameters"] = parsed(function["parameters"], f'"parameters" of {function["name"]}')
    return {"type": "function", "function": function}

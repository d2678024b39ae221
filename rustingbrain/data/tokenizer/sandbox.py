"""Runs chat templates, which come from strangers, in Jinja's sandbox with the helpers that transformers gives them."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_CHARACTERS = 1 << 26
MAX_REPEATS = 1 << 20


class _Generation(Extension):
    """Some templates put {% generation %} around the assistant's text. It changes nothing in what they write."""

    tags = {"generation"}  # noqa: RUF012 (as the base class declares it)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        a, b = (len(side) if isinstance(side, str | list | tuple) else abs(side) for side in (left, right))
        if (float(a) ** b if operator == "**" else a * b) > MAX_REPEATS:
            raise jinja2.TemplateError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML, and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    sandbox.filters["tojson"] = _tojson
    helpers = {"raise_exception": _raise_exception, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    return sandbox.from_string(source, helpers)


def render(source: str, /, **variables: Any) -> str:
    parts, length = [], 0
    try:
        for part in _compiled(source).generate(variables):
            if (length := length + len(part)) > MAX_CHARACTERS:
                raise jinja2.TemplateError(f"it writes over {MAX_CHARACTERS:,} characters")
            parts.append(part)
    except Exception as error:  # a template can raise whatever an expression can
        raise ValueError(f"The chat template fails on these messages: {error}") from None
    return "".join(parts)

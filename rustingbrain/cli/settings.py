"""Flags made from the schema of settings."""

import inspect
from collections.abc import Callable, Collection
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import BadParameter, Option

from ..runs.settings import SCHEMA

Command = Callable[..., None]

SUFFIXES = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def _count(text: str) -> int:
    """Such as 2000000, 2e6 or 2M."""
    scale = SUFFIXES.get(text[-1:].upper(), 1)
    try:
        value = Decimal(text[:-1] if scale > 1 else text) * scale
        if abs(value) < 2**63 and value == int(value):
            return int(value)
    except ArithmeticError:
        pass
    raise BadParameter(f"{text!r} is not a whole number such as 2000000, 2e6 or 2M.")


# What a shell cannot spell as Python does.
TYPES: dict[str, Any] = {"val": list[Path], "moe_layers": list[int], "rope_scaling": float}
SPELLINGS = {"lora": ["--lora/--full"], "merge": ["--merge"]}
PARSERS: dict[str, dict[str, Any]] = {"tokens": {"parser": _count, "metavar": "COUNT"}}


def with_settings(names: Collection[str]) -> Callable[[Command], Command]:
    """Gives a command that takes **settings a flag for each name. A flag that is left out arrives as None."""

    def flag(name: str) -> inspect.Parameter:
        kind, meaning = SCHEMA[name]
        kind = TYPES.get(name) or (str if kind is Any else (get_args(kind) or [kind])[0])
        option = Option(*SPELLINGS.get(name, ()), help=meaning, **PARSERS.get(name, {}))
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*own, *map(flag, names)])  # type: ignore[attr-defined]
        return command

    return decorate


def given_flags(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}

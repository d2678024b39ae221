"""Every setting of `train`, by name: the keywords of Python, the flags of the command and the keys of a TOML file."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar, get_args

from ..checks import known_names
from ..models.config import LmConfig, RopeScaling
from ..training.settings import ModelSettings, RunSettings, TextSettings

Group = TypeVar("Group")

GROUPS = (ModelSettings, RunSettings, TextSettings, LmConfig)
SCHEMA: dict[str, tuple[Any, ...]] = {field.name: get_args(field.type) for group in GROUPS for field in fields(group)}
"""Each setting's type and what it means."""


def pick(group: type[Group], settings: Mapping[str, Any]) -> Group:
    """One group's settings, checked."""
    own = {field.name: settings[field.name] for field in fields(group) if field.name in settings}  # type: ignore[arg-type]
    if isinstance(scaling := own.get("rope_scaling"), dict):
        known_names("field of rope_scaling", scaling, [field.name for field in fields(RopeScaling)])
        own["rope_scaling"] = RopeScaling(
            scaling.get("factor", 0.0), **{k: v for k, v in scaling.items() if k != "factor"}
        )
    return group(**own)


def given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Without those left at None, which only for clip_norm means something."""
    settings = {name: value for name, value in keywords.items() if value is not None or name == "clip_norm"}
    return settings | {name: absolute(settings[name]) for name in ("text", "val") if name in settings}


def absolute(paths: Any) -> list[Path]:
    """So that a run resumes from any working folder."""
    return [Path(path).absolute() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def values(*groups: Any) -> dict[str, Any]:
    return {field.name: getattr(group, field.name) for group in groups for field in fields(group)}


def read_toml(path: Path) -> dict[str, Any]:
    """Keys are spelt as keywords or as flags. Paths are relative to the file."""
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from None
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise ValueError(f"{path} gives a setting twice, in two spellings.")
    for name, value in settings.items():
        if isinstance(value, dict) and name not in ("optimizer", "rope_scaling"):
            raise ValueError(f"{path}: settings stand at the top level of the file, not under [{name}].")
    known_names(f"setting in {path}", settings, [*SCHEMA, "text"])
    for name in {"text", "val"} & settings.keys():
        places = settings[name] if isinstance(settings[name], list) else [settings[name]]
        settings[name] = [path.parent / str(place) for place in places]
    if settings.get("tokenizer", "bpe") not in ("bpe", "byte", "char"):
        settings["tokenizer"] = path.parent / str(settings["tokenizer"])
    for name in {"steps", "tokens"} & settings.keys():  # TOML takes 2e9 for a float
        if isinstance(settings[name], float) and settings[name].is_integer():
            settings[name] = int(settings[name])
    return settings

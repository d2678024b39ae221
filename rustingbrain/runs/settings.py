"""Settings as users give them: keywords, flags and TOML files, and what may change when a run is resumed."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from ..checks import known_names
from ..models.config import LmConfig
from .config import BUDGETS, Kind, RunConfig

Settings = dict[str, Any]

SCHEMA: dict[str, tuple[Any, ...]] = {
    field.name: get_args(field.type)
    for field in (*fields(RunConfig), *fields(LmConfig))
    if get_origin(field.type) is Annotated
}
"""Each setting's type and help."""

ARCHITECTURE = ("preset", *(field.name for field in fields(LmConfig)))
PLACEMENT = ("backend", "precision", "threads")
ADAPTER = ("rank", "alpha", "targets")
_NOT_FOR: dict[Kind, tuple[str, ...]] = {
    "train": ("lora", *ADAPTER, "merge", "quantize", "chat_template"),
    "fit": (*ARCHITECTURE, "seed", *PLACEMENT, "lora", *ADAPTER, "quantize", "chat_template"),  # the model has these
    "finetune": (*ARCHITECTURE, "tokenizer"),
}
NAMES = {kind: [name for name in SCHEMA if name not in excluded] for kind, excluded in _NOT_FOR.items()}
"""The settings of each entry point."""

STEP_SETTINGS = (
    *ARCHITECTURE,
    "batch_size",
    "seq_len",
    "optimizer",
    "moments",
    "state",
    "micro_batch_size",
    "recompute",
)
"""Those of `train` that decide how long a step takes, which `bench` takes too."""

CHAT_TEMPLATES = ("default", "chatml")
PATHS = ("text", "val")
CHANGEABLE = (
    *BUDGETS,
    *PLACEMENT,
    *("micro_batch_size", "recompute", "shard", "save_every", "save_minutes", "keep", "val_every", "patience"),
    *PATHS,  # files may move; the data's fingerprint says whether they are still the same
    "chat_template",  # the fingerprint covers it too
    "model",  # so may an adapter's base, which its digest identifies
)
"""What a resumed run may be given anew. The rest shapes the result."""
_ALTERNATIVES = (BUDGETS, ("save_every", "save_minutes"))


def collect(kind: Kind, keywords: Mapping[str, Any], config_file: str | os.PathLike | None, text: Any) -> Settings:
    """The settings that the user gave. Keywords override the TOML file."""
    known_names(f"setting of {kind}", keywords, NAMES[kind])
    from_file = {} if config_file is None else read_toml(kind, Path(config_file))
    return overridden(_cleaned(from_file), _cleaned({**keywords, "text": _absolute(text) or None}))


def _cleaned(settings: Mapping[str, Any]) -> Settings:
    """Without those left at None, which only for clip_norm means something."""
    given = {name: value for name, value in settings.items() if value is not None or name == "clip_norm"}
    if given.get("chat_template", "default") not in CHAT_TEMPLATES and isinstance(given["chat_template"], str | Path):
        given["chat_template"] = os.path.abspath(given["chat_template"])
    return given | {name: _absolute(given[name]) for name in PATHS if name in given}


def _absolute(paths: Any) -> list[Path]:
    """So that a run resumes from any working folder."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    return [Path(path).absolute() for path in paths]


def overridden(old: Settings, new: Settings) -> Settings:
    """`old | new`, except that a new budget replaces all old budgets, and likewise for the time between checkpoints."""
    replaced = {name for group in _ALTERNATIVES if any(new.get(name) for name in group) for name in group}
    return {name: value for name, value in old.items() if name not in replaced} | new


def flattened(config: RunConfig) -> Settings:
    """The inverse of `RunConfig.from_settings`, without the settings of other entry points."""
    foreign = {"train": _NOT_FOR["train"], "fit": ("preset",), "finetune": ("preset", "tokenizer")}[config.kind]
    settings = {name: value for name, value in vars(config).items() if name not in foreign}
    return dict(settings.pop("architecture")) | settings


def read_toml(kind: Kind, path: Path) -> Settings:
    """Keys are spelt as keywords or as flags. Paths are relative to the file."""
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from None
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise ValueError(f"{path} gives a setting twice, in two spellings.")
    for name, value in settings.items():
        if isinstance(value, dict) and name not in ("optimizer", "schedule", "rope_scaling"):
            raise ValueError(f"{path}: settings stand at the top level of the file, not under [{name}].")
    arguments = ["model", "data"] if kind == "finetune" else ["text"]
    known_names(f"setting in {path}", settings, [*NAMES[kind], *arguments])

    if "data" in settings:
        settings["text"] = settings.pop("data")
    for name in settings.keys() & PATHS:
        places = settings[name] if isinstance(settings[name], list) else [settings[name]]
        settings[name] = [path.parent / str(place) for place in places]
    if settings.get("tokenizer", "bpe") not in ("bpe", "byte", "char"):
        settings["tokenizer"] = path.parent / str(settings["tokenizer"])
    if settings.get("chat_template", "default") not in CHAT_TEMPLATES:
        settings["chat_template"] = path.parent / str(settings["chat_template"])
    if "model" in settings:
        local = path.parent / str(settings["model"])
        settings["model"] = str(local if local.exists() else settings["model"])
    for name in settings.keys() & {"steps", "tokens"}:  # TOML takes 2e9 for a float
        if isinstance(settings[name], float) and settings[name].is_integer():
            settings[name] = int(settings[name])
    return settings

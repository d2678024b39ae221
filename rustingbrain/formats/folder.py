"""What every model folder has: config.json, with a section of ours unless it is a published one, and weights."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ..data.text import read_json
from ..staging import staged
from . import adapter_base, destination, tensors
from .checkpoints import UNFINISHED, is_checkpoint

FORMAT_VERSION = 1
SECTION = "rustingbrain"
"""Our key in config.json. transformers keeps it and ignores it."""

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = (
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FILES = (WEIGHTS, INDEX, ADAPTER_CONFIG, ADAPTER_WEIGHTS, *TOKENIZER_FILES, CONFIG, UNFINISHED)
"""Those that a save replaces or removes, because an old one would be read as part of the new model."""
SHARDS = "model-*-of-*.safetensors"
MAX_FILE_BYTES = 5 * 10**9
"""A larger model is written as shards of at most this size."""


def holds_our_model(folder: Path) -> bool:
    try:
        return SECTION in _read_json(folder)
    except (OSError, ValueError):
        return False


def check_saveable(folder: Path) -> None:
    destination.check_writable(folder)
    if is_checkpoint(folder) and folder.exists():
        raise FileExistsError(f"{folder} is a checkpoint, which its run may delete. Save to another folder.")


@contextmanager
def replacing(folder: Path, files: Sequence[str] = FILES) -> Iterator[Path]:
    """`staged` for a model or an adapter. The model that is there now is kept if an adapter needs it."""
    with staged_model(folder, files) as staging:
        yield staging
        adapter_base.preserve(folder)


@contextmanager
def staged_model(folder: Path, files: Sequence[str] = FILES) -> Iterator[Path]:
    """New shards go in beside the old ones, renamed if need be, so that replacing the index swaps them all."""
    owned, old = list(files), {file.name for file in folder.glob(SHARDS)}
    with staged(folder, owned) as staging:
        yield staging
        new = {file.name: file.name for file in staging.glob(SHARDS)}
        if old & new.keys():
            ending = next(f"-{n}.safetensors" for n in count(2) if not any(f"-{n}." in name for name in old))
            new = {name: name.replace(".safetensors", ending) for name in new}
            for name, renamed in new.items():
                (staging / name).rename(staging / renamed)
            index = read_json(staging / INDEX)
            _write_index(staging, {key: new[name] for key, name in index["weight_map"].items()}, index["metadata"])
        owned[:] = dict.fromkeys([*new.values(), *([INDEX] if new else []), *files, *old])


def _write_index(folder: Path, homes: dict[str, str], metadata: dict[str, int]) -> None:
    (folder / INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": homes}, indent=2) + "\n", "utf-8")


def _write_weights(folder: Path, layout: tensors.Layout, arrays: Iterable[np.ndarray]) -> None:
    shards: list[dict[str, Any]] = [{}]
    room = MAX_FILE_BYTES
    for name, tensor in layout.items():
        if (size := tensors.n_bytes({name: tensor})) > room and shards[-1]:
            shards.append({})
            room = MAX_FILE_BYTES
        shards[-1][name] = tensor
        room -= size
    if len(shards) == 1:
        tensors.write(folder / WEIGHTS, layout, arrays)
        return
    files = {folder / f"model-{i:05d}-of-{len(shards):05d}.safetensors": each for i, each in enumerate(shards, 1)}
    tensors.write_several(files, arrays)
    homes = {name: file.name for file, shard in files.items() for name in shard}
    _write_index(folder, homes, {"total_size": tensors.n_bytes(layout)})


def check_destination(folder: Path, overwrite: bool, replace_model: bool = True) -> None:
    """Without `overwrite` a folder must be new or empty or, with `replace_model`, hold a model of ours."""
    check_saveable(folder)
    if overwrite or not (names := destination.contents(folder)):
        return
    if not holds_our_model(folder):
        raise destination.occupied(folder, names)
    if not replace_model:
        raise FileExistsError(
            f"{folder} already holds a model. Choose another --out, or pass --overwrite to replace it."
        )


def still_free(folder: Path, overwrite: bool) -> Path:
    """After training: `folder` or, if something has appeared in it meanwhile, a new one beside it."""
    try:
        check_destination(folder, overwrite, replace_model=False)
        return folder
    except FileExistsError:
        return spare_folder(folder)


def spare_folder(taken: Path) -> Path:
    siblings = (Path(f"{taken.resolve()}-{n}") for n in count(2))
    spare = next(path for path in siblings if not os.path.lexists(path))
    warnings.warn(f"{taken} is no longer empty, so the model is saved to {spare}.", stacklevel=4)
    return spare


def write(
    folder: Path,
    fields: dict[str, Any],
    section: dict[str, Any],
    layout: tensors.Layout,
    arrays: Iterable[np.ndarray],
    overwrite: bool,
    write_more: Callable[[Path], None] | None = None,
) -> None:
    """`layout` and `arrays` are as for `tensors.write`."""
    check_destination(folder, overwrite)
    fields = fields | {SECTION: {"format_version": FORMAT_VERSION} | section}
    with replacing(folder) as staging:
        (staging / CONFIG).write_text(json.dumps(fields, indent=2, default=np.generic.item) + "\n", "utf-8")
        try:
            _write_weights(staging, layout, arrays)
        except OSError as error:
            raise OSError(f"Cannot save to {folder}: {error}") from None
        if write_more:
            write_more(staging)


def _read_json(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        if (folder / UNFINISHED).exists():
            raise FileNotFoundError(f"{folder} holds a run that has saved neither a model nor a checkpoint yet.")
        problem = f"has no {CONFIG}" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"{folder} is not a model folder: it {problem}.")
    return read_json(folder / CONFIG)


@contextmanager
def blaming_config(folder: Path) -> Iterator[None]:
    """Around code that interprets config.json, so that whatever it trips over is reported as that file's fault."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{folder / CONFIG}: {error}") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder / CONFIG} is damaged: {type(error).__name__}: {error}") from None


def read_config(folder: Path) -> dict[str, Any]:
    fields = _read_json(folder)
    if SECTION not in fields:
        return fields
    with blaming_config(folder):
        if (version := fields[SECTION]["format_version"]) > FORMAT_VERSION:
            raise ValueError(f"format version {version} needs a newer rustingbrain.")
    return fields


def weight_files(folder: Path) -> list[str]:
    """The one file, or the shards that the index names."""
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return [WEIGHTS]
    homes = read_json(folder / INDEX).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise ValueError(f"{folder / INDEX} is damaged: it has no weight_map.")
    for name in homes.values():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\:\0]+\.safetensors", name):
            raise ValueError(f"{folder / INDEX} names {name!r}, which is not a safetensors file in the same folder.")
    return sorted(set(homes.values()))


def open_weights(folder: Path) -> AbstractContextManager[tensors.Stored]:
    """Tensors are read one at a time as they are asked for, and in the end all of them must have been."""
    if not any(folder.glob("*.safetensors")) and (pickles := sorted(folder.glob("pytorch_model*.bin"))):
        raise ValueError(
            f"{pickles[0]} is a pickle, which can run code and is never opened. "
            f"Save the model again with transformers, which writes {WEIGHTS}."
        )
    return tensors.opened([folder / name for name in weight_files(folder)], CONFIG)

"""What every model folder has: config.json with a section of ours, and model.safetensors."""

import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..nn.module import WeightSource
from . import destination

FORMAT_VERSION = 1
SECTION = "rustingbrain"
"""Our key in config.json. transformers keeps it and ignores it."""

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
FILES = (WEIGHTS, TOKENIZER, "tokenizer_config.json", "generation_config.json", CONFIG)


def _holds_model(folder: Path) -> bool:
    try:
        return SECTION in _read_json(folder)
    except (OSError, ValueError):
        return False


def check_destination(folder: Path, overwrite: bool, replace_model: bool = True) -> None:
    """Without `overwrite` a folder must be new or empty or, with `replace_model`, hold a model of ours."""
    destination.check_writable(folder)
    if overwrite or not (names := destination.contents(folder)):
        return
    if not _holds_model(folder):
        raise FileExistsError(
            f"{folder} holds something else ({names[0]}{', ...' * (len(names) > 1)}). Choose a new or empty folder, "
            "or pass --overwrite (overwrite=True in Python) to write the model's files into it."
        )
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
        siblings = (Path(f"{folder.resolve()}-{n}") for n in count(2))
        spare = next(path for path in siblings if not os.path.lexists(path))
        warnings.warn(f"{folder} is no longer empty, so the model is saved to {spare}.", stacklevel=3)
        return spare


def write(
    folder: Path,
    fields: dict[str, Any],
    section: dict[str, Any],
    tensors: dict[str, np.ndarray],
    overwrite: bool,
    write_more: Callable[[Path], None] | None = None,
) -> None:
    """Tensors must be contiguous, which safetensors needs and does not check."""
    check_destination(folder, overwrite)
    fields = fields | {SECTION: {"format_version": FORMAT_VERSION} | section}
    with destination.staged(folder, FILES) as staging:
        (staging / CONFIG).write_text(json.dumps(fields, indent=2, default=np.generic.item) + "\n", "utf-8")
        try:
            safetensors.numpy.save_file(tensors, staging / WEIGHTS, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot save to {folder}: {error}") from None
        shutil.copymode(staging / CONFIG, staging / WEIGHTS)  # the library makes its file private
        if write_more:
            write_more(staging)


def _read_json(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        problem = f"has no {CONFIG}" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"{folder} is not a model folder: it {problem}.")
    try:
        return dict(json.loads((folder / CONFIG).read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{folder / CONFIG} is truncated or damaged: {error}") from None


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
        raise ValueError(f"{folder} was not saved by rustingbrain, and only such models can be opened.")
    with blaming_config(folder):
        if (version := fields[SECTION]["format_version"]) > FORMAT_VERSION:
            raise ValueError(f"format version {version} needs a newer rustingbrain.")
    return fields


@contextmanager
def open_weights(folder: Path) -> Iterator[WeightSource]:
    """Tensors are read one at a time as they are asked for, and in the end all of them must have been."""
    path = folder / WEIGHTS
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is incomplete: it has no {WEIGHTS}.")
    try:
        file = safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in unread:
            raise ValueError(f"{path} lacks the tensor {name}, which {CONFIG} calls for.")
        unread.remove(name)
        stored = file.get_slice(name)
        if tuple(stored.get_shape()) != shape or stored.get_dtype() not in ("F64", "F32", "BF16", "F16"):
            found = f"{stored.get_dtype()} {tuple(stored.get_shape())}"
            raise ValueError(f"{path}: {name} is {found}, but {CONFIG} calls for floats of shape {shape}.")
        return file.get_tensor(name)

    with file:
        unread = set(file.keys())
        yield read
    if unread:
        raise ValueError(f"{path} holds the tensor {min(unread)}, which the model in {CONFIG} has no place for.")

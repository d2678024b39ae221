"""The model folder: config.json, model.safetensors and the tokenizer."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..data.tokenizer import Tokenizer
from ..models.config import LmConfig, RopeScaling
from ..models.transformer import Block, Transformer
from ..nn.module import WeightSource
from . import destination, huggingface

FORMAT_VERSION = 1
SECTION = "rustingbrain"
"""Our key in config.json. transformers keeps it and ignores it."""

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
FILES = (WEIGHTS, TOKENIZER, "tokenizer_config.json", "generation_config.json", CONFIG)


def holds_model(folder: Path) -> bool:
    try:
        return SECTION in _read_json(folder)
    except (OSError, ValueError):
        return False


def check_destination(folder: Path, overwrite: bool) -> None:
    destination.check_writable(folder)
    if (names := destination.contents(folder)) and not overwrite and not holds_model(folder):
        raise FileExistsError(
            f"{folder} holds something else ({names[0]}{', ...' * (len(names) > 1)}). Choose a new or empty folder, "
            "or pass --overwrite (overwrite=True in Python) to write the model's files into it."
        )


def save(folder: Path, model: Transformer, tokenizer: Tokenizer | None, overwrite: bool) -> None:
    check_destination(folder, overwrite)
    config = model.config
    block = None if model.block is Block else getattr(model.block, "__name__", type(model.block).__name__)
    model_type = huggingface.OWN_TYPE if block else huggingface.family(config, tokenizer is not None)
    fields = huggingface.config_fields(config, model_type)
    fields |= {"bos_token_id": None, "eos_token_id": tokenizer.end_id if tokenizer else None, "dtype": "float32"}
    fields[SECTION] = {"format_version": FORMAT_VERSION, "config": asdict(config), "block": block}

    tensors = {}
    for name, value in model.state_dict().items():
        rows, start = value.astype(np.float32, copy=False), 0
        for piece, count in huggingface.stored_pieces(name, config, model_type):
            # Runs of whole rows are contiguous, which safetensors needs and does not check.
            tensors[piece] = rows if count is None else rows.reshape(-1, *value.shape[1:][-1:])[start : start + count]
            start += count or 0

    with destination.staged(folder, FILES) as staging:
        (staging / CONFIG).write_text(json.dumps(fields, indent=2, default=np.generic.item) + "\n", "utf-8")
        try:
            safetensors.numpy.save_file(tensors, staging / WEIGHTS, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot save to {folder}: {error}") from None
        shutil.copymode(staging / CONFIG, staging / WEIGHTS)  # the library makes its file private
        if tokenizer:
            tokenizer.save(staging)


@dataclass(frozen=True)
class Stored:
    config: LmConfig
    block: str | None
    """The name of the user's own block, if the model has one."""
    tokenizer: Tokenizer | None
    weights: WeightSource


@contextmanager
def opened(folder: Path) -> Iterator[Stored]:
    """Weights are read one at a time as they are asked for, and in the end all of them must have been."""
    config, model_type, block = _read_config(folder)
    tokenizer = Tokenizer.load(folder) if (folder / TOKENIZER).exists() else None
    path = folder / WEIGHTS
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is incomplete: it has no {WEIGHTS}.")
    try:
        file = safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None

    with file:
        unread = set(file.keys())

        def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
            pieces = huggingface.stored_pieces(name, config, model_type)
            for piece, count in pieces:
                if piece not in unread:
                    raise ValueError(f"{path} lacks the tensor {piece}, which {CONFIG} calls for.")
                unread.remove(piece)
                stored, wanted = file.get_slice(piece), shape if count is None else (count, *shape[1:][-1:])
                if tuple(stored.get_shape()) != wanted or stored.get_dtype() not in ("F32", "BF16", "F16"):
                    found = f"{stored.get_dtype()} {tuple(stored.get_shape())}"
                    raise ValueError(f"{path}: {piece} is {found}, but {CONFIG} calls for floats of shape {wanted}.")
            arrays = [file.get_tensor(piece) for piece, _ in pieces]
            return (np.concatenate(arrays) if len(arrays) > 1 else arrays[0]).reshape(shape)

        yield Stored(config, block, tokenizer, read)
    if unread:
        raise ValueError(f"{path} holds the tensor {min(unread)}, which the model in {CONFIG} has no place for.")


def _read_json(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(
            f"{folder} is not a model folder: it {f'has no {CONFIG}' if folder.exists() else 'does not exist'}."
        )
    try:
        return dict(json.loads((folder / CONFIG).read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{folder / CONFIG} is truncated or damaged: {error}") from None


def _read_config(folder: Path) -> tuple[LmConfig, str, str | None]:
    fields, path = _read_json(folder), folder / CONFIG
    if SECTION not in fields:
        raise ValueError(f"{folder} was not saved by rustingbrain, and only such models can be opened.")
    try:
        section, model_type = fields[SECTION], fields["model_type"]
        if section["format_version"] > FORMAT_VERSION:
            raise ValueError(f"format version {section['format_version']} needs a newer rustingbrain.")
        scaling = section["config"].get("rope_scaling")
        config = LmConfig(**section["config"] | {"rope_scaling": scaling and RopeScaling(**scaling)})
        # transformers reads the outer fields and we read our section: an edit to one would make them differ silently.
        for key, value in huggingface.config_fields(config, model_type).items():
            if fields.get(key, value) != value:
                raise ValueError(f"{key} is {fields[key]!r}, but its {SECTION!r} section implies {value!r}.")
        return config, model_type, section["block"]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None

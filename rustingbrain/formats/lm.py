"""A language model's folder, which is a Hugging Face folder."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..data.tokenizer import Tokenizer
from ..models.config import LmConfig, RopeScaling
from ..models.transformer import Block, Transformer
from ..nn.module import WeightSource
from . import huggingface
from .folder import SECTION, write


def save(folder: Path, model: Transformer, tokenizer: Tokenizer | None, overwrite: bool) -> None:
    config = model.config
    block = None if model.block is Block else getattr(model.block, "__name__", type(model.block).__name__)
    model_type = huggingface.OWN_TYPE if block else huggingface.family(config, tokenizer is not None)
    fields = huggingface.config_fields(config, model_type)
    fields |= {"bos_token_id": None, "eos_token_id": tokenizer.end_id if tokenizer else None, "dtype": "float32"}
    tensors = {}
    for name, value in model.state_dict().items():
        whole, start = value.astype(np.float32, copy=False), 0
        for piece, count in huggingface.stored_pieces(name, config, model_type):
            tensors[piece] = whole if count is None else whole.reshape(_rows(-1, value.shape))[start : start + count]
            start += count or 0
    write(
        folder,
        fields,
        {"config": asdict(config), "block": block},
        tensors,
        overwrite,
        tokenizer.save if tokenizer else None,
    )


def _rows(count: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of so many rows of a vector, a matrix or a stack of matrices."""
    return (count,) if len(shape) == 1 else (count, shape[-1])


def read_config(fields: dict[str, Any]) -> tuple[LmConfig, str | None]:
    """The config, and the name of the user's own block if the model has one."""
    section = fields[SECTION]
    scaling = section["config"].get("rope_scaling")
    config = LmConfig(**section["config"] | {"rope_scaling": scaling and RopeScaling(**scaling)})
    # transformers reads the outer fields and we read our section: an edit to one would make them differ silently.
    for key, value in huggingface.config_fields(config, fields["model_type"]).items():
        if fields.get(key, value) != value:
            raise ValueError(f"{key} is {fields[key]!r}, but its {SECTION!r} section implies {value!r}.")
    return config, section["block"]


def fused(read: WeightSource, config: LmConfig, model_type: str) -> WeightSource:
    """Our parameters, from the stored tensors."""

    def parameter(name: str, shape: tuple[int, ...]) -> np.ndarray:
        pieces = huggingface.stored_pieces(name, config, model_type)
        arrays = [read(piece, shape if count is None else _rows(count, shape)) for piece, count in pieces]
        return (np.concatenate(arrays) if len(arrays) > 1 else arrays[0]).reshape(shape)

    return parameter

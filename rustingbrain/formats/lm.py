"""A language model's folder, which is a Hugging Face folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.operands import BFLOAT16, FLOAT32
from ..checks import one_of
from ..data.tokenizer import Tokenizer
from ..models.config import LmConfig, RopeScaling
from ..models.transformer import Block, Transformer
from ..nn import lora
from ..nn.module import WeightSource
from . import adapter_base, huggingface, published
from . import folder as folder_format
from .folder import CONFIG, SECTION, TOKENIZER, write
from .tensors import Stored

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
DTYPES = {"float32": FLOAT32, "bfloat16": BFLOAT16}


def save(
    folder: Path,
    model: Transformer,
    tokenizer: Tokenizer | None,
    overwrite: bool,
    dtype: str = "float32",
    merge: bool = True,
    matrices: str | None = None,
) -> None:
    """One parameter at a time is copied from the model. Its adapter is merged in or, without `merge`, left out.

    `matrices` is another type than `dtype` for all but the gains and biases.
    """
    model.refuse_if_quantized("saved")
    of_vectors, dtype = DTYPES[one_of("dtype", dtype, DTYPES)], matrices or dtype
    stored = DTYPES[dtype]
    config, parameters = model.config, lora.base_parameters(model)
    block = None if model.block is Block else getattr(model.block, "__name__", type(model.block).__name__)
    model_type = huggingface.OWN_TYPE if block else huggingface.model_type_of(config, tokenizer)
    fields = huggingface.config_fields(config, model_type)
    fields |= {"bos_token_id": None, "eos_token_id": None, "dtype": dtype}
    fields |= tokenizer.special_ids if tokenizer else {}
    layout = {
        piece: (shape, stored if parameter.is_matrix else of_vectors)
        for name, parameter in parameters.items()
        for piece, shape in pieces(name, parameter.shape, config, model_type).items()
    }
    adapters = lora.additions(model) if merge else {}
    weights = (lora.merged_weight(model, parameter, adapters.get(name)) for name, parameter in parameters.items())
    merged = bool(adapters) or getattr(model, "merged_digest", None) == adapter_base.norm_digest(model)
    dither = merged and stored == BFLOAT16

    def converted(x: np.ndarray) -> np.ndarray:
        if x.ndim < 2:
            return x.astype(of_vectors, copy=False)
        return lora.dithered(x) if dither else x.astype(stored, copy=False)

    arrays = map(converted, weights)
    section = {"config": asdict(config), "block": block, "trained": getattr(model, "training_record", None)}
    section["merged"] = merged
    write(folder, fields, section, layout, arrays, overwrite, tokenizer.save if tokenizer else None)


def pieces(name: str, shape: tuple[int, ...], config: LmConfig, model_type: str) -> dict[str, tuple[int, ...]]:
    """The shapes of the stored tensors that hold a parameter. Their elements, end to end, are its elements."""
    stored = huggingface.stored_pieces(name, config, model_type)
    return {piece: shape if count is None else _rows(count, shape) for piece, count in stored}


def _rows(count: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of so many rows of a vector, a matrix or a stack of matrices."""
    return (count,) if len(shape) == 1 else (count, shape[-1])


def read_config(fields: dict[str, Any]) -> tuple[LmConfig, str | None]:
    """The config, and the name of the user's own block if the model has one."""
    if SECTION not in fields:
        return published.read_config(fields), None
    section = fields[SECTION]
    scaling = section["config"].get("rope_scaling")
    config = LmConfig(**section["config"] | {"rope_scaling": scaling and RopeScaling(**scaling)})
    model_type = fields["model_type"]
    if model_type == huggingface.OWN_TYPE:
        return config, section["block"]
    # The family's fields rule, since other tools edit them and pass our section on as it is. That adds only what
    # bears on training, and which sizes were left to follow the others.
    training = {name: getattr(config, name) for name in ("dropout", "balance_loss", "router_z_loss")}
    theirs = replace(published.read_config(fields), **training)
    unchanged = huggingface.model_type_of(config, None) == huggingface.model_type_of(theirs, None)
    if unchanged and huggingface.config_fields(config, model_type) == huggingface.config_fields(theirs, model_type):
        return config, None
    return theirs, None


def read_training_record(fields: dict[str, Any]) -> tuple[int, str] | None:
    match fields.get(SECTION, {}).get("trained"):
        case [int(n_tokens), str(digest)]:
            return n_tokens, digest
    return None


def read_tokenizer(folder: Path) -> Tokenizer | None:
    if (folder / TOKENIZER).exists():
        return Tokenizer.load(folder)
    for name in ("tokenizer_config.json", "tokenizer.model", "vocab.json"):
        if (folder / name).exists():
            raise FileNotFoundError(
                f"{folder} has a {name} but no {TOKENIZER}, the only form of tokenizer that is read. "
                "transformers writes one: AutoTokenizer.from_pretrained(model).save_pretrained(folder)."
            )
    return None


@contextmanager
def stored_weights(folder: Path, model: Transformer) -> Iterator[WeightSource]:
    """The weights in a folder, for a model that is built already. All of them must be read."""
    fields = folder_format.read_config(folder)
    with folder_format.blaming_config(folder):
        config, own_block = read_config(fields)
    if bool(own_block) != (model.block is not Block):
        raise ValueError(f"{folder} was built with {own_block or 'the standard block'}, and this model with another.")
    with folder_format.open_weights(folder) as stored:
        yield fused(stored, config, fields["model_type"])


def reopening(folder: Path, config: LmConfig, model_type: str) -> WeightSource:
    """For a lazy model, which reads each weight when it needs it."""

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        with folder_format.open_weights(folder) as stored:
            stored.unread.clear()
            return fused(stored, config, model_type)(name, shape)

    return read


def fused(read: Stored, config: LmConfig, model_type: str) -> WeightSource:
    """Our parameters, from the stored tensors and in their type."""
    foreign = model_type != huggingface.OWN_TYPE
    # Old versions of transformers stored RoPE's speeds, which follow from the config.
    read.unread -= {name for name in read.unread if name.endswith("rotary_emb.inv_freq")}
    if foreign and not config.tie_embeddings and EMBEDDING in read and HEAD not in read:
        raise ValueError(f"{read.path} lacks the tensor {HEAD}, though tie_word_embeddings is not true in {CONFIG}.")

    def parameter(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if foreign and name == "embedding.weight" and config.tie_embeddings and HEAD in read:
            return _tied(read, shape)
        if foreign and (stacked := huggingface.stacked_name(name)) in read:
            return read(stacked, shape)
        arrays = [read(*piece) for piece in pieces(name, shape, config, model_type).items()]
        if len({array.dtype for array in arrays}) > 1:
            arrays = [array.astype(np.float32) for array in arrays]
        return (np.concatenate(arrays) if len(arrays) > 1 else arrays[0]).reshape(shape)

    return parameter


def _tied(read: Stored, shape: tuple[int, ...]) -> np.ndarray:
    """Some folders store a tied matrix under the head's name, or under both."""
    head = read(HEAD, shape)
    if EMBEDDING in read and not np.array_equal(read(EMBEDDING, shape), head):
        raise ValueError(
            f"{read.path}: {HEAD} differs from {EMBEDDING}, though tie_word_embeddings is true in {CONFIG}. "
            "Set that to false to use both."
        )
    return head

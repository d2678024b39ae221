"""An adapter's base model: how it is recognised, how it is found, and how it is kept from being lost.

Saving an adapter leaves a marker in its base's folder. Whatever is about to replace or delete a marked model first
moves it to `adapter-bases/DIGEST` in the same folder or run, where the adapter finds it again.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.operands import BFLOAT16
from ..nn import lora
from ..nn.module import WeightSource
from ..staging import staged

MARKER = ".rustingbrain-adapter-base"
"""Holds the digest of the model beside it."""
KEPT = "adapter-bases"
HALF_DIGEST = 16
_DIGEST = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")
_MODEL_FILES = ("*config.json", "model*.safetensors*", "tokenizer.json", "special_tokens_map.json", "*.jinja", MARKER)


def norm_digest(model: Any) -> str:
    """Of the last norm's gains, which any training of all weights changes, and LoRA does not."""
    with model.backend.active():
        return _gains_digest(model.backend.to_numpy(model.norm.weight.value))


def _gains_digest(gains: np.ndarray) -> str:
    return hashlib.sha256(gains.astype(np.float32).tobytes()).hexdigest()[:HALF_DIGEST]


def tensor_digest(tensor: np.ndarray) -> str:
    """A matrix counts by the row and column sums of its bits in bfloat16.

    That covers every element at the speed of memory, and is the same in every precision that a model is opened in.
    """
    if tensor.ndim < 2:
        return _gains_digest(tensor)
    bits = tensor.astype(BFLOAT16, copy=False).view(np.uint16).reshape(-1, tensor.shape[-1])
    return hashlib.sha256(b"".join(bits.sum(axis, np.uint16).tobytes() for axis in (0, 1))).hexdigest()


def combined(tensors: Mapping[str, str]) -> str:
    """A model's digest, from its parameters'. The first half is `norm_digest`, all that version 0.1.0 stored."""
    return (
        tensors["norm.weight"] + "-" + hashlib.sha256(repr(sorted(tensors.items())).encode()).hexdigest()[:HALF_DIGEST]
    )


def digesting(read: WeightSource, digests: dict[str, str]) -> WeightSource:
    """`read`, which also notes each tensor's digest."""

    def noting(name: str, shape: tuple[int, ...]) -> np.ndarray:
        tensor = read(name, shape)
        digests[name] = tensor_digest(tensor)
        return tensor

    return noting


def digest(model: Any) -> str:
    """Of all weights but the adapter's."""
    if model.quantize and model.stored_digest:  # quantizing has changed them
        return model.stored_digest
    parameters = model.parameters()
    with model.backend.active():
        return source_digest(lambda name, shape: model.backend.to_numpy(parameters[name].value), model)


def source_digest(read: WeightSource, model: Any) -> str:
    return combined({name: tensor_digest(read(name, p.shape)) for name, p in lora.base_parameters(model).items()})


def marked_digest(folder: Path) -> str | None:
    try:
        text = (folder / MARKER).read_text("ascii", errors="replace")
    except OSError:
        return None
    return text if _DIGEST.fullmatch(text) else None


def _kept_folder(folder: Path) -> Path:
    """A checkpoint's own folder does not last, so its model is kept in the run's."""
    return (folder.parent.parent if folder.parent.name == "checkpoints" else folder) / KEPT


def preserve(folder: Path) -> None:
    """Call this before replacing or deleting the model in `folder`. It does nothing unless an adapter needs it."""
    if (name := marked_digest(folder)) is None:
        return
    kept = _kept_folder(folder.absolute()) / name
    if not kept.exists():
        with staged(kept, ()) as staging:
            for file in {file for pattern in _MODEL_FILES for file in folder.glob(pattern)}:
                try:
                    os.link(file, staging / file.name)
                except OSError:  # a file system without hard links
                    shutil.copy2(file, staging)
    (folder / MARKER).unlink()


def kept_copies(folder: Path, wanted: str) -> list[Path]:
    """Oldest first. `wanted` is a digest, or its first half."""
    copies = [path for path in _kept_folder(folder).glob("*-*") if path.name.startswith(wanted)]
    return sorted(copies, key=lambda path: path.stat().st_mtime_ns)


def relocations(path: Path, beside: Path) -> Iterator[Path]:
    """Where an absolute `path` may be now, if it has moved along with the folder `beside`. The likeliest come first."""
    for n_parts in range(len(path.parts) - 1, 0, -1):
        for ancestor in Path(os.path.abspath(beside)).parents:
            yield ancestor.joinpath(*path.parts[-n_parts:])


def candidates(named: Path, adapter: Path, wanted: str) -> list[Path]:
    """The folders that may hold the base that the adapter in `adapter` names."""
    found = []
    for place in (named, *relocations(named, adapter)):
        try:
            found += kept_copies(place, wanted)
            if (place / "config.json").is_file():
                found.append(place)
        except OSError:  # somebody else's folder
            continue
    return list(dict.fromkeys(found))

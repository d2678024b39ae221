"""A run's checkpoints. Each is a model folder that also holds the optimiser's state and the run's history."""

import json
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..staging import STAGING_PREFIX, staged
from . import destination, tensors

FORMAT_VERSION = 1
FOLDER, PROGRESS, HISTORY = "checkpoints", "checkpoint.json", "history.json"
STATE = "optimizer.state"
"""A safetensors file. Under that suffix, programs that open the model would take it for weights."""
UNFINISHED = "UNFINISHED"
"""A file that says that the run's checkpoints are newer than any model beside it. Saving a model there removes it."""


def listed(run: Path) -> list[Path]:
    """Oldest first. A checkpoint gets its name only once it is whole."""
    names = [name for name in destination.contents(run / FOLDER) if re.fullmatch(r"step-[0-9]+", name)]
    return [run / FOLDER / name for name in sorted(names, key=lambda name: int(name.removeprefix("step-")))]


def latest(run: Path) -> Path | None:
    return max(listed(run)[-1:], default=None)


def unfinished(run: Path) -> Path | None:
    """The checkpoint that stands for a run which has not saved its model yet."""
    return latest(run) if (run / UNFINISHED).exists() else None


def write(
    run: Path,
    step: int,
    progress: dict[str, Any],
    history: dict[str, Any],
    save_model: Callable[[Path], None],
    layout: tensors.Layout,
    state: Iterable[np.ndarray],
) -> None:
    with staged(run / FOLDER / f"step-{step:07d}", ()) as staging:
        save_model(staging)
        tensors.write(staging / STATE, layout, state)
        (staging / HISTORY).write_text(json.dumps(history), "utf-8")
        write_json(staging / PROGRESS, progress | {"step": step})


def write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format_version": FORMAT_VERSION} | fields, indent=2) + "\n", "utf-8")


@contextmanager
def reading(path: Path) -> Iterator[dict[str, Any]]:
    """Yields a JSON file's fields. Whatever the code that interprets them trips over is the file's fault."""
    try:
        fields = json.loads(path.read_bytes())
        if not (newer := fields.get("format_version", FORMAT_VERSION) > FORMAT_VERSION):
            yield fields
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or damaged: {type(error).__name__}: {error}") from None
    if newer:
        raise ValueError(f"{path} has format version {fields['format_version']}, which needs a newer rustingbrain.")


def prune(run: Path, keep: int) -> None:
    """Keeps the latest `keep`, and the one with the lowest validation loss."""
    all_of_them, ranked = listed(run), []
    for checkpoint in all_of_them:
        try:
            with reading(checkpoint / PROGRESS) as progress:
                ranked += [] if progress["val_loss"] is None else [(float(progress["val_loss"]), checkpoint)]
        except (OSError, ValueError):  # a damaged old checkpoint is not the best, and no reason to stop
            continue
    for checkpoint in all_of_them[:-keep]:
        if not ranked or checkpoint != min(ranked)[1]:
            remove(checkpoint)


def remove(folder: Path) -> None:
    """It loses its name first, so that a kill cannot leave half a checkpoint."""
    shutil.rmtree(folder.rename(folder.with_name(STAGING_PREFIX + secrets.token_hex(4))), True)

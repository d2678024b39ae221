"""A run's checkpoints. Each is a model folder that also holds the optimiser's state and the run's history."""

import json
import math
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.text import StrPath
from ..staging import STAGING_PREFIX, staged
from . import adapter_base, destination, tensors

FORMAT_VERSION = 1
RECORD = "run.json"
FOLDER, PROGRESS, HISTORY = "checkpoints", "checkpoint.json", "history.json"
STATE = "optimizer.state"
"""A safetensors file. Under that suffix, programs that open the model would take it for weights."""
UNFINISHED = "UNFINISHED"
"""A file that says that the run's checkpoints are newer than any model beside it. Saving a model there removes it."""
BEST = "best"
"""Beside the checkpoints: the weights with the lowest validation loss, if no checkpoint has them."""
BASE = "base"
"""Beside the checkpoints of an adapter: its base model, if that is stored nowhere else."""
_STEP = re.compile(r"step-[0-9]+")


class Ranked(NamedTuple):
    val_loss: float
    step: int
    folder: Path | None


def is_checkpoint(folder: StrPath) -> bool:
    """Whether a run may delete this folder."""
    path = Path(folder).resolve()
    named_as_ours = _STEP.fullmatch(path.name) is not None or path.name in (BEST, BASE)
    return path.parent.name == FOLDER and named_as_ours and (path.parent.parent / RECORD).exists()


def listed(run: Path) -> list[Path]:
    """Oldest first. A checkpoint gets its name only once it is whole."""
    names = [name for name in destination.contents(run / FOLDER) if _STEP.fullmatch(name)]
    return [run / FOLDER / name for name in sorted(names, key=lambda name: int(name.removeprefix("step-")))]


def latest(run: Path) -> Path | None:
    found = listed(run)
    return found[-1] if found else None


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


def write_best(run: Path, step: int, val_loss: float, save_model: Callable[[Path], None]) -> None:
    folder = run / FOLDER / BEST
    with staged(folder.with_name(f"{STAGING_PREFIX}{BEST}"), ()) as staging:
        save_model(staging)
        write_json(staging / PROGRESS, {"step": step, "val_loss": val_loss})
    if folder.exists():
        remove(folder)
    folder.with_name(f"{STAGING_PREFIX}{BEST}").rename(folder)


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


def best(run: Path) -> Ranked | None:
    """The stored weights with the lowest validation loss. Of equals, a checkpoint and then the earlier."""
    ranked: list[Ranked] = []
    data = None
    for folder in [*listed(run), run / FOLDER / BEST]:
        try:
            with reading(folder / PROGRESS) as progress:
                if progress.get("data", data) != data:  # earlier losses were measured on other tokens
                    ranked, data = [], progress["data"]
                if progress["val_loss"] is not None and math.isfinite(progress["val_loss"]):
                    ranked.append(Ranked(progress["val_loss"], int(progress["step"]), folder))
        except (OSError, ValueError):  # a damaged old checkpoint is not the best, and no reason to stop
            continue
    return min(ranked, key=lambda weights: weights.val_loss, default=None)


def prune(run: Path, keep: int) -> None:
    """Keeps the latest `keep` checkpoints, and the weights with the lowest validation loss."""
    lowest = best(run)
    for folder in [*listed(run)[:-keep], run / FOLDER / BEST]:
        if folder.exists() and not (lowest and folder == lowest.folder):
            remove(folder)


def remove_all(run: Path) -> None:
    for folder in [*listed(run), run / FOLDER / BEST, run / FOLDER / BASE]:
        if folder.exists():
            remove(folder)


def remove(folder: Path) -> None:
    """It loses its name first, so that a kill cannot leave half a checkpoint."""
    adapter_base.preserve(folder)
    shutil.rmtree(folder.rename(folder.with_name(STAGING_PREFIX + secrets.token_hex(4))), ignore_errors=True)

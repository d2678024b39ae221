"""A run's folder: its lock, its stored settings, and where its checkpoints and metrics lie."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

from ..staging import STAGING_PREFIX, staged
from . import checkpoints, destination, folder, metrics

RECORD = "run.json"
LOCK = f"{STAGING_PREFIX}lock"


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """The system drops the lock when its process dies. A folder that was made for it and stays empty goes again."""
    import filelock

    destination.check_writable(run)
    made = [path for path in (run, *run.parents) if not path.exists()]
    run.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(run / LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"Another run is training in {run}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            if not (run / RECORD).exists():
                (run / LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for path in made:
                path.rmdir()


def check_destination(run: Path, resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise ValueError("--resume goes on with a run and --overwrite discards it; give one of the two.")
    names = {*destination.contents(run)}
    if resume and RECORD in names:
        if checkpoints.UNFINISHED not in names and not checkpoints.latest(run):
            raise FileNotFoundError(
                f"The run in {run} has ended, and its checkpoints are gone. rustingbrain finetune trains its model on."
            )
    elif not _holds_run(run):
        folder.check_destination(run, overwrite, replace_model=False)
        if taken := {RECORD, checkpoints.FOLDER, metrics.FILE, metrics.EVENTS} & names:
            raise FileExistsError(f"{run / min(taken)} belongs to no run of ours. Move it, or choose another --out.")
    elif not overwrite and not never_began(run):
        raise FileExistsError(
            f"{run} already holds a run. Pass --resume to go on with it or --overwrite to replace it, "
            "or choose another --out."
        )


def never_began(run: Path) -> bool:
    """Such a folder has nothing to lose."""
    return {*destination.contents(run)} == {RECORD, checkpoints.UNFINISHED}


def _holds_run(run: Path) -> bool:
    try:
        read_record(run)
        return True
    except (OSError, ValueError):
        return False


def plain(value: Any) -> Any:
    """A setting as JSON gives it back. An object that JSON cannot hold is known by its type."""

    def convert(other: Any) -> Any:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if is_dataclass(other) and not isinstance(other, type):
            return ({"name": type(other).__name__.lower()} if hasattr(other, "lr") else {}) | asdict(other)
        return other.item() if hasattr(other, "item") else f"<{type(other).__name__}>"

    return json.loads(json.dumps(value, default=convert))


def read_record(run: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that the user gave, and all of them."""
    with checkpoints.reading(run / RECORD) as record:
        return dict(record["given"]), dict(record["settings"])


def write_record(run: Path, given: dict[str, Any], settings: dict[str, Any]) -> None:
    with staged(run, (checkpoints.UNFINISHED, RECORD)) as staging:
        checkpoints.write_json(staging / RECORD, plain({"given": given, "settings": settings}))
        (staging / checkpoints.UNFINISHED).write_text("This run has not ended. Its latest checkpoint stands for it.\n")


def remove_record(run: Path) -> None:
    for name in (RECORD, checkpoints.UNFINISHED):
        (run / name).unlink(missing_ok=True)


def begin(run: Path, given: dict[str, Any], settings: dict[str, Any], afresh: bool) -> None:
    """Records the settings, and clears away what a killed run, or with `afresh` an earlier one, left."""
    if afresh:
        for checkpoint in checkpoints.listed(run):
            checkpoints.remove(checkpoint)
        shutil.rmtree(run / metrics.EVENTS, ignore_errors=True)
    for place in (run, run / checkpoints.FOLDER):
        for leftover in place.glob(f"{STAGING_PREFIX}*/"):
            shutil.rmtree(leftover, ignore_errors=True)
    write_record(run, given, settings)

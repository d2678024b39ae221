"""A run's folder: its lock, its stored settings, and where its checkpoints and metrics lie."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

from ..checks import one_of
from ..staging import STAGING_PREFIX, staged
from . import adapter_base, checkpoints, destination, folder, metrics
from .checkpoints import RECORD as RECORD

LOCK = f"{STAGING_PREFIX}lock"


@dataclass
class Record:
    """The contents of run.json."""

    given: dict[str, Any] = field(default_factory=dict)
    """The settings that the user gave."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those and the defaults."""
    replaces: list[str | None] | None = None
    """The `weights_digest` of each model in the run's folder that the run may replace. Version 0.1.0 had none."""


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
            is_optimizer_or_schedule = hasattr(other, "lr") or callable(other)
            return asdict(other) | ({"name": type(other).__name__.lower()} if is_optimizer_or_schedule else {})
        return other.item() if hasattr(other, "item") else f"<{type(other).__name__}>"

    return json.loads(json.dumps(value, default=convert))


def read_record(run: Path) -> Record:
    with checkpoints.reading(run / RECORD) as stored:
        record = Record(dict(stored["given"]), dict(stored["settings"]))
        if "replaces" in stored:
            record.replaces = list(stored["replaces"])
        if "kind" not in record.settings:
            _upgrade(record)
        one_of("kind", record.settings["kind"], ("train", "fit", "finetune"))
    return record


def _upgrade(record: Record) -> None:
    """From the names of version 0.1.0."""
    settings = record.settings
    settings["kind"] = "finetune" if "lora" in settings else "fit" if "first_step" in settings else "train"
    for stored in (record.given, settings):
        if "data" in stored:
            stored["text"] = stored.pop("data")


def write_record(run: Path, record: Record) -> None:
    """It also marks the run as unfinished."""
    with staged(run, (checkpoints.UNFINISHED, RECORD)) as staging:
        checkpoints.write_json(staging / RECORD, plain(vars(record)))
        (staging / checkpoints.UNFINISHED).write_text("This run has not ended. Its latest checkpoint stands for it.\n")


def remove_record(run: Path) -> None:
    for name in (RECORD, checkpoints.UNFINISHED):
        (run / name).unlink(missing_ok=True)


def begin(run: Path, record: Record, afresh: bool) -> None:
    """Records the settings, and clears away what a killed run, or with `afresh` an earlier one, left."""
    for place in (run, run / checkpoints.FOLDER):
        for leftover in place.glob(f"{STAGING_PREFIX}*/"):
            shutil.rmtree(leftover, ignore_errors=True)
    if afresh:
        checkpoints.remove_all(run)
        shutil.rmtree(run / metrics.EVENTS, ignore_errors=True)
    write_record(run, record)


def weights_digest(run: Path) -> str | None:
    """Of the tensors of the model or adapter in a folder, without their files' headers. None if there are none."""
    try:
        names = folder.weight_files(run)
    except ValueError:  # a damaged index
        names = sorted(file.name for file in run.glob(folder.SHARDS))
    files = [run / name for name in (*names, folder.ADAPTER_WEIGHTS) if (run / name).is_file()]
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            header_bytes = int.from_bytes(stream.read(8), "little")
            stream.seek(min(header_bytes, file.stat().st_size), os.SEEK_CUR)
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest() if files else None


def check_replaceable(run: Path, record: Record) -> None:
    if weights_digest(run) not in (None, *(record.replaces or ())):
        raise FileExistsError(
            f"The model in {run} is not the one that its run wrote, and resuming would replace it. To train that model "
            f"on, use rustingbrain finetune. To resume the run, first move the .safetensors files out of {run}."
        )


@contextmanager
def scratch(run: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=run) as path:
        yield Path(path)


def finish(run: Path, record: Record, save_model: Callable[[Path], None]) -> Path:
    """Saves the run's result, and returns where: in `run`, unless another model has been saved there meanwhile."""
    present = weights_digest(run)
    if present not in (None, *(record.replaces or ())):
        save_model(spare := folder.spare_folder(run))
        return spare
    with folder.staged_model(run) as staging:
        save_model(staging)
        result = weights_digest(staging)
        # Both are recorded until the files are in place, since a kill may leave either.
        record.replaces = [present, result]
        write_record(run, record)
        if result != present:
            adapter_base.preserve(run)
    record.replaces = [result]
    with staged(run, (RECORD,)) as staging:
        checkpoints.write_json(staging / RECORD, plain(vars(record)))
    return run

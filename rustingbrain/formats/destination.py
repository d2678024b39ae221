"""Writes a folder so that a failure leaves what was there."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

STAGING_PREFIX = ".rustingbrain-saving-"


def contents(folder: Path) -> list[str]:
    """What the folder holds, leaving out the remains of a save that was killed."""
    return sorted(name for name in os.listdir(folder) if not name.startswith(STAGING_PREFIX)) if folder.is_dir() else []


def occupied(folder: Path, names: list[str]) -> FileExistsError:
    return FileExistsError(
        f"{folder} holds something else ({names[0]}{', ...' * (len(names) > 1)}). Choose a new or empty folder, "
        "or pass --overwrite (overwrite=True in Python) to write our files into it."
    )


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise NotADirectoryError(f"Cannot save to {folder}: {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"Cannot save to {folder}: no permission to write in {nearest}.")


@contextmanager
def staged(folder: Path, owned: Sequence[str]) -> Iterator[Path]:
    """Yields a folder to write in. Once all of it is on disk, it becomes `folder`, or its files replace those there.

    Files replace in the order of `owned`, and those of `owned` that were not written again go. Others stay.
    """
    replacing = folder.is_dir()
    staging = (folder if replacing else folder.parent) / f"{STAGING_PREFIX}{secrets.token_hex(4)}"
    staging.mkdir(parents=True)
    try:
        yield staging
        for file in staging.iterdir():
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        if not replacing:
            _sync_names(staging)
            staging.rename(folder)
            _sync_names(folder.parent)
            return
        for name in owned:
            if (staging / name).exists():
                (staging / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        _sync_names(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _sync_names(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot open a folder, and some file systems cannot sync one
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

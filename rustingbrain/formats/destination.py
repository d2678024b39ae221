"""Checks the folder that something is about to be written to."""

import os
from pathlib import Path

from ..staging import STAGING_PREFIX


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

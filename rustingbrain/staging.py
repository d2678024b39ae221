"""Writes a folder atomically, so that a failure leaves what was there."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

STAGING_PREFIX = ".rustingbrain-saving-"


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

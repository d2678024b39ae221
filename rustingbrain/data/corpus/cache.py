"""A folder of prepared data that processes share. An entry appears in one rename, and is never changed."""

import atexit
import errno
import functools
import os
import re
import secrets
import shutil
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ...staging import staged

FOLDER_VARIABLE, LIMIT_VARIABLE = "RUSTINGBRAIN_TOKEN_CACHE", "RUSTINGBRAIN_TOKEN_CACHE_GB"
DISK_FRACTION, MAX_IDLE_DAYS = 0.1, 30
_ENTRY = re.compile(r"(files|tokenizer|tokens)-[0-9a-f]{32}")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rustingbrain", "tokens")
    return Path(os.path.expanduser(os.environ.get(FOLDER_VARIABLE) or default)).absolute()


def cached[T](
    kind: str, key: str, read: Callable[[Path], T], write: Callable[[Path], object], on_wait: Callable[[], None]
) -> T:
    """What `read` makes of an entry's folder. If there is none, or `read` raises ValueError, `write` fills a new one.

    Of several processes one writes, and the others wait for it.
    """
    entry = cache_folder() / f"{kind}-{key[:32]}"
    if not _writable(entry):
        with suppress(OSError, ValueError):
            return read(entry / "data")
        entry = _temporary_cache(entry.parent) / entry.name
    try:
        with _locked(entry, on_wait):
            with suppress(FileNotFoundError, ValueError):
                os.utime(entry)
                return read(entry / "data")
            shutil.rmtree(entry, ignore_errors=True)  # damaged, or left by a process that was killed
            _prune(entry.parent)
            with staged(entry / "data", ()) as staging:
                write(staging)
            return read(entry / "data")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"There is no room for tokens in {entry.parent}. Free some, or set {FOLDER_VARIABLE} to another folder."
        ) from None


def keep_while_alive(folder: Path, user: object) -> None:
    """Protects an entry from eviction until `user` is garbage collected.

    On a network drive, removing a file that another machine has mapped would end its run.
    """
    with suppress(OSError):  # a read-only cache
        lock = FileLock(folder.with_name(f"{secrets.token_hex(8)}.use"), thread_local=False)
        lock.acquire(blocking=False)
        weakref.finalize(user, _release, lock, os.getpid())


def _release(lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            lock.release()
            os.unlink(lock.lock_file)


def _lock(entry: Path) -> FileLock:
    return FileLock(entry.with_suffix(".lock"))


@contextmanager
def _locked(entry: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    lock = _lock(entry)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        on_wait()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _writable(entry: Path) -> bool:
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=entry.parent).close()
        return not entry.exists() or os.access(entry, os.W_OK)
    return False


@functools.cache
def _temporary_cache(root: Path) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="rustingbrain-tokens-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    warnings.warn(
        f"{root} cannot be written, so tokens go to {folder} until this process ends. To keep them, set "
        f"{FOLDER_VARIABLE} to another folder.",
        stacklevel=2,
    )
    return folder


def _max_bytes(root: Path) -> float:
    if not (given := os.environ.get(LIMIT_VARIABLE)):
        return DISK_FRACTION * shutil.disk_usage(root).total
    if not re.fullmatch(r"\d+(\.\d*)?", given):
        raise ValueError(f"{LIMIT_VARIABLE} must be a number of gigabytes, such as 50, not {given!r}.")
    return 1e9 * float(given)


def _prune(root: Path) -> None:
    """Evicts the least recently used entries beyond the size limit. Other files and entries in use are left alone."""
    room = _max_bytes(root)
    oldest = time.time() - MAX_IDLE_DAYS * 86400
    found = []
    for entry in root.iterdir():
        if _ENTRY.fullmatch(entry.name):
            with suppress(OSError):  # another process removed it
                found.append((entry.stat().st_mtime, sum(file.stat().st_size for file in entry.glob("data/*")), entry))
    for used, size, entry in sorted(found, reverse=True):
        if used >= oldest and 0 < size <= room:
            room -= size
            continue
        with suppress(OSError), _lock(entry).acquire(blocking=False):  # a held lock raises Timeout, an OSError
            for use in entry.glob("*.use"):
                with FileLock(use).acquire(blocking=False):
                    pass
            shutil.rmtree(entry)
            entry.with_suffix(".lock").unlink()

"""What a card has shown about the kernels, kept on disk for later runs."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from .device import Card


def cache_path(subject: str, card: Card, versions: dict[str, str]) -> Path:
    """One file for each card, set of library versions and text of the kernels."""
    key = hashlib.sha256(repr((card, versions)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        key.update(source.read_bytes())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return folder / "rustingbrain" / f"{subject}-{key.hexdigest()[:16]}.json"


def read_entries(path: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, AttributeError):  # a missing or damaged file only means doing the work again
        return {key: str(value) for key, value in json.loads(path.read_text()).items()}
    return {}


def store_entry(path: Path, key: str, value: str) -> None:
    aside = path.with_suffix(f".{os.getpid()}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        aside.write_text(json.dumps(read_entries(path) | {key: value}, indent=1))
        aside.replace(path)

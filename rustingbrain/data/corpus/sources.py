"""Decides which files a corpus is made of, and tells when they change."""

import codecs
import hashlib
import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..examples.spellings import is_example
from ..records import FORMATS, Record, format_of, records, suffix
from ..text import BOM, COMPRESSED, DAMAGED, Paths, as_paths, check_encoding, open_bytes, open_text

_SURELY_TEXT = {".txt", ".text", ".md", ".rst"}
_UNREADABLE = {".7z", ".arrow", ".epub", ".pdf", ".rar", ".tar", ".tgz", ".zip"}
_UNREADABLE |= {".doc", ".docx", ".ods", ".rtf", ".xls", ".xlsx"}
_NO_TEXT = 'records without a "text" or an example'
_JUNK = re.compile(r"\..*|~\$.*|__pycache__|__MACOSX|node_modules|Thumbs\.db|desktop\.ini", re.DOTALL)
_LEFT_OUT = {
    "about the data": re.compile(r"(readme|licen[cs]e|copying|(md5|sha\d+)sums)(\.(md|txt|rst))?", re.IGNORECASE),
    "a backup or unfinished": re.compile(r".*(~|\.(bak|orig|tmp|part|crdownload|incomplete))", re.IGNORECASE),
}
_TRAINING_SPLIT = re.compile(r"(^|[/.]|\w\d-)train(ing)?[-_./\d]")
_OTHER_SPLIT = re.compile(r"(^|[/.]|\w\d-)(val|valid|validation|dev|test)[-_./\d]")
_HEAD = 8192


def find_files(paths: Paths, encoding: str, exclude: Collection[Path] = ()) -> list[Path]:
    """The files that are named, and the text in the folders that are, less the files and folders of `exclude`.

    One warning names whatever else a folder's owner might have expected to be read.
    """
    check_encoding(encoding)
    given, files = as_paths(paths), []
    seen = {path.resolve() for path in (*exclude, *(path for path in given if not path.is_dir()))}
    for path in given:
        if path.is_dir():
            files += _in_folder(path, encoding, seen, alone=len(given) == 1)
        elif suffix(path) in _UNREADABLE:
            raise ValueError(f"{path} is a {suffix(path)} file. Unpack or convert it to text, JSON, CSV or Parquet.")
        else:
            files.append(path)
    if not files:
        raise ValueError(f"There is no text, JSON, CSV or Parquet file in {', '.join(map(str, given))}.")
    return files


def _in_folder(folder: Path, encoding: str, seen: set[Path], alone: bool) -> list[Path]:
    reasons = {path: _reason_to_skip(path, encoding) for path in _walk(folder, seen)}
    if all(reasons.values()):  # then the text may be in a field of another name
        reasons |= {path: "" for path, why in reasons.items() if why == _NO_TEXT and format_of(path) == "csv"}
    data = {
        path: path.relative_to(folder).as_posix().lower()
        for path, reason in reasons.items()
        if not reason and suffix(path) in {*FORMATS, ".txt", ".raw", ".tokens"}
    }
    if any(map(_TRAINING_SPLIT.search, data.values())):
        others = (path for path, name in data.items() if _OTHER_SPLIT.search(name) and not _TRAINING_SPLIT.search(name))
        reasons.update(dict.fromkeys(others, "not the training split; see --val"))
    names = defaultdict(list)
    for path, reason in reasons.items():
        names[reason].append(path)
    files = names.pop("", [])
    left_out = "; ".join(f"{_first_names(paths, folder)} ({reason})" for reason, paths in names.items())
    note = left_out and f" Left out of {folder}: {left_out}. A file that you name itself is always read."
    if alone and not files:
        raise ValueError(f"There is no text, JSON, CSV or Parquet file in {folder}.{note}")
    if note:
        warnings.warn(note.strip(), stacklevel=2)
    return files


def _first_names(paths: list[Path], folder: Path) -> str:
    names = ", ".join(str(path.relative_to(folder)) for path in paths[:3])
    return names + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Files and model folders, in one order on every system. Links are followed, and nothing comes twice."""
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if _JUNK.fullmatch(name) or (real := Path(os.path.realpath(path))) in seen:
            continue
        seen.add(real)
        if path.is_dir() and not _holds_a_model(path):
            yield from _walk(path, seen)
        else:
            yield path


def _holds_a_model(folder: Path) -> bool:
    marks = "model.safetensors", "model.safetensors.index.json", "adapter_config.json", "metrics.jsonl", "run.json"
    return any((folder / name).exists() for name in marks)


def _reason_to_skip(path: Path, encoding: str) -> str:
    """Empty for a file to read. What is named as text is read, so that a fault in it is an error and not a gap."""
    if not path.is_file():
        return "a model or a run" if path.is_dir() else "a broken link or not a file"
    for reason, pattern in _LEFT_OUT.items():
        if pattern.fullmatch(path.name):
            return reason
    if suffix(path) in _UNREADABLE:
        return "to be unpacked or converted first"
    if suffix(path) in (".json", ".csv", ".tsv"):
        return "" if _holds_text(path, encoding) else _NO_TEXT
    if suffix(path) in FORMATS or suffix(path) in _SURELY_TEXT:
        return ""
    return "binary" if _is_binary(path, encoding) else ""


def _holds_text(file: Path, encoding: str) -> bool:
    """Folders also have JSON and CSV files that only describe the data."""
    found = []
    try:
        for record in islice(records(file, encoding), 2):
            found.append(record)
    except ValueError as error:
        if not found:
            return f"{file}, line" not in str(error)  # a wrong encoding or a damaged archive, which reading reports
        found.append(("", None))
    if not found or not isinstance(first := found[0][1], dict):
        return False
    is_json_lines = format_of(file) == "json" and len(found) > 1 and ": item" not in found[0][0]
    return is_json_lines or "text" in map(str.lower, first) or is_example(first)


def holds_examples(file: Path, encoding: str) -> bool:
    """Whether its first record is an example. A file of them need not be named as JSON."""
    if format_of(file) != "text":
        return is_example(next(records(file, encoding), (None, None))[1])
    try:
        with open_text(file, encoding) as stream:
            if not re.match(rf'[{BOM}\s\[]*\{{\s*"', stream.read(256)):
                return False
        return is_example(next(records(file, encoding))[1])
    except ValueError:
        return False


def examples_in(files: list[Path], encoding: str, text_field: str | None) -> Iterator[Record] | None:
    """The records of files that hold examples, or None if they hold plain text."""
    found = set() if text_field else {file for file in files if file.is_file() and holds_examples(file, encoding)}
    if not found:
        return None
    if others := [file for file in files if file not in found and file.stat().st_size]:
        raise ValueError(f"{min(found)} holds examples and {others[0]} plain text; give one kind or the other.")
    return (record for file in files for record in records(file, encoding))


def _is_binary(file: Path, encoding: str) -> bool:
    try:
        with open_bytes(file) as stream:
            head = stream.read(_HEAD)
        return "\0" in codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeError:
        return re.search(rb"[\0-\x08]", head) is not None
    except DAMAGED:
        return False


class Stamp(NamedTuple):
    path: str
    size: int
    modified: int
    changed: int
    """Unlike `modified`, this time cannot be set back by `cp -p` or `touch`."""


def stamps(files: list[Path]) -> list[Stamp]:
    stats = zip(files, map(os.stat, files), strict=True)
    return [Stamp(os.path.abspath(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats]


def digest_of(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def content_digest(files: list[Path], on_bytes: Callable[[int], None]) -> str:
    """Of what the files hold and how each is read, wherever they lie."""
    whole = hashlib.sha256()
    for file in files:
        digest = hashlib.sha256(f"{format_of(file)} {file.suffix.lower() in COMPRESSED} ".encode())
        with file.open("rb") as stream:
            while block := stream.read(1 << 22):
                digest.update(block)
                on_bytes(len(block))
        whole.update(digest.digest())
    return whole.hexdigest()

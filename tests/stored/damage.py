"""Runs commands on damaged copies of the stored examples under a cap on memory, and reports what went wrong."""

import contextlib
import io
import json
import os
import resource
import shutil
import sys
from pathlib import Path

from rustingbrain import cli

from .make import TABLE

STORED = Path(__file__).with_name("v1")
PLAIN = "--backend", "numpy"
COMMANDS = {
    "lm": ["generate", "lm", "a", "--max-new-tokens", "2", *PLAIN],
    "adapter": ["generate", "adapter", "a", "--max-new-tokens", "2", *PLAIN],
    "table": ["predict", "table", "table.csv"],
    "run": ["train", "--out", "run", "--resume", "--steps", "5"],
}
HUGE = 1 << 24


def stored_files(pattern):
    """Those that a command reads."""
    found = [(name, path.relative_to(STORED)) for name in COMMANDS for path in sorted((STORED / name).rglob(pattern))]
    return [(name, path) for name, path in found if path.parent != Path("run") or path.name == "run.json"]


def files():
    """Each file cut short, emptied, or made to claim a header of a terabyte. All must be refused."""
    for name, path in stored_files("*.[js]*"):
        data = (STORED / path).read_bytes()
        for damaged in (data[: len(data) // 2], b"", (1 << 40).to_bytes(8, "little") + data[8:]):
            yield COMMANDS[name], path, damaged, True


def variations(value):
    """With each whole number in turn made absurd, or no number."""
    if isinstance(value, dict):
        yield from (value | {key: new} for key, old in value.items() for new in variations(old))
    elif isinstance(value, list) and value:
        yield from ([new, *value[1:]] for new in variations(value[0]))
    elif type(value) is int:
        yield from (HUGE, -1, "x")


def numbers():
    """A number that nothing depends on may be let through."""
    for name, path in stored_files("*.json"):
        if path.stem in (("checkpoint", "history") if name == "run" else ("config", "adapter_config")):
            for fields in variations(json.loads((STORED / path).read_bytes())):
                yield COMMANDS[name], path, json.dumps(fields).encode(), False


def sizes():
    flags = "d-model", "d-ff", "n-layers", "n-heads", "head-dim", "n-experts", "seq-len", "batch-size"
    for flag in flags:
        for size in (HUGE, 10**30):
            yield ["train", "text.txt", "--out", "new", "--steps", "1", f"--{flag}", str(size), *PLAIN], None, b"", True


def outcome(command):
    sys.argv, printed = ["rustingbrain", *command], io.StringIO()
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())), contextlib.redirect_stderr(printed):
        try:
            cli.main()
        except SystemExit as stopped:
            last = printed.getvalue().splitlines()[-1] if stopped.code else ""
            return "ran" if not stopped.code else last if "allocate" in last or "MemoryError" in last else "refused"
        except Exception as error:
            return repr(error)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    os.chdir(sys.argv[2])
    TABLE.to_csv("table.csv", index=False)
    faults, refused = [], 0
    for command, path, content, must_refuse in {"files": files, "numbers": numbers, "sizes": sizes}[sys.argv[1]]():
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(STORED, ".", dirs_exist_ok=True)
        if path:
            path.write_bytes(content)
        refused += (found := outcome(command)) == "refused"
        if found != "refused" and (must_refuse or found != "ran"):
            faults.append(f"{path or command}, {len(content)} bytes: {found}")
    print(json.dumps({"faults": faults, "refused": refused}, indent=1))

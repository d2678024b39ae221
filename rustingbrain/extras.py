"""How to add an extra to this very installation. The project is not on PyPI, so its name alone would not do."""

import json
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path


def install_line(extra: str) -> str:
    """By the path or URL that pip recorded (PEP 610), unless the package runs from a checkout."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    if (checkout := Path(__file__).parents[1]).joinpath("pyproject.toml").is_file():
        return f'{python} -m pip install -e "{checkout}[{extra}]"'
    url = "<the path or URL that you installed from>"
    with suppress(metadata.PackageNotFoundError, ValueError, LookupError):
        origin = json.loads(metadata.distribution("rustingbrain").read_text("direct_url.json") or "")
        vcs = origin.get("vcs_info")
        url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
    return f'{python} -m pip install "rustingbrain[{extra}] @ {url}"'

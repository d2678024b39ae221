"""A missing extra is named with a line that installs it, however the package was installed."""

import json
from importlib import metadata
from pathlib import Path

import pytest

from rustingbrain import extras

GIT = {"url": "file:///src/rb", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


def test_a_checkout_is_installed_in_place():
    assert extras.install_line("plots").endswith(f' -m pip install -e "{Path(__file__).parents[1]}[plots]"')


@pytest.mark.parametrize(
    ("origin", "url"),
    [({"url": "file:///rb.whl"}, "file:///rb.whl"), (GIT, "git+file:///src/rb@abc"), ({}, "<the path or URL")],
)
def test_an_installed_package_names_its_origin(origin, url, tmp_path, monkeypatch):
    (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(extras, "__file__", str(tmp_path / "rustingbrain/extras.py"))
    monkeypatch.setattr(metadata, "distribution", lambda _: metadata.PathDistribution(tmp_path))
    assert f'pip install "rustingbrain[gguf] @ {url}' in extras.install_line("gguf")

"""The manual's Python snippets run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "docs/architecture.md",
    "docs/finetuning.md",
    "docs/language-models.md",
    "docs/networks.md",
    "docs/published-models.md",
]


@pytest.mark.parametrize("page", PAGES)
def test_snippets(page, story, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("corpus.txt").write_text(story)
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert snippets
    for snippet in snippets:
        exec(compile(snippet, page, "exec"), {})

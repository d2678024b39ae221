"""The manual's Python snippets run, its links lead somewhere, and its reference is whole."""

import re
from pathlib import Path

import pytest

import rustingbrain as rb

ROOT = Path(__file__).parents[1]
PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES)
def test_snippets(page, story, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("corpus.txt").write_text(story)
    Path("penguins.csv").write_text("species,bill\n" + "".join(f"Adelie,{n}\nGentoo,{n + 50}\n" for n in range(20)))
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert snippets
    for snippet in snippets:
        exec(compile(snippet, page, "exec"), {})


def test_the_reference_has_every_public_name_and_each_has_a_docstring():
    assert set(re.findall(r"`rb\.(\w+)", (ROOT / "docs/api.md").read_text("utf-8"))) == {*dir(rb)}
    public = [getattr(rb, name) for name in dir(rb)]
    public += [getattr(module, name) for module in (rb.nn, rb.plots) for name in module.__all__]
    assert [x.__name__ for x in public if not x.__doc__ or x.__doc__.startswith(f"{x.__name__}(")] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]

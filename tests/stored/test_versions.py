"""What any release stored still opens, and gives what it gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.data.corpus import token_files

from .make import EXACT, IDS, ROWS, TABLE, TEXT


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v[0-9]*")), ids=lambda path: path.name)
def gave(request, tmp_path, monkeypatch):
    """Works in a copy of one version's folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("gave.json").read_text())


@pytest.mark.parametrize("name", ["lm", "adapter"])
def test_language_model(gave, name):
    lm = rb.load(name, **EXACT)
    np.testing.assert_allclose(lm.logits(IDS)[0, -1, :8], gave[name], atol=1e-5)
    assert list(lm.tokenizer.encode_chat([{"role": "user", "content": "2 cats"}])) == gave["ids"]


def test_network(gave):
    np.testing.assert_allclose(rb.load("network").predict(ROWS), gave["network"], atol=1e-6)


def test_table_model(gave):
    np.testing.assert_allclose(rb.load("table").predict(TABLE)["probability_small"], gave["table"], atol=1e-6)


def test_token_files(gave):
    tokenizer = rb.Tokenizer.load("lm")
    found = token_files.read(Path("tokens"), tokenizer)
    assert (tokenizer.decode(found.training), tokenizer.decode(found.validation)) == (TEXT[:40], TEXT[40:60])


def test_a_run_resumes_as_it_would_have(gave):
    history = rb.train((), "run", resume=True, steps=8, progress=False).history
    np.testing.assert_allclose(history.losses, gave["run"], atol=1e-4)
    assert len(rb.plots.runs("run").axes[0].lines[0].get_xdata()) == 8

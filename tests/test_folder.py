import json
import os
from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.formats import tensors
from tests.toys import DENSE, OPTIONS, batch, with_lively_weights


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def saved(tmp_path):
    lm = rb.TransformerLm(DENSE, "numpy")
    lm.tokenizer = rb.Tokenizer.char(["abc"])
    lm.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("name", OPTIONS)
def test_round_trip_under_the_right_family(name, tmp_path):
    config, family = OPTIONS[name]
    lm = with_lively_weights(rb.TransformerLm(config, "cpu"))
    lm.save(tmp_path / "a" / "model")
    assert json.loads((tmp_path / "a/model/config.json").read_text())["model_type"] == family
    loaded = rb.load(tmp_path / "a/model", "cpu")
    assert loaded.config == config
    np.testing.assert_equal(loaded.state_dict(), lm.state_dict())
    np.testing.assert_array_equal(loaded.logits(batch(0)[0]), lm.logits(batch(0)[0]))


def test_our_tokenizer_is_never_saved_as_qwen2(tmp_path):
    lm = rb.TransformerLm(replace(DENSE, qkv_bias=True), "numpy")
    lm.tokenizer = rb.Tokenizer.char(["abc"])
    lm.save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "rustingbrain"


def test_saving_again_replaces_the_model_and_keeps_other_files(saved):
    (saved / "notes.txt").write_text("mine")
    rb.TransformerLm(replace(DENSE, n_layers=1), "numpy").save(saved)
    assert sorted(os.listdir(saved)) == ["config.json", "model.safetensors", "notes.txt"]
    assert rb.load(saved, "numpy").config.n_layers == 1


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    lm, before = rb.TransformerLm(DENSE, "numpy"), snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="holds something else"):
        lm.save(tmp_path)
    with pytest.raises(NotADirectoryError):
        lm.save(tmp_path / "config.json")
    assert snapshot(tmp_path) == before
    lm.save(tmp_path, overwrite=True)
    assert rb.load(tmp_path, "numpy").config == DENSE


def test_a_failed_save_loses_nothing(saved, monkeypatch):
    def disk_full(path, _layout, _arrays):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = snapshot(saved)
    monkeypatch.setattr(tensors, "write", disk_full)
    for folder in (saved, saved.parent / "new"):
        with pytest.raises(OSError, match="No space"):
            rb.TransformerLm(replace(DENSE, n_layers=1), "numpy").save(folder)
    assert snapshot(saved) == before
    assert os.listdir(saved.parent) == ["model"]


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"])
def test_a_truncated_file_is_named(saved, name, share):
    content = (saved / name).read_bytes()
    (saved / name).write_bytes(content[: int(len(content) * share) - (share > 0)])
    with pytest.raises(ValueError, match=name):
        rb.load(saved, "numpy")


@pytest.mark.parametrize(
    ("outer", "section", "config", "message"),
    [
        ({}, {"format_version": 2}, {}, "needs a newer rustingbrain"),
        ({"rope_theta": 5.0}, {}, {}, "rope_theta is 5.0"),
        ({"model_type": "gpt2"}, {}, {}, "damaged"),
        ({}, {}, {"colour": "red"}, "colour"),
        ({"num_hidden_layers": 3}, {}, {"n_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, {}, {"n_layers": 1}, "has no place for"),
        ({"vocab_size": 2**24}, {}, {"vocab_size": 2**24}, "calls for floats of shape"),
    ],
)
def test_an_inconsistent_folder_is_refused(saved, outer, section, config, message):
    fields = json.loads((saved / "config.json").read_text()) | outer
    fields["rustingbrain"] |= section
    fields["rustingbrain"]["config"] |= config
    (saved / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=message):
        rb.load(saved, "numpy")

import json
import os
from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.formats import tensors
from tests.tokenizer_toys import byte_level, written
from tests.toys import DENSE, OPTIONS, batch, with_lively_weights
from tests.tuning import with_lively_adapter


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
        ({"model_type": "gpt2"}, {}, {}, "model_type is 'gpt2'"),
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


@pytest.mark.parametrize(
    ("edit", "change"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, {"rope_base": 5.0}),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, {"rope_scaling": rb.RopeScaling(4.0)}),
        ({"rms_norm_eps": 0.1, "max_position_embeddings": 999}, {"norm_eps": 0.1, "max_seq_len": 999}),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 2}, {"sliding_window": 2}),
    ],
)
def test_the_familys_fields_rule_when_another_tool_has_edited_them(edit, change, tmp_path):
    lm = with_lively_weights(rb.TransformerLm(replace(DENSE, dropout=0.25), "numpy"))
    lm.save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | edit))
    wanted, ids = rb.TransformerLm(replace(DENSE, **change), "numpy"), [range(12)]
    wanted.load_state_dict(lm.state_dict())
    opened = rb.load(tmp_path, "numpy")
    np.testing.assert_array_equal(opened.logits(ids), wanted.logits(ids))
    assert opened.config.dropout == 0.25 and not np.allclose(wanted.logits(ids), lm.logits(ids), atol=1e-3)


def test_weights_are_saved_in_bfloat16_on_request(tmp_path):
    lm = with_lively_weights(rb.TransformerLm(DENSE, "numpy"))
    lm.save(tmp_path, dtype="bfloat16")
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    assert (tmp_path / "model.safetensors").stat().st_size < 2 * lm.n_parameters + 4000
    rounded = {name: weight.astype("bfloat16").astype(np.float32) for name, weight in lm.state_dict().items()}
    np.testing.assert_equal(rb.load(tmp_path, "numpy").state_dict(), rounded)


def test_an_added_token_past_the_vocabulary_is_refused_only_where_it_is_needed(tmp_path):
    inner = byte_level()
    rb.TransformerLm(replace(DENSE, vocab_size=inner.get_vocab_size()), "numpy").save(tmp_path / "a")
    inner.add_special_tokens(["<pad>"])
    lm = rb.load(written(tmp_path / "a", inner, pad_token="<pad>"), "numpy")
    assert lm.generate("The cat", 3).prompt_tokens == len(inner.encode("The cat").ids)
    (tmp_path / "a.txt").write_text("The cat <pad> sat " * 99)
    for use in (lambda: lm.generate("a <pad>"), lambda: lm.evaluate(tmp_path / "a.txt")):
        with pytest.raises(ValueError, match=r"holds '<pad>'.* embeddings for only"):
            use()
    lm.export(tmp_path / "a.gguf")
    lm.save(tmp_path / "b")
    assert "pad_token_id" not in json.loads((tmp_path / "b/config.json").read_text())


def test_the_command_merges_an_adapter(run, tmp_path):
    with_lively_weights(rb.TransformerLm(DENSE, "numpy")).save(base := tmp_path / "base")
    lm = with_lively_adapter(rb.load(base, "numpy"))
    lm.save_adapter(adapter := tmp_path / "adapter")
    for dtype, tolerance in ("float32", 1e-4), ("bfloat16", 0.2):
        run("merge", adapter, "--out", tmp_path / dtype, "--dtype", dtype)
        merged = rb.load(tmp_path / dtype, "numpy")
        np.testing.assert_allclose(merged.logits([range(9)]), lm.logits([range(9)]), atol=tolerance)
        assert merged.adapter_config is None
    assert "no adapter" in run("merge", base, "--out", tmp_path / "other", code=1).err
    assert "would be lost" in run("merge", adapter, "--out", base, "--overwrite", code=1).err

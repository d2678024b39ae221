"""Folders as other programs write them. tests/peers compares the logits with those of transformers."""

import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import rustingbrain as rb
from rustingbrain.formats import checkpoints, families, published
from rustingbrain.formats.hub import find
from tests.toys import DENSE, OPTIONS, batch, with_lively_weights

IDS = batch(0)[0]
LLAMA = {
    "model_type": "llama",
    "vocab_size": 61,
    "hidden_size": 64,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
WINDOW = {"model_type": "qwen2", "num_key_value_heads": 1, "use_sliding_window": True, "sliding_window": 5}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}


def edit(folder, **changes):
    fields = json.loads((folder / "config.json").read_text()) | changes
    fields.pop("rustingbrain", None)
    (folder / "config.json").write_text(json.dumps(fields))


def publish(folder, config=DENSE):
    lm = with_lively_weights(rb.TransformerLm(config, "numpy", "float32"))
    lm.save(folder)
    edit(folder)
    return lm


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def shard(folder, dtype=np.float32):
    """Alternate tensors go to alternate files, so that the pieces of one fused matrix lie in both."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    homes = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(sorted(tensors))}
    for home in set(homes.values()):
        save_file({name: tensors[name].astype(dtype) for name in homes if homes[name] == home}, folder / home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


@pytest.mark.parametrize("name", [name for name, (_, family) in OPTIONS.items() if family != "rustingbrain"])
def test_the_outer_fields_alone_give_the_same_model(name, tmp_path):
    lm = publish(tmp_path, OPTIONS[name][0])
    np.testing.assert_array_equal(rb.load(tmp_path, "numpy", "float32").logits(IDS), lm.logits(IDS))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sharded_16_bit_weights(dtype, tmp_path):
    lm = publish(tmp_path)
    shard(tmp_path, dtype)
    rounded = {name: weight.astype(dtype).astype(np.float32) for name, weight in lm.state_dict().items()}
    np.testing.assert_equal(rb.load(tmp_path, "numpy", "float32").state_dict(), rounded)
    if dtype is ml_dtypes.bfloat16:
        assert rb.load(tmp_path, "numpy", "bfloat16").layers[0].attention.qkv.weight.value.dtype == dtype


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "/x.safetensors", "..\\x.safetensors", "C:x.safetensors", "x.bin", 1]
)
def test_an_index_cannot_point_outside_its_folder(name, tmp_path):
    publish(folder := tmp_path / "model")
    (folder / "model.safetensors").rename(tmp_path / "x.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"model.norm.weight": name}}))
    with pytest.raises(ValueError, match="not a safetensors file in the same folder"):
        rb.load(folder, "numpy")


def test_missing_shards_pickles_and_old_tokenizers_are_named(tmp_path):
    publish(tmp_path)
    shard(tmp_path)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"no model-1\.safetensors"):
        rb.load(tmp_path, "numpy")
    (tmp_path / "model-0.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="is a pickle"):
        rb.load(tmp_path, "numpy")
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        rb.load(tmp_path, "numpy")


def test_a_tied_head_may_be_stored_under_either_name_or_both(tmp_path):
    lm, embedding = publish(tmp_path), "model.embed_tokens.weight"
    speeds = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)}
    rewrite(tmp_path, lambda tensors: tensors | speeds | {"lm_head.weight": tensors[embedding]})
    np.testing.assert_array_equal(rb.load(tmp_path, "numpy", "float32").logits(IDS), lm.logits(IDS))
    rewrite(tmp_path, lambda tensors: tensors | {embedding: tensors[embedding] + 1})
    with pytest.raises(ValueError, match=r"differs.*tie_word_embeddings"):
        rb.load(tmp_path, "numpy")
    rewrite(tmp_path, lambda tensors: {name: tensor for name, tensor in tensors.items() if name != embedding})
    np.testing.assert_array_equal(rb.load(tmp_path, "numpy", "float32").logits(IDS), lm.logits(IDS))


def test_a_missing_head_is_not_taken_for_a_tied_one(tmp_path):
    publish(tmp_path)
    edit(tmp_path, tie_word_embeddings=False)
    with pytest.raises(ValueError, match=r"lm_head\.weight.*tie_word_embeddings"):
        rb.load(tmp_path, "numpy")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling.rope_type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "rope_parameters.rope_type is 'yarn'"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_scaling"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "rope_parameters"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        (WINDOW | {"max_window_layers": 1}, "max_window_layers"),
        (WINDOW | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": None}, "hidden_size"),
        ({"rope_scaling": "linear"}, "damaged"),
    ],
)
def test_what_we_would_compute_differently_is_refused_by_name(fields, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | fields))
    with pytest.raises(ValueError, match=f"config.json.*{named}"):
        rb.load(tmp_path, "numpy")


def test_a_new_family_is_one_record(tmp_path, monkeypatch):
    new = replace(families.FAMILIES["qwen3"], model_type="new", architecture="NewForCausalLM", qkv_bias=True)
    monkeypatch.setitem(families.FAMILIES, "new", new)
    lm = publish(tmp_path, replace(DENSE, qkv_bias=True, qk_norm=True))
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["NewForCausalLM"]
    np.testing.assert_array_equal(rb.load(tmp_path, "numpy", "float32").logits(IDS), lm.logits(IDS))


def test_old_and_new_spellings_agree():
    old = published.read_config(LLAMA | {"rope_theta": 500, "rope_scaling": {"type": "llama3", **LLAMA_3}})
    new = published.read_config(LLAMA | {"rope_parameters": {"rope_theta": 500.0, "rope_type": "llama3", **LLAMA_3}})
    assert old == new
    assert (new.rope_base, new.rope_scaling) == (500, rb.RopeScaling(8.0, 16))
    assert published.read_config(LLAMA | WINDOW | {"use_sliding_window": False}).sliding_window is None
    assert published.read_config(LLAMA | WINDOW | {"max_window_layers": 2}).sliding_window is None


def test_loading_saving_and_exporting_hold_no_second_copy(tmp_path):
    lm = rb.TransformerLm(replace(DENSE, vocab_size=256, d_model=128, d_ff=512, n_layers=16), "numpy", "float32")
    lm.tokenizer, size = rb.Tokenizer.byte(), 4 * lm.n_parameters
    calls = [
        (lambda: lm.save(tmp_path / "model"), 0.2),
        (lambda: lm.export(tmp_path / "model.gguf"), 0.2),
        (lambda: rb.load(tmp_path / "model", "numpy", "float32"), 1.2),
    ]
    for call, share in calls:
        call()  # its imports are not counted
        tracemalloc.start()
        try:
            call()
            assert tracemalloc.get_traced_memory()[1] < share * size
        finally:
            tracemalloc.stop()


def test_an_unfinished_run_opens_its_latest_checkpoint(tmp_path):
    (tmp_path / checkpoints.UNFINISHED).touch()
    with pytest.raises(FileNotFoundError, match="nor a checkpoint yet"):
        rb.load(tmp_path, "numpy")
    first, second, third = (rb.TransformerLm(replace(DENSE, n_layers=n), "numpy") for n in (1, 2, 3))
    first.save(tmp_path, overwrite=True)
    first.save(tmp_path / checkpoints.FOLDER / "step-9")
    second.save(tmp_path / checkpoints.FOLDER / "step-10")
    (tmp_path / checkpoints.UNFINISHED).touch()
    with pytest.warns(UserWarning, match="has not finished.*step-10"):
        assert rb.load(tmp_path, "numpy").config == second.config
    third.save(tmp_path)
    assert rb.load(tmp_path, "numpy").config == third.config


def test_eval_takes_int8_and_a_window_shorter_than_a_long_context(run, corpus):
    lm = rb.TransformerLm(replace(DENSE, vocab_size=256, max_seq_len=1 << 17), "numpy")
    lm.tokenizer = rb.Tokenizer.byte()
    with_lively_weights(lm).save("model")
    corpus.write_text(corpus.read_text()[:2500])
    plain, narrow = (
        json.loads(run("eval", "model", corpus, "--backend", "numpy", "--json", *more).out)["loss"]
        for more in ([], ["--quantize", "int8"])
    )
    assert plain == pytest.approx(lm.evaluate(corpus, seq_len=2048)["loss"], rel=1e-6)
    assert narrow != plain
    assert narrow == pytest.approx(plain, rel=0.01)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub that has one model, owner/model. Gives the list of what was asked of it."""
    monkeypatch.chdir(tmp_path)
    asked, snapshot = [], tmp_path / "cache" / "0123abcd"
    publish(snapshot)
    shard(snapshot)

    def small_files(name, revision, allow_patterns, **_):
        asked.append((name, revision))
        assert not any(pattern.endswith((".py", ".bin", ".safetensors", "*")) for pattern in allow_patterns)
        if name != "owner/model":
            raise ConnectionError("no route")
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", small_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, revision: asked.append((file, revision)))
    return asked


def test_a_hub_name_fetches_the_shards_of_one_commit(hub):
    assert rb.load("owner/model", "numpy", revision="v2").source == "owner/model"
    assert hub == [("owner/model", "v2"), ("model-0.safetensors", "0123abcd"), ("model-1.safetensors", "0123abcd")]


def test_a_refused_model_downloads_no_weights(hub, tmp_path):
    edit(tmp_path / "cache" / "0123abcd", hidden_act="gelu")
    with pytest.raises(ValueError, match="hidden_act"):
        rb.load("owner/model", "numpy")
    assert hub == [("owner/model", None)]


def test_a_mistyped_path_is_not_sought_on_the_hub(hub, run):
    Path("owner").mkdir()
    for path in ("modle", "./a/b", "a/b/c", "a/b/", "owner/model", Path("a/b")):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            rb.load(path)
    assert not hub
    assert rb.load("hf://owner/model", "numpy").config.n_layers == 2
    assert "a/b does not exist here, and cannot be downloaded" in run("export", "a/b", "--out", "x.gguf", code=1).err


def test_a_timeout_that_means_no_limit_is_one_that_the_client_can_wait_for(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path)
    find("hf://owner/name")
    assert 3600 < huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT < 2**31 / 1000

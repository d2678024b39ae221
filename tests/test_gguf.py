"""The tests that run llama.cpp skip unless its programs are on PATH."""

import json
import os
import random
from dataclasses import replace

import gguf
import numpy as np
import pytest
from tokenizers import normalizers

import rustingbrain as rb
from tests import llama_cpp
from tests.tokenizer_toys import CHATML, TEXT, byte_level, sentencepiece, written
from tests.toys import DENSE, MOE, OPTIONS, SCRIPTS, with_lively_weights

PROMPT = "The cat sat on a mat"
"""No router is near a tie on it, which float16 could break the other way."""
REFUSED = {
    "moe, top 1, one layer": "moe_layers",
    "moe, top 1": "renormalise_gates",
    "moe, one layer": "moe_layers",
    "bias, qk norm": "qk_norm and qkv_bias",
}
CONFIGS = {name: config for name, (config, _) in OPTIONS.items() if name not in REFUSED} | {
    "moe, bias": replace(MOE, qkv_bias=True),
    "moe, top 1, renormalised": replace(MOE, experts_per_token=1, renormalise_gates=True),
    "bias, llama 3 rope": replace(OPTIONS["llama 3 rope"][0], qkv_bias=True),
    "qk norm, linear rope": replace(OPTIONS["linear rope"][0], qk_norm=True, head_dim=48),
}


def model(config=DENSE, tokenizer=None):
    """Its vocabulary is larger than its tokenizer's."""
    tokenizer = tokenizer or rb.Tokenizer.byte()
    lm = rb.TransformerLm(replace(config, vocab_size=tokenizer.vocab_size + 9), "numpy", "float32")
    lm.tokenizer = tokenizer
    return with_lively_weights(lm)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", CONFIGS)
def test_llama_cpp_computes_our_logits(name, tmp_path):
    lm, window = model(CONFIGS[name]), CONFIGS[name].sliding_window
    if window:
        with pytest.raises(ValueError, match=f"sliding_window={window}.*--context-length {window}"):
            lm.export(tmp_path / "m.gguf")
    lm.export(tmp_path / "m.gguf", "f16", context_length=window)
    expected = lm.logits([lm.tokenizer.encode(PROMPT[:window])])[0, -1]
    assert error(llama_cpp.last_logits(tmp_path / "m.gguf", PROMPT[:window]), expected) < 1e-2


def test_a_model_trained_here_keeps_its_perplexity(corpus, story, tmp_path):
    lm = rb.TransformerLm(replace(DENSE, vocab_size=400, max_seq_len=256), "cpu", "float32", threads=1)
    lm.fit(corpus, 40, batch_size=1, progress=False)
    ours = llama_cpp.our_perplexity(lm, story, 256, 8)
    assert ours < lm.tokenizer.vocab_size / 4
    for kind in ("q8_0", "f16"):
        lm.export(tmp_path / "m.gguf", kind)
        assert llama_cpp.perplexity(tmp_path / "m.gguf", story, 256, 8) == pytest.approx(ours, rel=0.01)


@pytest.mark.parametrize("kind", ["bpe", "byte"])
def test_llama_cpp_splits_any_script_as_we_do(kind, tmp_path):
    samples = [*SCRIPTS.values(), "สวัสดีครับ ÉCOLE приветМир DON'T l'été 1234567 x² e\u0301 '\u017f \u00a0\u3000"]
    text = "\n".join(samples) + "".join(random.Random(0).choices("".join(samples), k=5000))
    tokenizer = rb.Tokenizer.bpe([text, text], 3000) if kind == "bpe" else rb.Tokenizer.byte()
    model(tokenizer=tokenizer).export(tmp_path / "m.gguf")
    assert llama_cpp.tokenize(tmp_path / "m.gguf", text) == tokenizer.encode(text).tolist()


@pytest.mark.parametrize("kind", ["qwen2", "llama-bpe", "smollm", "gpt-2", "legacy", "metaspace"])
def test_llama_cpp_splits_as_published_tokenizers_do(kind, tmp_path):
    pieces = kind in ("legacy", "metaspace")
    inner = sentencepiece(kind == "legacy") if pieces else byte_level(kind, start=kind == "llama-bpe")
    tokenizer = rb.Tokenizer.load(written(tmp_path, inner))
    model(tokenizer=tokenizer).export(tmp_path / "m.gguf")
    text = TEXT + "that cant   1 then" + "".join(SCRIPTS.values()) + "</s>"
    assert llama_cpp.tokenize(tmp_path / "m.gguf", text) == tokenizer.encode_prompt(text).tolist()


def test_what_the_file_holds(tmp_path):
    inner = byte_level(start=True)
    lm = model(tokenizer=rb.Tokenizer.load(written(tmp_path, inner, chat_template=CHATML)).for_chat())
    lm.export(tmp_path / "m.gguf")
    file = gguf.GGUFReader(tmp_path / "m.gguf")
    fields = {key.removeprefix("tokenizer."): field.contents() for key, field in file.fields.items()}
    assert (fields["chat_template"], fields["ggml.add_bos_token"]) == (CHATML, True)
    tokens = fields["ggml.tokens"]
    assert [tokens[fields[f"ggml.{name}_token_id"]] for name in ("bos", "eos", "eot")] == ["<s>", "</s>", "<|im_end|>"]
    assert fields["ggml.token_type"][-10:] == [gguf.TokenType.CONTROL] + [gguf.TokenType.UNUSED] * 9
    tensors = {tensor.name: tensor for tensor in file.tensors}
    types = [tensors[f"blk.0.{name}.weight"].tensor_type.name for name in ("ffn_up", "ffn_down", "ffn_norm")]
    assert types == ["Q8_0", "F16", "F32"]  # ffn_down has rows of 72
    up = tensors["blk.1.ffn_up.weight"]
    assert error(gguf.dequantize(up.data, up.tensor_type), lm.state_dict()["layers.1.ffn.gate_up.weight"][72:]) < 1e-2


def test_an_adapter_is_merged_in(tmp_path):
    lm = model()
    lm.add_adapter(4)
    with_lively_weights(lm).export(tmp_path / "m.gguf", "f16")
    expected = lm.logits([lm.tokenizer.encode(PROMPT)])[0, -1]
    assert error(llama_cpp.last_logits(tmp_path / "m.gguf", PROMPT), expected) < 1e-2


def test_what_llama_cpp_would_compute_differently_is_refused(tmp_path):
    lowering, sparse = byte_level(), json.loads(sentencepiece().to_str())
    lowering.normalizer = normalizers.Lowercase()
    sparse["model"]["merges"].pop()
    diverged = model()
    weights = diverged.state_dict()
    weights["layers.1.ffn.down.weight"][0, 0] = np.nan
    diverged.load_state_dict(weights)
    cases = [(model(OPTIONS[name][0]), named) for name, named in REFUSED.items()] + [
        (model(replace(OPTIONS["llama 3 rope"][0], qk_norm=True)), "rope_scaling"),
        (model(tokenizer=rb.Tokenizer.char(["abc"])), "char tokenizer"),
        (model(tokenizer=rb.Tokenizer(lowering)), "normalizer"),
        (model(tokenizer=rb.Tokenizer(lowering.from_str(json.dumps(sparse)))), "merges"),
        (rb.TransformerLm(DENSE, "numpy"), "no tokenizer"),
        (diverged, "blk.1.ffn_down.weight holds nan"),
    ]
    for lm, named in cases:
        with pytest.raises(ValueError, match=named):
            lm.export(tmp_path / "m.gguf")
    assert not os.listdir(tmp_path)


def test_an_approximated_split_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="approximates"):
        model(tokenizer=rb.Tokenizer(byte_level("tekken"))).export(tmp_path / "m.gguf")


def test_only_an_earlier_export_is_replaced_unasked(run, tmp_path):
    (lm := model()).save("model")
    report = json.loads(run("export", "model", "--out", "new/m.gguf", "--type", "F16", "--json").out)
    assert report["bytes"] == os.path.getsize("new/m.gguf")
    assert "--overwrite" in run("export", "model", "--out", "new/m.gguf", code=1).err
    assert "q8_0, f16" in run("export", "model", "--out", "x.gguf", "--type", "q4", code=1).err
    assert "is a folder" in run("export", "model", "--out", "new", code=1).err
    lm.export("new/m.gguf")
    assert os.path.getsize("new/m.gguf") < report["bytes"]
    (tmp_path / "notes.gguf").write_text("mine")
    with pytest.raises(FileExistsError):
        lm.export("notes.gguf")
    assert (tmp_path / "notes.gguf").read_text() == "mine"
    run("export", "model", "--out", "notes.gguf", "--overwrite")
    assert (tmp_path / "notes.gguf").read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize("adds", [True, False])
@pytest.mark.parametrize("stated", [{}, {"add_bos_token": True}, {"add_bos_token": False, "add_eos_token": True}])
def test_start_and_end_tokens_are_added_as_the_converter_says(adds, stated, tmp_path):
    folder = written(tmp_path / "a", byte_level(start=adds), **stated)
    model(tokenizer=rb.Tokenizer.load(folder)).export(tmp_path / "a.gguf")
    fields, wanted = gguf.GGUFReader(tmp_path / "a.gguf").fields, gguf.SpecialVocab(folder).add_special_token
    for name in ("bos", "eos"):
        assert fields[f"tokenizer.ggml.add_{name}_token"].contents() == wanted.get(name, False)

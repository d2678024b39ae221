"""16-bit state, the plan for absent hardware, files in shards, and adapters on int8 weights and on experts."""

import json
from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.backends.cpu import weights
from rustingbrain.backends.operands import BFLOAT16
from rustingbrain.formats import folder
from tests.test_own_loss import assert_close, lively
from tests.toys import DENSE, MOE, batch


def exact_in_16_bits(lm):
    lm.load_state_dict({name: x.astype(BFLOAT16) for name, x in lm.state_dict().items()})
    return lm


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("config", [DENSE, replace(MOE, tie_embeddings=False)], ids=["dense", "moe"])
@pytest.mark.parametrize("optimizer", [rb.AdamW(3e-3), rb.Muon(3e-3)], ids=["adamw", "muon"])
def test_16_bit_state_follows_float32(backend, config, optimizer):
    losses = {}
    for state in ("float32", "bfloat16"):
        trainer = rb.Trainer(rb.TransformerLm(config, backend, "float32"), optimizer, micro_batch_size=3, state=state)
        losses[state] = [float(trainer.step(*batch(step, 4))) for step in range(25)]
    assert losses["bfloat16"] == pytest.approx(losses["float32"], abs=0.03) and losses["bfloat16"][-1] < 3
    assert {x.dtype for name, x in trainer.state() if "." in name} == {BFLOAT16}
    assert {p.value.dtype for p in trainer.model.parameters().values() if p.is_matrix} == {BFLOAT16}


def test_the_sum_of_many_micro_batches_and_tiny_updates_are_unbiased():
    lm, rows = exact_in_16_bits(lively()), [np.repeat(x, 600, axis=0) for x in batch(0, 1, 4)]
    wanted, before = rb.Trainer(lm).gradients(*rows)["embedding.weight"], lm.state_dict()["embedding.weight"]
    trainer = rb.Trainer(lm, rb.SGD(1e-3), None, micro_batch_size=1, state="bfloat16")
    # Rounded to the nearest, the sum would stop growing at 256 to 512 terms, and the weights would not move.
    found = trainer.gradients(*rows)["embedding.weight"]
    assert (found * wanted).sum() / (wanted * wanted).sum() == pytest.approx(1, abs=0.02)
    for _ in range(20):
        trainer.step(*(x[:1] for x in rows))
    twin = rb.Trainer(exact_in_16_bits(lively()), rb.SGD(1e-3), None)
    for _ in range(20):
        twin.step(*(x[:1] for x in rows))
    found, wanted = (t.model.state_dict()["embedding.weight"] - before for t in (trainer, twin))
    assert (found * wanted).sum() / (wanted * wanted).sum() == pytest.approx(1, abs=0.1)


def test_a_gradient_that_is_not_finite_changes_no_16_bit_weight():
    trainer = rb.Trainer(lively(), loss=lambda m, x, y, w: m.logprobs(x, y).sum(axis=1) * w, state="bfloat16")
    before = trainer.model.state_dict()
    trainer.step(*batch(0), [1, np.nan])
    np.testing.assert_equal(trainer.model.state_dict(), before)
    trainer.step(*batch(0), [1.0, 1.0])
    assert (trainer.skipped_updates, trainer.skipped_in_a_row) == (1, 0)


@pytest.mark.parametrize("moments", [None, "float32"])
def test_a_run_with_16_bit_state_resumes_to_the_same_bits(corpus, tmp_path, moments):
    settings = dict(n_layers=1, seq_len=16, state="bfloat16", moments=moments, schedule=lambda step: 1, progress=False)
    whole = rb.train(corpus, tmp_path / "whole", steps=6, **settings).model
    rb.train(corpus, tmp_path / "parts", steps=3, **settings)
    rb.train(out=tmp_path / "parts", resume=True, steps=6, schedule=lambda step: 1, progress=False)
    np.testing.assert_equal(rb.load(tmp_path / "parts").state_dict(), whole.state_dict())
    assert (tmp_path / "parts/model.safetensors").stat().st_size < 2.1 * whole.n_parameters
    stored = json.loads((tmp_path / "parts/run.json").read_text())["settings"]
    assert (stored["state"], stored["moments"]) == ("bfloat16", moments or "bfloat16")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_large_matrix_is_packed_in_blocks(monkeypatch, precision):
    config, arrays = replace(DENSE, vocab_size=333, qkv_bias=True, d_ff=200), batch(0, 40, 32)
    wanted = rb.Trainer(lively(config, precision=precision)).gradients(*arrays)
    monkeypatch.setattr(weights, "BLOCK_BYTES", 5000)
    lm = lively(config, precision=precision)
    assert len(weights.blocks(lm.head.weight.weight, np.zeros((1280, 64), lm.dtype))) == 6
    assert_close(rb.Trainer(lm).gradients(*arrays), wanted, 1e-5 if precision == "float32" else 1e-2)


def test_validation_on_16_bit_state_leaves_no_packed_copy_of_the_weights():
    trainer = rb.Trainer(lively(replace(DENSE, d_model=256)), state="bfloat16", micro_batch_size=1)
    trainer.evaluate(*batch(0, 4))
    assert not any(parameter.weight.layouts for parameter in trainer.model.parameters().values())


def test_a_lazy_model_starts_from_the_same_weights():
    lazy, wanted = rb.TransformerLm(MOE, "numpy", seed=3, lazy=True), rb.TransformerLm(MOE, "numpy", seed=3)
    assert np.array_equal(lazy.layers[1].ffn.down.value, wanted.layers[1].ffn.down.value)
    np.testing.assert_equal(lazy.logits([[1, 2]]), wanted.logits([[1, 2]]))


def test_the_plan_takes_sharding_and_then_16_bit_state_and_says_how_many_cards_would_do(run):
    def chosen(memory, processes):
        plan = rb.plan(preset="7b", optimizer="adamw", gpu_memory=memory, processes=processes)
        assert plan["parameters"] == 6_738_415_616 and plan["peak_bytes"] < plan["available_bytes"]
        return plan["state"], plan["shard"]

    assert chosen("141G", 8) == ("float32", False)
    assert chosen("24G", 8) == ("float32", True)
    assert chosen("24 GiB", 4) == ("bfloat16", True)
    assert chosen("80GB", 1) == ("bfloat16", False)
    flags = "train", "--dry-run", "--preset", "7b", "--optimizer", "adamw", "--gpu-memory", "24G"
    assert "sharded over" in run(*flags, "--processes", 8).out
    assert "4 cards like this one, which would do" in run(*flags, code=1).err
    assert "such as 24G" in run(*flags[:-1], "24", code=1).err
    assert "--dry-run" in run("train", "--demo", "--processes", 2, code=1).err


def test_a_large_model_is_saved_in_shards_that_replace_each_other_whole(tmp_path, monkeypatch):
    first, second, limit = lively(MOE), rb.TransformerLm(MOE, "cpu"), folder.MAX_FILE_BYTES
    first.save(tmp_path)
    monkeypatch.setattr(folder, "MAX_FILE_BYTES", 100_000)
    for lm in (second, first, second):
        lm.save(tmp_path)
        files = sorted(tmp_path.glob("*.safetensors"))
        assert len(files) == 3 and max(file.stat().st_size for file in files) < 104_000
        np.testing.assert_equal(rb.load(tmp_path).state_dict(), lm.state_dict())
    assert files[0].name == "model-00001-of-00003.safetensors"

    replace_file = type(tmp_path).replace

    def killed_at_the_index(file, target):
        if file.name == folder.INDEX:
            raise KeyboardInterrupt
        return replace_file(file, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(tmp_path), "replace", killed_at_the_index)
        first.save(tmp_path)
    np.testing.assert_equal(rb.load(tmp_path).state_dict(), second.state_dict())
    monkeypatch.setattr(folder, "MAX_FILE_BYTES", limit)
    first.save(tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


def test_a_run_whose_model_has_shards_resumes(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "MAX_FILE_BYTES", 400_000)
    rb.train(corpus, tmp_path / "run", steps=2, n_layers=1, seq_len=16, progress=False)
    lm = rb.train(out=tmp_path / "run", resume=True, steps=4, progress=False).model
    assert (tmp_path / "run" / folder.INDEX).exists()
    np.testing.assert_equal(rb.load(tmp_path / "run").state_dict(), lm.state_dict())


def adapted_twins(tmp_path, backend, precision="float32"):
    """An adapter on int8 weights, and the same on their values."""
    lively(replace(MOE, moe_layers=(1,), d_model=96)).save(tmp_path)
    quantized = rb.load(tmp_path, backend, precision, quantize="int8")
    plain = rb.load(tmp_path, "numpy", "float32")
    plain.load_state_dict(quantized.state_dict())
    for lm in (quantized, plain):
        lm.add_adapter(4, targets="q_proj,o_proj,up_proj,down_proj,experts")
        rng = np.random.default_rng(0)
        with lm.backend.active():
            for parameter in lm.parameters().values():
                if parameter.trainable:
                    lm.replace_weight(parameter, rng.normal(0, 0.1, parameter.shape).astype(np.float32))
    return quantized, plain


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_an_adapter_on_int8_weights_has_the_gradient_that_their_values_give(tmp_path, backend):
    found, wanted = (rb.Trainer(lm).gradients(*batch(0, 5)) for lm in adapted_twins(tmp_path, backend))
    assert_close(found, wanted)
    assert sum("adapters" in name for name in found) == 4


def test_finetune_on_int8_resumes_and_its_adapter_opens_on_the_exact_base(run, corpus):
    rb.train(corpus, "base", steps=5, n_layers=1, seq_len=16, progress=False)
    flags = "finetune", "base", corpus, "--out", "tuned", "--quantize", "int8"
    assert "--quantize is for an adapter" in run(*flags, "--full", code=1).err
    assert "rustingbrain merge" in run(*flags, "--merge", code=1).err
    run(*flags, "--steps", 10)
    report = json.loads(run("finetune", "--out", "tuned", "--resume", "--steps", 30, "--json").out)
    assert report["val_loss"] < report["val_loss_before"] - 0.05
    exact, rounded = (rb.load("tuned", quantize=kind).evaluate(corpus)["loss"] for kind in (None, "int8"))
    assert exact == pytest.approx(rounded, abs=0.01) and exact < rb.load("base").evaluate(corpus)["loss"] - 0.05


def test_an_adapter_on_experts_is_saved_merged_and_generates(tmp_path):
    lively(replace(MOE, vocab_size=256)).save(tmp_path / "base")
    lm = rb.load(tmp_path / "base", "cpu", "float32")
    lm.tokenizer, ids = rb.Tokenizer.byte(), batch(0)[0]
    before = lm.logits(ids)
    lm.add_adapter(2, targets="experts")
    np.testing.assert_allclose(lm.logits(ids), before, atol=1e-6)
    trainer = rb.Trainer(lm, rb.AdamW(0.03))
    for step in range(5):
        trainer.step(*batch(step))
    wanted, text = lm.logits(ids), lm.generate("ab", 8, temperature=0)
    assert np.abs(wanted - before).max() > 0.1
    lm.save_adapter(tmp_path / "adapter")
    np.testing.assert_equal(rb.load(tmp_path / "adapter", "cpu", "float32").logits(ids), wanted)
    lm.merge_adapter()
    np.testing.assert_allclose(lm.logits(ids), wanted, atol=1e-4)
    assert lm.generate("ab", 8, temperature=0) == text

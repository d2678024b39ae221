"""LoRA adapters: what trains, what is stored, and that no way of saving loses them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import rustingbrain as rb
from rustingbrain import nn
from rustingbrain.backends.operands import BFLOAT16

from .toys import DENSE, MOE, batch, with_lively_weights
from .tuning import with_lively_adapter

IDS = batch(0)[0]
MIXED = replace(MOE, qk_norm=True, qkv_bias=True, tie_embeddings=False, moe_layers=(1,))


def base(config=DENSE, backend="numpy", precision="float32"):
    return with_lively_weights(rb.TransformerLm(config, backend, precision))


@pytest.fixture
def saved(tmp_path):
    """An adapter's folder, beside its base."""
    base().save(tmp_path / "base")
    with_lively_adapter(rb.load(tmp_path / "base", "numpy", "float32")).save_adapter(tmp_path / "adapter")
    return tmp_path / "adapter"


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("config", [DENSE, MIXED], ids=["dense", "moe"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_adapter_starts_as_nothing_and_alone_trains(config, precision):
    lm = base(config, "cpu", precision)
    before, logits = lm.state_dict(), lm.logits(IDS)
    lm.add_adapter(4)
    np.testing.assert_array_equal(lm.logits(IDS), logits)
    trainer = rb.Trainer(lm, rb.AdamW(1e-2))
    losses = [float(trainer.step(*batch(0))) for _ in range(15)]
    assert losses[-1] < losses[0] - 1 and trainer.evaluate(*batch(0)) < losses[-1]
    after = lm.state_dict()
    assert all(np.array_equal(after[name], weight) for name, weight in before.items())
    assert all(after[name].any() for name in after.keys() - before.keys())


def test_frozen_weights_get_no_gradient_moment_or_wide_copy():
    lm = rb.TransformerLm(DENSE, "cpu", "bfloat16", weights=lambda name, shape: np.full(shape, 0.01, BFLOAT16))
    frozen = lm.parameters()
    lm.add_adapter(4)
    trainer = rb.Trainer(lm)
    for step in range(3):
        trainer.step(*batch(step))
    assert all(p.value.dtype == BFLOAT16 for p in frozen.values() if p.is_matrix)
    assert all(form is None for p in frozen.values() for form in p.weight.layouts.values())
    assert set(trainer._storage.gradients) == set(lm.parameters().values()) - set(frozen.values())
    assert all("adapter" in name for name, _ in trainer.state() if name not in ("steps", "status"))


def test_the_backward_stops_at_the_first_adapter(monkeypatch):
    lm, calls = base(), []
    lm.add_adapter(4, targets="layers.1.mlp.up_proj")
    for name in ("attention_backward", "rms_norm_backward", "embedding_backward", "lora_backward"):
        kernel = getattr(lm.backend, name)
        monkeypatch.setattr(lm.backend, name, lambda *args, n=name, k=kernel: (calls.append(n), k(*args))[1])
    rb.Trainer(lm).step(*batch(0))
    assert calls == ["rms_norm_backward", "lora_backward"]


@pytest.mark.parametrize(
    ("config", "targets"), [(DENSE, None), (DENSE, "q_proj, v_proj,up_proj"), (MIXED, ["k_proj", "down_proj"])]
)
def test_merged_logits_equal_unmerged_however_it_is_saved(config, targets, tmp_path):
    base(config).save(tmp_path / "base")
    lm = rb.load(tmp_path / "base", "cpu", "float32")
    plain, names = lm.logits(IDS), set(lm.parameters())
    tuned = with_lively_adapter(lm, alpha=3, targets=targets).logits(IDS)
    assert np.abs(tuned - plain).max() > 0.02
    lm.save(tmp_path / "whole")
    lm.save_adapter(tmp_path / "adapter")
    np.testing.assert_array_equal(lm.logits(IDS), tuned)
    np.testing.assert_array_equal(rb.load(tmp_path / "adapter", "cpu", "float32").logits(IDS), tuned)
    np.testing.assert_allclose(rb.load(tmp_path / "whole", "cpu", "float32").logits(IDS), tuned, atol=1e-5)
    lm.merge_adapter()
    np.testing.assert_allclose(lm.logits(IDS), tuned, atol=1e-5)
    assert {name for name, parameter in lm.parameters().items() if parameter.trainable} == names


def test_merging_keeps_a_change_too_small_for_the_stored_type(tmp_path):
    lm = rb.TransformerLm(DENSE, "cpu", "bfloat16", weights=lambda name, shape: np.ones(shape, BFLOAT16))
    with_lively_adapter(lm, alpha=0.01).save(tmp_path / "whole")
    lm.merge_adapter()
    for model in (lm, rb.load(tmp_path / "whole", "cpu")):
        change = np.abs(model.state_dict()["layers.0.ffn.down.weight"] - 1)
        assert change.mean() > 1e-5 and change.max() < 2**-9


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_a_small_adapter_has_its_whole_effect_when_merged_in_bfloat16(tmp_path, backend):
    config, ids = replace(DENSE, d_model=256, d_ff=512, n_heads=4, n_kv_heads=4, head_dim=None), batch(0)[0]
    rb.TransformerLm(config, "numpy").save(tmp_path / "base", dtype="bfloat16")
    lm = rb.load(tmp_path / "base", backend, "float32")
    before = lm.logits(ids)
    with_lively_adapter(lm, alpha=0.002).save_adapter(tmp_path / "adapter")
    effect = (lm.logits(ids) - before).ravel()
    lm.save(tmp_path / "float32")
    lm.save(tmp_path / "bfloat16", dtype="bfloat16")
    rb.load(tmp_path / "float32", backend).save(tmp_path / "again")
    in_place = rb.load(tmp_path / "adapter", backend, "bfloat16")
    in_place.merge_adapter()
    for merged in (
        in_place,
        *(rb.load(tmp_path / name, backend, "bfloat16") for name in ("float32", "bfloat16", "again")),
    ):
        operands = {name: p.weight.operand.astype(np.float32) for name, p in merged.parameters().items()}
        exact = rb.TransformerLm(config, "numpy", "float32", weights=lambda name, shape, found=operands: found[name])
        assert (exact.logits(ids) - before).ravel() @ effect / (effect @ effect) == pytest.approx(1, abs=0.1)
        np.testing.assert_array_equal(merged.logits(ids), in_place.logits(ids))


@pytest.mark.parametrize(("precision", "rank"), [("float32", 4), ("bfloat16", 4), ("bfloat16", 3)])
def test_generation_uses_the_adapter_as_it_is_now(precision, rank):
    lm = base(backend="cpu", precision=precision)
    lm.tokenizer = rb.Tokenizer.char(["".join(map(chr, range(48, 48 + DENSE.vocab_size)))])
    texts = [lm.generate("ABC", 6, temperature=0)]
    lm.add_adapter(rank)
    trainer, ids = rb.Trainer(lm, rb.AdamW(1e-2)), lm.tokenizer.encode("ABCHELLO01")[None]
    texts.append(lm.generate("ABC", 6, temperature=0))
    for _ in range(40):
        trainer.step(ids[:, :-1], ids[:, 1:])
    assert texts[0] == texts[1] != lm.generate("ABC", 6, temperature=0) == "HELLO0"


def test_an_adapter_goes_on_a_quantized_base(saved):
    exact, plain = (rb.load(path, "cpu", "float32").logits(IDS) for path in (saved, saved.parent / "base"))
    found = rb.load(saved, "cpu", "float32", quantize="int8").logits(IDS)
    assert np.linalg.norm(found - exact) < 0.1 * np.linalg.norm(plain - exact)


def test_a_block_of_ones_own_takes_an_adapter(tmp_path):
    class Mixing(nn.Module):
        def __init__(self, config, layer):
            self.norm, self.mix = nn.RmsNorm(config.d_model), nn.Dense(config.d_model, config.d_model)

        def __call__(self, residual, branch, positions):
            residual, x = self.norm(residual, branch)
            return residual, self.mix(x)

    rb.TransformerLm(DENSE, "numpy", block=Mixing).save(tmp_path / "base")
    lm = with_lively_adapter(rb.load(tmp_path / "base", "numpy", block=Mixing), targets="mix")
    lm.save_adapter(tmp_path / "adapter")
    np.testing.assert_array_equal(rb.load(tmp_path / "adapter", "numpy", block=Mixing).logits(IDS), lm.logits(IDS))


@pytest.mark.parametrize(
    "change",
    [
        dict(use_dora=True),
        dict(bias="all"),
        dict(modules_to_save=["lm_head"]),
        dict(rank_pattern={"q_proj": 2}),
        dict(init_lora_weights="pissa"),
        dict(target_parameters=["down_proj"]),
        dict(an_option_yet_to_come=1),
        dict(peft_type="IA3"),
        dict(task_type="SEQ_CLS"),
        dict(r=10**12),
        dict(lora_alpha=None),
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_option_that_we_lack_is_refused_by_name(saved, change):
    edit_config(saved, **change)
    with pytest.raises(ValueError, match=rf"adapter_config.json: {next(iter(change))}\b"):
        rb.load(saved, "numpy")


def test_tensors_that_do_not_fit_are_refused_and_change_nothing(saved):
    path, lm = saved / "adapter_model.safetensors", base()
    stored, first = load_file(path), "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    faults = {
        "lm_head.lora_A.weight, which has no place": stored | {"base_model.model.lm_head.lora_A.weight": stored[first]},
        "lacks the tensor .*q_proj.lora_A": {name: x for name, x in stored.items() if name != first},
        r"q_proj.lora_A.weight is F32 \(2, 64\)": stored | {first: stored[first][:2]},
        "no tensors": {},
    }
    for message, tensors in faults.items():
        save_file(tensors, path)
        with pytest.raises(ValueError, match=message):
            lm.load_adapter(saved)
    save_file(stored, path, {"rustingbrain_format_version": "2"})
    with pytest.raises(ValueError, match="needs a newer rustingbrain"):
        lm.load_adapter(saved)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        lm.load_adapter(saved)
    assert lm.adapter_config is None and all(parameter.trainable for parameter in lm.parameters().values())


def test_an_adapter_never_meets_the_wrong_base_unnoticed(saved):
    folder = saved.parent / "base"
    lm = rb.load(folder, "numpy")
    rb.Trainer(lm).step(*batch(0))
    lm.save(folder)
    with pytest.raises(ValueError, match="trained on other base weights"):
        rb.load(saved, "numpy", base=folder)
    with pytest.raises(ValueError, match="Call save for the whole model"):
        with_lively_adapter(lm).save_adapter(saved)
    lm.save_adapter(saved, base=folder)
    np.testing.assert_array_equal(rb.load(saved, "numpy").logits(IDS), lm.logits(IDS))
    moved = folder.rename(saved.parent / "moved")
    with pytest.raises(OSError, match=r"needs its base model.*base="):
        rb.load(saved, "numpy")
    np.testing.assert_array_equal(rb.load(saved, "numpy", base=moved).logits(IDS), lm.logits(IDS))
    edit_config(saved, base_model_name_or_path=str(saved))
    with pytest.raises(ValueError, match="an adapter itself"):
        rb.load(saved, "numpy")


def test_saving_spares_other_things_and_leaves_one_meaning(saved, tmp_path):
    lm, other = rb.load(saved, "numpy"), tmp_path / "other"
    with pytest.raises(ValueError, match="holds the base model"):
        lm.save_adapter(tmp_path / "base", overwrite=True)
    base().save(other)
    with pytest.raises(FileExistsError, match="something else"):
        lm.save_adapter(other)
    for save in (lm.save_adapter, lm.save):
        save(other, overwrite=True)
        assert (other / "config.json").exists() != (other / "adapter_config.json").exists()
        np.testing.assert_allclose(rb.load(other, "numpy").logits(IDS), lm.logits(IDS), atol=1e-5)


def test_mistakes_are_named():
    lm = base(MOE)
    with pytest.raises(ValueError, match=r"'up_proj', but .* are q_proj, k_proj, v_proj, o_proj. 'experts'"):
        lm.add_adapter(targets="q_proj,up_proj")
    with pytest.raises(ValueError, match="rank"):
        lm.add_adapter(0)
    with pytest.raises(ValueError, match="no adapter"):
        lm.merge_adapter()
    lm.add_adapter()
    with pytest.raises(ValueError, match="already has an adapter"):
        lm.add_adapter()

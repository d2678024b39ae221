"""peft opens our adapters and we open its own, with the same logits and gradients."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers

import rustingbrain as rb
from rustingbrain.data.examples.batches import PackedBatches
from tests.toys import OPTIONS, batch, with_lively_weights
from tests.tuning import examples, padded, with_lively_adapter

IDS = batch(0)[0]
LARGE_RATE = 64.0


def saved_base(name, folder):
    config = replace(OPTIONS[name][0], balance_loss=0, router_z_loss=0)
    with_lively_weights(rb.TransformerLm(config, "cpu", "float32")).save(folder)
    return folder


def opened(folder):
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder, is_trainable=True)


@pytest.mark.filterwarnings("error::UserWarning")  # of missing tensors or unknown keys
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        *((name, None) for name in ("dense", "untied, wide heads", "window", "bias", "qk norm", "moe", "moe, qk norm")),
        ("dense", "q_proj,v_proj,layers.1.mlp.up_proj"),
        ("moe, top 1, one layer", "k_proj,gate_proj,up_proj,down_proj"),
        ("moe", "experts"),
        ("moe, qk norm", "q_proj,experts"),
    ],
)
def test_peft_gives_our_adapter_the_same_logits_and_gradients(name, targets, tmp_path):
    lm = with_lively_adapter(rb.load(saved_base(name, tmp_path / "base"), "cpu", "float32"), alpha=6, targets=targets)
    lm.save_adapter(tmp_path / "before")
    theirs = opened(tmp_path / "before")
    np.testing.assert_allclose(lm.logits(IDS), theirs(torch.tensor(IDS)).logits.detach(), atol=1e-4, rtol=0)

    some = examples(20)
    batches = PackedBatches(some, 8, lm.config.max_seq_len, lm.config.sliding_window, seed=0)
    inputs, labels = (torch.tensor(x).long() for x in padded([some[i] for row in batches.members(0) for i in row]))
    torch.nn.functional.cross_entropy(theirs(inputs).logits.flatten(0, 1), labels.flatten()).backward()
    rb.Trainer(lm, rb.SGD(LARGE_RATE), clip_norm=None).step(*batches(0))
    lm.save_adapter(tmp_path / "after")
    stepped = dict(opened(tmp_path / "after").named_parameters())
    trained = {key: parameter for key, parameter in theirs.named_parameters() if parameter.requires_grad}
    assert len(trained) == 2 * len(lm.adapter_config.modules) + 6 * ("experts" in lm.adapter_config.modules)
    for key, parameter in trained.items():
        ours = (parameter - stepped[key]) / LARGE_RATE
        assert (ours - parameter.grad).norm() <= 1e-4 * parameter.grad.norm(), key


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["dense", "untied, wide heads"])
def test_peft_opens_trained_token_rows(name, tmp_path):
    lm = rb.load(saved_base(name, tmp_path / "base"), "cpu", "float32")
    lm.add_adapter(2, tokens=np.unique(IDS)[:3])
    before = lm.logits(IDS)
    rb.Trainer(lm, rb.SGD(1.0)).step(*batch(0))
    assert np.abs(lm.logits(IDS) - before).max() > 0.01
    lm.save_adapter(tmp_path / "adapter")
    lm.save(tmp_path / "merged")
    theirs = opened(tmp_path / "adapter")
    theirs.save_pretrained(tmp_path / "again")
    for model in (theirs, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        np.testing.assert_allclose(model(torch.tensor(IDS)).logits.detach(), lm.logits(IDS), atol=1e-4, rtol=0)
    np.testing.assert_allclose(rb.load(tmp_path / "again", "cpu", "float32").logits(IDS), lm.logits(IDS), atol=1e-5)


def made_by_peft(name, folder, **options):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(saved_base(name, folder / "base"))
    model = peft.get_peft_model(base, peft.LoraConfig(**dict(init_lora_weights=False) | options)).eval()
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dense", {}),
        ("dense", dict(target_modules="all-linear", r=3, lora_alpha=5, lora_dropout=0.1, task_type="CAUSAL_LM")),
        ("bias", dict(target_modules=["k_proj", "gate_proj"], use_rslora=True, layers_to_transform=[1])),
        ("qk norm", dict(target_modules=r".*\.0\..*(o|down)_proj")),
        ("moe", dict(target_modules=["q_proj", "v_proj"])),
    ],
)
def test_we_give_its_adapter_the_same_logits(name, options, tmp_path):
    wanted = made_by_peft(name, tmp_path, **options)(torch.tensor(IDS)).logits.detach()
    lm = rb.load(tmp_path / "adapter", "cpu", "float32")
    np.testing.assert_allclose(lm.logits(IDS), wanted, atol=1e-4, rtol=0)
    lm.save_adapter(tmp_path / "again")
    lm.save(tmp_path / "merged")
    for model in (opened(tmp_path / "again"), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        np.testing.assert_allclose(model(torch.tensor(IDS)).logits.detach(), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("dense", dict(use_dora=True), "use_dora"),
        ("dense", dict(init_lora_weights="pissa"), "init_lora_weights"),
        ("dense", dict(alpha_pattern={"q_proj": 2}), "alpha_pattern"),
        ("untied, wide heads", dict(modules_to_save=["lm_head"]), "modules_to_save"),
        ("untied, wide heads", dict(target_modules=["embed_tokens"]), "embed_tokens"),
        ("moe", dict(target_modules=["w1", "w2", "w3"]), "rank_pattern|target_parameters|alpha_pattern"),
    ],
)
def test_what_we_would_compute_differently_is_refused(name, options, named, tmp_path):
    made_by_peft(name, tmp_path, **options)
    with pytest.raises(ValueError, match=named):
        rb.load(tmp_path / "adapter", "cpu")

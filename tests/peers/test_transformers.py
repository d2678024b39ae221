"""transformers opens what we save, and computes the same."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import rustingbrain as rb
from tests.toys import DENSE, MOE, OPTIONS, SCRIPTS, batch, with_lively_weights

FAMILIES = {name: config for name, (config, family) in OPTIONS.items() if family != "rustingbrain"}
LARGE_RATE = 1024.0
"""One SGD step at this rate leaves the gradient in the weights, well clear of their rounding."""


def opened(folder, **options):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(loading.values()), loading
    return model


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_gradients_agree(name, backend, tmp_path):
    config = replace(FAMILIES[name], balance_loss=0, router_z_loss=0)
    lm = with_lively_weights(rb.TransformerLm(config, backend, "float32"))
    lm.save(tmp_path / "before")
    assert_logits_and_gradients_agree(lm, opened(tmp_path / "before"), tmp_path / "after")


def assert_logits_and_gradients_agree(lm, theirs, folder):
    inputs, targets = batch(0, size=3, seq_len=29)
    targets = np.where(np.arange(29) % 7 == 2, -100, targets)
    logits = theirs(torch.tensor(inputs)).logits
    np.testing.assert_allclose(lm.logits(inputs), logits.detach(), atol=1e-4, rtol=0)

    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(targets).flatten())
    loss.backward()
    assert float(rb.Trainer(lm, rb.SGD(LARGE_RATE), clip_norm=None).step(inputs, targets)) == pytest.approx(
        loss.item(), abs=1e-4
    )
    lm.save(folder)
    stepped = dict(opened(folder).named_parameters())
    for key, parameter in theirs.named_parameters():
        ours = (parameter - stepped[key]) / LARGE_RATE
        assert (ours - parameter.grad).norm() <= 1e-4 * parameter.grad.norm(), key


@pytest.mark.parametrize("config", [DENSE, MOE], ids=["dense", "moe"])
@pytest.mark.parametrize("kind", ["bpe", "byte", "char"])
def test_tokenizer_and_greedy_text_agree(kind, config, corpus, tmp_path):
    corpus.write_text("\n".join(SCRIPTS.values()) * 5 + corpus.read_text(), "utf-8")
    lm = rb.TransformerLm(replace(config, vocab_size=400), "cpu", "float32")
    lm.fit(corpus, 60, tokenizer=kind, progress=False)
    lm.save(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    for text in SCRIPTS.values():
        text = text.replace("\r", "")
        assert tokenizer(text).input_ids == lm.tokenizer.encode(text).tolist()
        assert tokenizer.decode(tokenizer(text).input_ids) == text
    prompt = tokenizer("The cat", return_tensors="pt")
    ids = opened(tmp_path / "model").generate(**prompt, max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(ids[0]) == "The cat" + lm.generate("The cat", 20, temperature=0)


def test_a_folder_that_transformers_saved_again_still_opens(tmp_path):
    lm = with_lively_weights(rb.TransformerLm(MOE, "cpu", "float32"))
    lm.save(tmp_path / "ours")
    opened(tmp_path / "ours").save_pretrained(tmp_path / "theirs")
    np.testing.assert_array_equal(rb.load(tmp_path / "theirs", "cpu", "float32").logits([[1, 2]]), lm.logits([[1, 2]]))

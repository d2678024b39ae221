"""An adapter trains on packed examples as it does on the CPU, in a step that is recorded once."""

from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.data.examples.batches import PackedBatches
from tests.test_large_models import adapted_twins
from tests.test_own_loss import assert_close
from tests.toys import DENSE, MOE, batch
from tests.tuning import examples, with_lively_adapter

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as that of a step that cannot be recorded


def trained(config, backend, precision, tokens=()):
    lm = with_lively_adapter(rb.TransformerLm(replace(config, n_layers=1), backend, precision), tokens=tokens)
    trainer, batches = rb.Trainer(lm, rb.AdamW(3e-3)), PackedBatches(examples(20), 6, 32, None, 0)
    losses = [trainer.step(*batches(step)) for step in range(batches.steps(1) + 1)]
    return lm, [*map(float, losses), trainer.evaluate(*batches.sample(64))]


@pytest.mark.parametrize(
    ("name", "config", "precision", "tolerance"),
    [("cuda", DENSE, "bfloat16", 2e-2), ("cuda", MOE, "float32", 1e-4), ("cupy", DENSE, "float32", 1e-4)],
    ids=["dense", "moe", "cupy"],
)
def test_losses_match_the_cpu_and_merging_keeps_the_logits(card, name, config, precision, tolerance):
    lm, losses = trained(config, card(name, precision), precision)
    np.testing.assert_allclose(losses, trained(config, "numpy", "float32")[1], rtol=0, atol=tolerance)
    logits = lm.logits([[1, 2, 3]])
    lm.merge_adapter()
    np.testing.assert_allclose(lm.logits([[1, 2, 3]]), logits, rtol=0, atol=tolerance)


@pytest.mark.parametrize("tied", [True, False])
def test_trained_token_rows_match_the_cpu(card, tied):
    config = replace(DENSE, tie_embeddings=tied)
    losses = trained(config, card("cuda", "bfloat16"), "bfloat16", tokens=[1, 7])[1]
    np.testing.assert_allclose(losses, trained(config, "numpy", "float32", tokens=[1, 7])[1], rtol=0, atol=2e-2)


def test_finetune_saves_an_adapter_that_the_cpu_opens(card, tmp_path):
    """At the default precision."""
    base = rb.TransformerLm(replace(DENSE, n_layers=1), "numpy")
    base.tokenizer = rb.Tokenizer.char(["0123456789="])
    base.save(tmp_path / "base")
    pairs = [{"prompt": f"{n}=", "completion": "77"} for n in range(20)]
    tuned = rb.finetune(tmp_path / "base", pairs, tmp_path / "out", backend=card(), steps=4, lr=1e-2, progress=False)
    assert (
        tuned.history.val_loss < tuned.history.losses[0] - 0.5 and tuned.model.generate("3=", 2, temperature=0) == "77"
    )
    on_cpu = rb.load(tmp_path / "out", "numpy", "float32").logits([[3, 10]])
    assert np.linalg.norm(tuned.model.logits([[3, 10]]) - on_cpu) < 1e-2 * np.linalg.norm(on_cpu)


def test_an_adapter_on_int8_weights_and_on_experts(card, tmp_path):
    trainers = [rb.Trainer(lm) for lm in adapted_twins(tmp_path, card())]
    assert_close(*(trainer.gradients(*batch(0, 3)) for trainer in trainers))
    losses = [[float(trainer.step(*batch(step, 3))) for step in range(3)] for trainer in trainers]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)

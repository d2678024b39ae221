"""Whole models on the CUDA backends: the same losses as on the CPU, and everything that a user does with one."""

import functools
import sys
from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from tests.toys import DENSE, MOE, batch

from .simulated.gpu import CARDS

pytestmark = pytest.mark.filterwarnings("ignore:The step runs kernel by kernel.*(D2H|capturing)")

EVERY_OPTION = replace(
    MOE, qkv_bias=True, qk_norm=True, tie_embeddings=False, sliding_window=5, dropout=0.1, moe_layers=(1,),
    experts_per_token=1, head_dim=6,
)  # fmt: skip
CONFIGS = {"dense": DENSE, "moe": MOE, "every option": EVERY_OPTION}


def losses(backend, precision, config, steps):
    trainer = rb.Trainer(rb.TransformerLm(CONFIGS[config], backend, precision), rb.AdamW(lr=3e-3))
    lazy = [trainer.step(*batch(step)) for step in range(steps)]
    return [*map(float, lazy), trainer.evaluate(*batch(steps))]


@functools.cache
def on_the_cpu(config, steps):
    return losses("cpu", "float32", config, steps)


@pytest.mark.parametrize("name", ["cuda", "cupy"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 2e-2)])
@pytest.mark.parametrize(("config", "steps"), [("dense", 20), ("moe", 20), ("every option", 3)])
def test_losses_match_the_cpu(card, config, steps, precision, tolerance, name, record_property):
    found, wanted = losses(card(name, precision), precision, config, steps), on_the_cpu(config, steps)
    record_property("largest difference", float(np.abs(np.subtract(found, wanted)).max()))
    assert steps < 20 or wanted[-1] < wanted[0] - 1
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("lacking", ["a newer card", "Triton"])
def test_cuda_falls_back_to_the_portable_kernels_in_float32(simulate, monkeypatch, lacking):
    if lacking == "Triton":
        for module in [name for name in sys.modules if name.startswith("rustingbrain.backends.cuda.")]:
            if hasattr(sys.modules[module], "triton") or module.endswith(".tuned"):
                monkeypatch.delitem(sys.modules, module)
        monkeypatch.setitem(sys.modules, "triton", None)
    backend = simulate(card=CARDS[75 if lacking == "a newer card" else 90])
    assert (backend.name, backend.precisions) == ("cuda", ("float32",))
    assert "portable kernels (Triton" in backend.describe()
    np.testing.assert_allclose(losses(backend, "auto", "moe", 3), on_the_cpu("moe", 3), rtol=0, atol=1e-4)
    assert not backend.gpu.variants


def test_fit_generate_save_and_load(card, tmp_path):
    """At the default precision."""
    (tmp_path / "text.txt").write_text("abcdefg " * 40)
    lm = rb.TransformerLm(replace(DENSE, n_layers=1), card())
    untrained = lm.state_dict()
    lm.fit(tmp_path / "text.txt", 12, batch_size=2, seq_len=16, optimizer=rb.AdamW(lr=1e-2), progress=False)
    assert lm.generate(["abc", "cdefg a"], 4, temperature=0) == ["defg", "bcde"]

    ids, trained = batch(0)[0] % 8, lm.state_dict()
    logits = lm.logits(ids)
    lm.save(tmp_path / "model")
    np.testing.assert_array_equal(rb.load(tmp_path / "model", lm.backend).logits(ids), logits)
    on_cpu = rb.load(tmp_path / "model", "cpu", "float32").logits(ids)
    assert np.linalg.norm(logits - on_cpu) < 1e-2 * np.linalg.norm(on_cpu)

    lm.load_state_dict(untrained)
    assert np.linalg.norm(lm.logits(ids) - logits) > 0.5 * np.linalg.norm(logits)
    lm.load_state_dict(trained)
    np.testing.assert_array_equal(lm.logits(ids), logits)

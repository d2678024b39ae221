from dataclasses import replace

import pytest

import rustingbrain as rb
from rustingbrain.models.presets import PRESETS
from tests.toys import DENSE


def test_the_base_preset_has_its_documented_size():
    assert rb.TransformerLm(PRESETS["base"].config, "numpy").n_parameters == 101_671_680


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(d_model=96, n_heads=12, n_kv_heads=5), r"n_kv_heads \(5\); 1, 2, 3, 4, 6 or 12 would work"),
        (dict(d_model=65), "multiple of n_heads"),
        (dict(head_dim=7), "must be even"),
        (dict(n_layers=0), "n_layers must be a whole number of at least 1"),
        (dict(n_layers=10**9), "n_layers must be at most"),
        (dict(d_ff=1.5), "d_ff must be a whole number"),
        (dict(n_experts=2, experts_per_token=3), "cannot exceed n_experts"),
        (dict(expert_d_ff=8), "need n_experts"),
        (dict(n_experts=2, moe_layers=[2]), "the last is 1"),
        (dict(dropout=1), "dropout must be a number of at least 0 and below 1"),
        (dict(norm_eps=float("nan")), "norm_eps"),
        (dict(qk_norm="no"), "True or False"),
    ],
)
def test_impossible_configs_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        replace(DENSE, **change)


def test_unknown_backends_and_precisions_list_the_known():
    with pytest.raises(ValueError, match="auto, cpu, cuda"):
        rb.TransformerLm(DENSE, backend="tpu")
    with pytest.raises(ValueError, match="float32, bfloat16"):
        rb.TransformerLm(DENSE, backend="cpu", precision="float64")

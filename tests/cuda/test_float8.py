"""FP8 on the tuned kernels and cuBLASLt, and the tuning of bfloat16's GEMMs."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.backends.operands import BFLOAT16, FLOAT32, Weight
from rustingbrain.diagnostics.float8_cases import FLOAT8_CASES
from rustingbrain.diagnostics.parity import compare
from tests.test_float8 import BATCH, CONFIG, changes, worst_error

from .simulated.gpu import CARDS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def opened(card, name="cuda"):
    backend = card(name, "bfloat16")
    if "float8" not in backend.precisions:
        pytest.skip("this card has no FP8")
    return backend


@pytest.mark.parametrize("name", ["cuda", "cupy"])
@pytest.mark.parametrize("case", FLOAT8_CASES, ids=lambda case: case.name)
def test_kernels_match_the_portable_ones(card, case, name):
    outcome = compare(case, opened(card, name), "float8")
    assert outcome.passed, outcome


@pytest.mark.parametrize(
    "config", [CONFIG, replace(CONFIG, n_layers=1, qk_norm=True, qkv_bias=True)], ids=["plain", "qk"]
)
def test_verified_steps_lie_nearer_to_the_portable_float8_than_bfloat16_does(card, config):
    backend = opened(card)
    backend.verify = True
    wanted = changes("float8", config)
    assert worst_error(changes("float8", config, backend), wanted) < worst_error(changes("bfloat16", config), wanted)
    assert not backend.verifier.rejected


def test_a_replayed_step_casts_only_weights_and_attentions_output(simulate):
    backend = simulate(sparse=True)
    trainer = rb.Trainer(rb.TransformerLm(CONFIG, backend, "float8"))
    for _ in range(3):
        backend.gpu.launches.clear()
        trainer.step(*BATCH)
    launches = Counter(launch.name for launch in backend.gpu.launches)
    assert backend.gpu.counts["replay"] == 1 and launches["to_float8"] == (4 + 1) * CONFIG.n_layers
    assert not [name for name in launches if name.startswith("cupy.")]


def test_an_older_card_refuses_it(simulate):
    with pytest.raises(ValueError, match="float32, bfloat16 on this cuda backend"):
        rb.TransformerLm(CONFIG, simulate(card=CARDS[86]), "float8")


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_steps_large_gemms_take_the_fastest_proposal(simulate, overwrite, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    backend, rng = simulate(), np.random.default_rng(0)
    x, weight, dy = (rng.integers(-2, 3, shape).astype(FLOAT32) for shape in ((264, 272), (280, 272), (264, 280)))
    on_card = [backend.asarray(array, BFLOAT16) for array in (x, weight, dy)]
    dweight, dx, found = backend.asarray(weight), backend.asarray(x, BFLOAT16), []

    def step(_):
        found.append(backend.dense(on_card[0], Weight(on_card[1])))
        backend.dense_backward(on_card[2], on_card[0], Weight(on_card[1]), dweight, None, dx, overwrite=overwrite)

    backend.repeatable(step)(np.zeros(1, np.int32))
    np.testing.assert_array_equal(backend.to_numpy(found[0]), (x @ weight.T).astype(BFLOAT16))
    np.testing.assert_array_equal(backend.to_numpy(dx), (dy @ weight).astype(BFLOAT16))
    np.testing.assert_array_equal(backend.to_numpy(dweight), dy.T @ x + (0 if overwrite else weight))
    choices = [choice for key, choice in backend.tuner.choices.items() if key.startswith("gemm")]
    assert len(choices) >= 3 and set(choices) == {"proposal 1"}  # the simulation's fastest

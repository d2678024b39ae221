"""The one case list, on the simulated card and on a real one."""

import numpy as np
import pytest

from rustingbrain.backends import get_backend
from rustingbrain.backends.operands import BFLOAT16, FLOAT32, Status, Weight
from rustingbrain.diagnostics.cases import CASES
from rustingbrain.diagnostics.parity import compare

from .choosers import Nth

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # a candidate that the tuner rejects must not pass unseen

both_precisions = pytest.mark.parametrize("precision", ["float32", "bfloat16"])


def cases(*starts):
    chosen = [case for case in CASES if case.name.startswith(starts)]
    assert len(chosen) >= len(starts)
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)


@pytest.mark.parametrize("name", ["cuda", "cupy"])
@both_precisions
@cases("")
def test_kernels_match_float64(card, case, precision, name):
    outcome = compare(case, card(name, precision), precision)
    assert outcome.passed, outcome


@pytest.mark.parametrize("n", [1, 2, 3, 4, 5])
@cases(
    "attention:batch=1,seq=131",
    "attention:batch=1,seq=263",
    "attention:batch=1,seq=67",
    "attention:batch=2,seq=151",
    "experts:tokens=37",
    "muon:count=1,rows=197",
    "muon:count=3",
)
def test_the_other_candidates_match_float64(card, case, n):
    backend = card("cuda", "bfloat16")
    backend.tuner = Nth(n)
    outcome = compare(case, backend, "bfloat16")
    assert outcome.passed, outcome


@cases("dense:rows=211", "attention:batch=2,seq=37")
def test_cupy_also_runs_float64(card, case):
    outcome = compare(case, card("cupy"), "float64")
    assert outcome.passed, outcome


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.swapaxes(-1, -2),
        lambda x: x[..., 1:, 1:],
        lambda x: x[..., ::2, ::2],
        lambda x: x[::-1, :, ::-1],
        lambda x: x[0, :, :1, :1],
        lambda x: x[1, 2].T,
    ],
)
def test_matmul_takes_any_strides(card, view, dtype):
    backend = card("cupy", dtype.name)
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 2, 3, 5, 5)).astype(dtype)
    with backend.active():
        found = backend.to_numpy(backend.matmul(view(backend.asarray(a)), view(backend.asarray(b))))
    np.testing.assert_array_equal(found, view(a).astype(FLOAT32) @ view(b).astype(FLOAT32), strict=True)


def test_routing_stays_in_range_for_logits_that_are_not_finite(card):
    backend, logits = card(), np.random.default_rng(0).choice([np.nan, np.inf, -np.inf, 0], (131, 5))
    with backend.active():
        routing = backend.route(backend.asarray(logits, FLOAT32), 3, True)
    experts, slots, tokens = map(backend.to_numpy, (routing.experts, routing.slots, routing.tokens))
    assert all(len(set(chosen) & set(range(5))) == 3 for chosen in experts)
    assert sorted(slots.ravel()) == list(range(131 * 3))
    assert (tokens[slots] == np.arange(131)[:, None]).all()


def test_routing_over_more_tiles_than_one_turn_of_its_scan(card, monkeypatch):
    backend, logits = card(), np.random.default_rng(0).standard_normal((263, 2), FLOAT32)
    monkeypatch.setattr("rustingbrain.backends.cuda.routing.TILE_ELEMENTS", 2)
    with backend.active():
        slots = backend.to_numpy(backend.route(backend.asarray(logits), 1, False).slots)
    np.testing.assert_array_equal(slots, get_backend("numpy").route(logits, 1, False).slots)


def test_the_norm_of_more_blocks_than_programs(card):
    backend, gradients = card(), np.random.default_rng(0).standard_normal(2**21 + 4099, FLOAT32)
    with backend.active():
        status = backend.zeros((len(Status),))
        backend.clip_gradient(backend.asarray(gradients), backend.asarray([1, 1], FLOAT32), status, 1.0)
    assert backend.to_numpy(status)[Status.NORM] == pytest.approx(np.linalg.norm(gradients.astype(float)), 1e-5)


def test_an_odd_vocabulary_is_multiplied_in_aligned_pieces(simulate):
    backend = simulate(sparse=True)
    with backend.active():
        x, head = backend.empty((1024, 64), BFLOAT16), backend.empty((50257, 64), FLOAT32)
        weight, losses = Weight(head, backend.empty(head.shape, BFLOAT16)), backend.empty((1024,), FLOAT32)
        backend.logits_bytes = 40 << 20
        backend.vocabulary_loss(
            x, weight, backend.zeros((1024,), np.int32), losses, head, backend.empty(x.shape, x.dtype)
        )
        backend.dense(x, weight, wide=True)
    aligned, other = [], []
    for m, n, k, *leading in backend.gpu.cublas.products:
        (other if any(size % 8 for size in (m, n, k, *leading)) else aligned).append(m * n * k)
    assert sum(aligned) + sum(other) == 4 * 1024 * 64 * 50257
    assert sum(other) < sum(aligned) / 1000

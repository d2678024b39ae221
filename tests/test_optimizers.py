"""Muon, 16-bit moments, and the state that a resume needs."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain import nn
from rustingbrain.backends.cpu import muon
from rustingbrain.backends.host import TinyBackend
from rustingbrain.backends.operands import BFLOAT16, FLOAT32, Flat, Stack, Status
from rustingbrain.backends.portable import update
from rustingbrain.training import flat_buffers
from rustingbrain.training.distributed import PlannedWorld
from rustingbrain.training.memory_plan import StepSettings, plan_memory
from tests.toys import DENSE, MOE, batch, blobs, with_lively_weights

UNTIED_MOE = replace(MOE, tie_embeddings=False, moe_layers=(1,), qkv_bias=True)


def orthogonalised(matrix):
    """Muon's direction as it is worded, by way of the singular values."""
    u, s, v = np.linalg.svd(matrix, full_matrices=False)
    s = s / np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return 0.2 * np.sqrt(max(matrix.shape)) * (u * s) @ v


def first_move(model, optimizer, *batch):
    before = model.state_dict()
    rb.Trainer(model, optimizer, clip_norm=None).step(*batch)
    after = model.state_dict()
    model.load_state_dict(before)
    return {name: before[name] - after[name] for name in before}


def assert_moves(model, batch, cuts):
    """Parameters whose names end in a key of `cuts` move by Muon, cut at those rows, and all others by AdamW."""
    optimizers = rb.SGD(1.0), rb.AdamW(1.0, weight_decay=0), rb.Muon(1.0, weight_decay=0)
    gradients, by_adamw, found = (first_move(model, optimizer, *batch) for optimizer in optimizers)
    assert all(any(name.endswith(end) for name in found) for end in cuts)
    for name, gradient in gradients.items():
        wanted = by_adamw[name]
        for rows in (rows for end, rows in cuts.items() if name.endswith(end)):
            stack = gradient.reshape(-1, *gradient.shape[-2:])
            wanted = np.vstack([orthogonalised(part) for matrix in stack for part in np.split(matrix, rows)])
        np.testing.assert_allclose(found[name], wanted.reshape(gradient.shape), atol=1e-8, err_msg=name)


def test_q_k_v_gate_up_and_each_expert_are_orthogonalised_separately_and_the_rest_is_adamws():
    lm = with_lively_weights(rb.TransformerLm(UNTIED_MOE, "numpy", "float64"))
    lm.layers[0].ffn.down.weight.trainable = False
    cuts = {"qkv.weight": [64, 96], "out.weight": [], "gate_up.weight": [72], "gate_up": [24], "down": []}
    assert_moves(lm, batch(0, size=4), cuts)


def test_a_networks_last_layer_stays_with_adamw():
    net = rb.Network([5, 9, 1, 3], "tanh", "softmax", backend="numpy", precision="float64")
    assert_moves(net, blobs(), {"0.weight": [], "1.weight": []})


def test_a_users_own_block_says_how_it_is_fused():
    class Block(nn.Module):
        def __init__(self, config, layer, parts=(24, 40)):
            self.norm, self.plain, self.fused = nn.RmsNorm(64), nn.Dense(64, 64), nn.Dense(64, 64)
            self.fused.weight.parts = parts

        def __call__(self, residual, branch, positions):
            residual, x = self.norm(residual, branch)
            return residual, self.fused(self.plain(x))

    lm = rb.TransformerLm(DENSE, "numpy", "float64", block=Block)
    assert_moves(lm, batch(0), {"plain.weight": [], "fused.weight": [24]})
    lm.layers[0].fused.weight.parts = 24, 24
    with pytest.raises(ValueError, match=r"parts \(24, 24\) must add up to the 64 rows"):
        rb.Trainer(lm, rb.Muon())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_muon_trains_a_tiny_network(precision):
    net = rb.Network([5, 16, 3], output="softmax", precision=precision)
    net.fit(*blobs(), epochs=10, optimizer=rb.Muon(0.03), progress=False)
    assert net.evaluate(*blobs())["accuracy"] > 0.95


def muon_moves(backend, dtype, gradients, momentum=0.95, decay=0.0):
    """Matrices that start at zero, after a step of 1 for each of gradients [steps, matrices, rows, columns]."""
    size, shape = gradients[0].size, gradients.shape[2:]
    values, gradient, mean = (backend.zeros((size,)) for _ in range(3))
    starts, status, controls = tuple(range(0, size, np.prod(shape))), backend.zeros((len(Status),)), np.ones(2, FLOAT32)
    for each in gradients:
        gradient[:] = each.ravel()
        backend.clip_gradient(gradient, controls, status, np.inf)
        stack = Stack(*shape, starts, np.array(starts), dtype)
        backend.muon(Flat(values, gradient, None, size), mean, stack, controls, status, momentum, decay)
    return -values.reshape(gradients.shape[1:])


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT32, 1e-5), (BFLOAT16, 3e-2)], ids=str)
@pytest.mark.parametrize("shape", [(131, 200), (200, 65), (8, 1100)], ids=str)
def test_the_momentum_is_nesterovs_and_the_decay_decoupled(backend, dtype, tolerance, shape):
    first, second = gradients = np.random.default_rng(0).standard_normal((2, 1, *shape))
    wanted = 0.9 * orthogonalised(first[0]) + orthogonalised(second[0] + 0.95 * (0.95 * first[0] + second[0]))
    found = muon_moves(rb.get_backend(backend), dtype, gradients, decay=0.1)[0]
    assert np.linalg.norm(found - wanted) < tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e15])
def test_no_size_of_gradient_breaks_the_iteration(scale):
    gradients = np.random.default_rng(0).standard_normal((1, 1, 8, 70)) * scale
    found = muon_moves(rb.get_backend("cpu"), BFLOAT16, gradients)
    assert np.sqrt(np.mean(found**2)) == pytest.approx(0.2 if scale > 1 else 0, abs=0.04)


def test_threads_may_share_a_matrix_or_take_one_each_for_the_same_bits(monkeypatch):
    gradients = np.random.default_rng(0).standard_normal((2, 3, 131, 200))
    wanted = muon_moves(rb.get_backend("cpu", threads=1), BFLOAT16, gradients)
    for most in (1 << 20, 0):
        monkeypatch.setattr(muon, "SMALL", most)
        monkeypatch.setattr(muon, "LARGE", most)
        np.testing.assert_array_equal(muon_moves(rb.get_backend("cpu"), BFLOAT16, gradients), wanted)


@pytest.mark.parametrize("moments", ["float32", "bfloat16"])
def test_muon_skips_a_gradient_that_is_not_finite(moments):
    hurt, clean = (rb.Trainer(rb.TransformerLm(MOE, "cpu"), rb.Muon(), moments=moments) for _ in range(2))
    good = hurt.model.state_dict()
    hurt.model.load_state_dict(good | {"norm.weight": np.full(64, np.nan)})
    hurt.step(*batch(0))
    hurt.model.load_state_dict(good)
    for trainer in (hurt, clean):
        trainer.step(*batch(1))
    assert hurt.skipped_updates == 1
    np.testing.assert_equal(hurt.model.state_dict(), clean.model.state_dict())


def test_16_bit_moments_follow_changes_that_rounding_to_nearest_would_lose():
    """0.999 times a bfloat16 is nearest to itself."""
    found = []
    for backend in (rb.get_backend("cpu"), rb.get_backend("numpy"), TinyBackend()):
        flat = Flat(backend.zeros((4096,)), backend.zeros((4096,)), None, 0, first=5)
        moments, status, controls = np.ones((2, 4096), BFLOAT16), backend.zeros((len(Status),)), np.ones(2, FLOAT32)
        for _ in range(200):
            backend.clip_gradient(flat.gradients, controls, status, 1.0)
            backend.adamw(flat, tuple(moments), controls, status, (0.999, 0.999), 1e-8, 0.0)
        found.append(moments.astype(np.float64))
    assert found[0].mean(axis=1) == pytest.approx([0.999**200] * 2, rel=2e-3)
    assert abs(np.corrcoef(found[0])[0, 1]) < 0.1
    np.testing.assert_array_equal(found[0], found[1])
    np.testing.assert_array_equal(found[0], found[2])


OPTIMIZERS = [rb.SGD(0.1), rb.SGD(0.1, momentum=0.9), rb.AdamW(3e-3), rb.Muon(3e-3)]


def trainer_of(optimizer, moments, backend="cpu", precision="auto"):
    lm = rb.TransformerLm(replace(UNTIED_MOE, dropout=0.1), backend, precision)
    return rb.Trainer(lm, optimizer, schedule=rb.WarmupCosine(8, 2), moments=moments)


def resumed(trainer, twin):
    state = dict(trainer.state())
    assert [(name, (x.shape, x.dtype)) for name, x in state.items()] == list(trainer.state_layout().items())
    twin.model.load_state_dict(trainer.model.state_dict())
    twin.load_state(lambda name, shape: state[name])
    return twin


@pytest.mark.parametrize("moments", ["float32", "bfloat16"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=["sgd", "momentum", "adamw", "muon"])
def test_a_restored_state_gives_the_same_bits(optimizer, moments):
    unbroken, broken = trainer_of(optimizer, moments), trainer_of(optimizer, moments)
    for step in range(6):
        assert float(unbroken.step(*batch(step))) == float(broken.step(*batch(step)))
        broken = resumed(broken, trainer_of(optimizer, moments))
    np.testing.assert_equal(broken.model.state_dict(), unbroken.model.state_dict())


def test_a_state_moves_between_backends_and_types():
    first = trainer_of(rb.Muon(3e-3), "bfloat16", precision="float32")
    for step in range(3):
        first.step(*batch(step))
    second = resumed(first, trainer_of(rb.Muon(3e-3), "float32", "numpy", "float64"))
    for step in range(3, 6):
        assert float(second.step(*batch(step))) == pytest.approx(float(first.step(*batch(step))), abs=1e-3)
    with pytest.raises(ValueError, match=r"stored mean\.embedding\.weight has shape \(3,\)"):
        second.load_state(lambda name, shape: np.zeros(3))


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_nothing_the_size_of_the_model_is_made_for_a_while(monkeypatch, backend):
    monkeypatch.setattr(update, "PIECE", 1 << 12)
    monkeypatch.setattr(flat_buffers, "STACK_ELEMENTS", 1 << 12)
    lm = rb.TransformerLm(replace(DENSE, n_layers=24), backend, "bfloat16")
    trainer = rb.Trainer(lm, rb.Muon(), moments="bfloat16")
    trainer.step(*batch(0, size=1, seq_len=1))
    tracemalloc.start()
    try:
        trainer.step(*batch(0, size=1, seq_len=1))
        held = sum(tensor.nbytes for _, tensor in trainer.state())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < lm.n_parameters  # a quarter of the weights' bytes
    assert planned_moments(lm, rb.Muon(), "bfloat16", 1) == pytest.approx(held, rel=1e-3)


@pytest.mark.parametrize("optimizer", OPTIMIZERS[2:], ids=["adamw", "muon"])
def test_each_process_keeps_about_its_share_of_the_moments(optimizer):
    lm = rb.TransformerLm(replace(MOE, n_layers=12), "numpy")
    for shard in (False, True):
        whole, share = (planned_moments(lm, optimizer, "float32", size, shard) for size in (1, 7))
        assert whole / 7 <= share < 1.1 * whole / 7


def planned_moments(lm, optimizer, moments, n_processes, shard=False):
    backend = rb.get_backend("numpy")
    backend.update_bytes = lambda *_: 0
    settings = StepSettings(7, 1, optimizer, moments, shard=shard)
    return plan_memory(lm, backend, lm.dtype, settings, PlannedWorld(n_processes)).parts["optimiser"]


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        (dict(preset="small"), ("muon", "wsd", 0.035 / 384**0.5)),
        (dict(preset="small", batch_size=2), ("adamw", "cosine", 0.3 / 384)),
        (dict(preset="moe"), ("muon", "wsd", 0.035 / 384**0.5)),
        (dict(preset="moe", optimizer="muon", schedule="cosine", lr=0.01), ("muon", "cosine", 0.01)),
    ],
    ids=str,
)
def test_muon_is_the_default_where_the_batch_pays_for_it(settings, wanted):
    chosen = rb.plan(backend="cpu", **settings)["settings"]
    assert (chosen["optimizer"], chosen["schedule"], chosen["lr"]) == pytest.approx(wanted)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="momentum must be a number of at least 0 and below 1"):
        rb.Muon(momentum=1)
    with pytest.raises(ValueError, match="moments must be one of float32, bfloat16"):
        trainer_of(rb.AdamW(), "float16")

"""Muon and 16-bit moments on the CUDA backends, and NCCL's contract."""

import inspect
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("cupy")
pytest.importorskip("triton")
pytest.importorskip("nvmath")

import rustingbrain as rb
from rustingbrain.backends.cuda import nccl as collectives
from rustingbrain.backends.operands import BFLOAT16, FLOAT32, FLOAT64, Flat, Status
from tests.toys import DENSE, MOE, batch

from .simulated import nccl
from .test_contract import parameters

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_muon_is_replayed_and_goes_on_from_the_cpus_state(card):
    config, options = replace(MOE, n_layers=1), dict(schedule=rb.WarmupCosine(6, 2), moments="bfloat16")
    backend = card()
    cpu, gpu = (rb.Trainer(rb.TransformerLm(config, b, "float32"), rb.Muon(1e-2), **options) for b in ("cpu", backend))
    cpu.step(*batch(0))
    state = dict(cpu.state())
    gpu.model.load_state_dict(cpu.model.state_dict())
    gpu.load_state(lambda name, shape: state[name])
    for step in range(1, 5):
        assert float(gpu.step(*batch(step))) == pytest.approx(float(cpu.step(*batch(step))), abs=1e-4)
    assert not hasattr(backend, "gpu") or backend.gpu.counts["replay"] >= 3


@pytest.mark.parametrize("name", ["cuda", "cupy"])
def test_moments_are_rounded_as_on_the_cpu(card, name):
    found = []
    for backend in (card(name, "bfloat16"), rb.get_backend("cpu")):
        with backend.active():
            flat = Flat(backend.zeros((3000,)), backend.zeros((3000,)), None, 0, first=2**32 - 1000)
            moments = tuple(backend.asarray(np.ones(3000), BFLOAT16) for _ in range(2))
            status, controls = backend.zeros((len(Status),)), backend.asarray([1, 1], FLOAT32)
            for _ in range(3):
                backend.clip_gradient(flat.gradients, controls, status, 1.0)
                backend.adamw(flat, moments, controls, status, (0.9, 0.999), 1e-8, 0.0)
            found.append(np.array([backend.to_numpy(moment) for moment in moments]))
    assert len(np.unique(found[0][1])) > 1
    assert np.mean(found[0] != found[1]) < 1e-3  # the unrounded values may differ in their last bit


def test_several_cards_without_nccl_get_the_install_line(simulate, monkeypatch):
    monkeypatch.setattr(collectives, "import_nccl", lambda: None)
    with pytest.raises(ValueError, match=r"needs NCCL.*pip install 'nvidia-nccl-cu13"):
        simulate("cupy").connect(None)


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:\\nnccl library could not be loaded")
def test_the_simulated_nccl_has_the_real_names_arguments_and_constants():
    if not (real := collectives.import_nccl()):
        pytest.skip("NCCL is not installed")
    real_types = {FLOAT32: real.NCCL_FLOAT32, FLOAT64: real.NCCL_FLOAT64, BFLOAT16: real.NCCL_BFLOAT16}
    assert real_types == collectives.NCCL_TYPES
    assert {code: np.dtype(kind) for code, kind in nccl.TYPES.items()} == {
        v: k for k, v in collectives.NCCL_TYPES.items()
    }
    assert real.NCCL_SUM == collectives.NCCL_SUM == nccl.SUM
    for simulated, counterpart in ((nccl.Nccl, real), (nccl.NcclCommunicator, real.NcclCommunicator)):
        for name, member in inspect.getmembers(simulated, inspect.isfunction):
            assert name.startswith("_") or parameters(member) == parameters(getattr(counterpart, name)), name
    names, required = parameters(real.NcclCommunicator)
    assert parameters(nccl.NcclCommunicator)[0][-required:] == names[:required]


@pytest.mark.parametrize("optimizer", [rb.AdamW(3e-3), rb.Muon(3e-3)], ids=["adamw", "muon"])
def test_16_bit_state(card, optimizer):
    losses = []
    for backend in ("numpy", card(precision="bfloat16")):
        lm = rb.TransformerLm(DENSE, backend, "bfloat16")
        trainer = rb.Trainer(lm, optimizer, micro_batch_size=1, state="bfloat16")
        losses.append([float(trainer.step(*batch(step % 2))) for step in range(4)])
    assert losses[1] == pytest.approx(losses[0], abs=0.01) and losses[1][2] < losses[1][0] - 0.1
    with pytest.raises(ValueError, match='needs precision="bfloat16"'):
        rb.Trainer(rb.TransformerLm(DENSE, lm.backend, "float32"), state="bfloat16")

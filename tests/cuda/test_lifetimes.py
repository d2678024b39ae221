"""What a graph keeps alive, the order in which things die, and which cards a process touches."""

import copy
import gc
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.backends.cuda import device
from rustingbrain.backends.cuda import nccl as collectives
from tests.test_generation import model
from tests.toys import DENSE, batch, blobs, with_lively_weights

from .simulated import nccl
from .simulated.gpu import INDEX, Fault

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::pytest.PytestUnraisableExceptionWarning")

SHALLOW = replace(DENSE, n_layers=1, max_seq_len=12)
ALONE = SimpleNamespace(rank=0, size=1, bcast=lambda value: value, allgather=lambda value: [value])


@pytest.mark.parametrize(
    ("name", "change", "pause"),
    [
        ("cuda", rb.Trainer, 3),
        ("cupy", rb.Trainer, 3),
        ("cuda", rb.TransformerLm.merge_adapter, 3),
        ("cuda", rb.TransformerLm.merge_adapter, 1),
        ("cuda", rb.TransformerLm.add_adapter, 1),
    ],
)
def test_a_paused_stream_goes_on_after_the_weights_have_moved(card, name, change, pause):
    def streamed(backend, change):
        lm = model(SHALLOW, backend)
        if adapted:
            lm.add_adapter(rank=2)
            with_lively_weights(lm)
        pieces = lm.stream("abc", 6, temperature=0)
        start = [next(pieces) for _ in range(pause)]
        change(lm)
        lm.backend.footprint.release()
        return [*start, *pieces]

    adapted = change is rb.TransformerLm.merge_adapter
    assert streamed(card(name), change) == streamed("numpy", lambda lm: None)


def test_a_graph_keeps_what_cupys_own_kernels_read_until_it_dies(simulate):
    backend = simulate("cupy")
    with backend.active():
        total, arrays = backend.zeros((1000,)), [backend.asarray(np.ones(1000, np.float32))]

        def work():
            for _ in range(10):
                np.add(total, 2 * arrays[0], out=total)

        graph = backend.device.capture(work)
        assert graph.n_bytes == 4096  # its ten temporaries take turns in one block
        arrays.clear()
        backend.device.release_idle()
        graph.launch()
        assert float(total[0]) == 20
        held = backend.gpu.allocated
        del graph
        backend.device.release_idle()
        assert backend.gpu.allocated == held - 2 * 4096


def summing_step(backend):
    """As a Trainer holds them: the link first, and then the captured step that uses it."""
    collectives.import_nccl, before = lambda: nccl.Nccl(backend.gpu, ALONE), collectives.import_nccl
    owner = SimpleNamespace(link=backend.connect(ALONE))
    collectives.import_nccl = before
    owner.step = backend.repeatable(owner.link.sum_for_all)
    for _ in range(2):
        owner.step(np.ones(3, np.float32))
    assert backend.gpu.counts["replay"] == 1
    return owner


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_graphs_die_before_the_communicator(simulate, in_a_cycle):
    backend = simulate("cupy")
    owner = summing_step(backend)
    owner.cycle = owner if in_a_cycle else None
    del owner
    gc.collect()
    assert not backend.gpu.hung
    assert not any(isinstance(x, nccl.NcclCommunicator) for x in gc.get_objects())


def test_the_simulation_objects_to_the_other_order(simulate, monkeypatch):
    monkeypatch.setattr(device.Device, "retain", lambda *objects: None)
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: None)
    backend = simulate("cupy")
    _graph = summing_step(backend).step._graph  # it outlives its step and the communicator
    with pytest.raises(Fault, match="waits for ever"):
        backend.zeros((1,))


def test_graphs_die_before_the_communicator_at_exit_too():
    script = """
import pytest, rustingbrain as rb
from tests.cuda.simulated import gpu, libraries
from tests.cuda.test_lifetimes import summing_step
libraries.install(pytest.MonkeyPatch(), card := gpu.Gpu())
backend = rb.get_backend("cupy:1")
backend.gpu = card
owner = summing_step(backend)
owner.cycle = owner
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=Path(__file__).parents[2])
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_card_0_is_selected_again_only_for_a_user_who_works_there(simulate):
    backend = simulate("cupy")
    backend.zeros((1,))
    assert backend.gpu.contexts == {INDEX}
    backend.gpu.contexts.add(0)
    backend.gpu.set_device(0)
    backend.zeros((1,))
    assert backend.gpu.current_device == 0


def test_a_deep_copy_of_a_language_model_has_weights_of_its_own(card):
    lm = rb.TransformerLm(replace(DENSE, n_layers=1), card())
    trainer = rb.Trainer(lm)
    trainer.step(*batch(0))
    twin, weights = copy.deepcopy(lm), lm.state_dict()
    loss = float(trainer.step(*batch(1)))
    np.testing.assert_equal(twin.state_dict(), weights)
    weights = lm.state_dict()
    assert float(rb.Trainer(twin).step(*batch(1))) == pytest.approx(loss, 1e-5)
    np.testing.assert_equal(lm.state_dict(), weights)


def test_a_deep_copy_of_a_network_predicts_the_same(card):
    net, (x, _) = rb.Network([5, 8, 3], backend=card()), blobs()
    np.testing.assert_array_equal(copy.deepcopy(net).predict(x), net.predict(x))

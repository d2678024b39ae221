"""What a graph keeps alive, the order in which things die, and which cards a process touches."""

import copy
import gc
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.backends.cuda.device import Device

from . import library
from .models import batch, model

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "error::RuntimeWarning", "error::pytest.PytestUnraisableExceptionWarning"
)


class FirstOfTwo(rb.World):
    """A world whose other process always agrees."""

    def __init__(self):
        super().__init__()
        self.size = 2
        self._all = SimpleNamespace(rank=0, size=2, bcast=lambda value: value, allgather=lambda value: [value] * 2)


def trainer_of_two_cards(backend="cuda", optimizer=None):
    trainer = rb.Trainer(model(backend), optimizer, world=FirstOfTwo())
    for _ in range(3):
        trainer.step(*batch())
    assert library.count("captured collective") and library.count("graph")
    return trainer


def run_alone(folder, script):
    start = f"""
import pathlib, pytest, rustingbrain as rb
from tests.cuda.mock import conftest, library, models, test_lifetimes
library.load(pathlib.Path({str(folder)!r}))
conftest.overrule_values(pytest.MonkeyPatch())
"""
    ended = subprocess.run(
        [sys.executable, "-c", start + script], capture_output=True, text=True, cwd=Path(__file__).parents[3]
    )
    assert ended.returncode == 0, ended.stderr
    assert "mock CUDA" not in ended.stderr and "Exception ignored" not in ended.stderr


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_dropping_a_trainer_of_two_cards_destroys_its_graph_before_the_communicator(events, in_a_cycle):
    trainer = trainer_of_two_cards()
    trainer.cycle = trainer if in_a_cycle else None
    del trainer
    gc.collect()
    assert library.count("destroy") == 1


def test_the_mock_objects_to_the_other_order(events, monkeypatch):
    monkeypatch.setattr(Device, "retain", lambda *objects: None)
    trainer = trainer_of_two_cards()
    del trainer._updater._link._all
    assert any("waits for ever" in event.name for event in library.trouble())
    events.clear()


def test_a_process_on_card_1_never_touches_card_0_and_exits_in_order(mock_libraries):
    run_alone(
        mock_libraries,
        """
trainer = test_lifetimes.trainer_of_two_cards("cuda:1")
trainer.cycle = trainer
lm = trainer.model
lm.generate("abc", 4), lm.state_dict(), lm.backend.footprint.free(), lm.backend.describe()
assert library.cards_with_a_context() == [1] and not library.trouble()
""",
    )


def test_a_user_who_works_on_card_0_finds_it_selected_again():
    import cupy

    cupy.cuda.runtime.setDevice(0)
    mine = cupy.zeros(4)
    rb.get_backend("cupy:1").zeros((4,))
    assert cupy.cuda.runtime.getDevice() == 0
    mine += 1


@pytest.mark.parametrize("backend", ["cuda", "cupy"])
@pytest.mark.parametrize("change", [rb.Trainer, rb.TransformerLm.merge_adapter])
def test_a_paused_stream_goes_on_after_the_weights_have_moved(events, backend, change):
    lm = model(backend)
    if change is rb.TransformerLm.merge_adapter:
        lm.add_adapter(rank=8)
    pieces = lm.stream("abc", 8, temperature=0)
    start = [next(pieces) for _ in range(3)]
    change(lm)
    gc.collect()
    lm.backend.footprint.release()
    library.forget_work()
    assert len([*start, *pieces]) == 8
    assert library.count("graph")


def test_a_deep_copy_has_weights_of_its_own_on_the_same_card(events):
    lm = model("cuda:1")
    trainer = rb.Trainer(lm)
    for _ in range(2):
        trainer.step(*batch())
    twin = copy.deepcopy(lm)
    for ours, theirs in zip(lm.parameters().values(), twin.parameters().values(), strict=True):
        assert ours.value.data.ptr != theirs.value.data.ptr and theirs.value.device.id == 1
    del lm, trainer
    rb.Trainer(twin).step(*batch())


def test_a_deep_copy_of_a_network():
    net = rb.Network([5, 8, 3], backend="cuda:1")
    assert copy.deepcopy(net).predict(np.ones((2, 5))).shape == (2, 3)

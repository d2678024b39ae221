"""The tuner. On the simulated card, time is the number of programs run."""

import json
from functools import partial

import numpy as np
import pytest

from rustingbrain.backends.cuda import tuner
from rustingbrain.backends.cuda.device import KernelError
from rustingbrain.backends.operands import FLOAT32

from .simulated.gpu import CARDS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _empty_cache(_libraries_and_a_cache_of_our_own, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def contest(backend, rows=1024, **kinds):
    """Candidates that double their input, or multiply it by a wrong factor, at a cost. Returns the names that ran."""
    ran, ones = [], np.ones((2, 2), FLOAT32)

    def candidate(name, factor, cost, x):
        ran.append(name)
        for _ in range(cost):
            backend.add(x, x)
        return x * factor

    candidates = {name: partial(candidate, name, *kind) for name, kind in kinds.items()}
    with backend.active():
        sample, timed = lambda: tuner.Sample((ones,), (2 * ones,)), lambda: (backend.asarray(ones),)
        winner = backend.tuner.choose("doubling", rows, candidates, sample, timed)
    return winner.args[0], set(ran)


def test_the_fastest_wins_and_is_remembered_for_this_card_and_size(simulate, capsys):
    kinds = dict(slow=(2, 3), fast=(2, 1), middling=(2, 2))
    assert contest(simulate(), **kinds) == ("fast", set(kinds))
    assert capsys.readouterr() == ("", "Tuning for this card, once: doubling\n")
    assert contest(simulate(), rows=1000, **kinds) == ("fast", set())
    assert capsys.readouterr() == ("", "")
    assert contest(simulate(), rows=4096, **kinds) == ("fast", set(kinds))
    assert contest(simulate(card=CARDS[86]), **kinds) == ("fast", set(kinds))


@pytest.mark.parametrize("factor", [2.001, float("nan")])
def test_a_candidate_that_disagrees_is_reported_and_never_used(simulate, factor):
    with pytest.warns(UserWarning, match=r"Not using \[wrong\] .* differs from the portable kernel"):
        assert contest(simulate(), wrong=(factor, 0), right=(2, 5))[0] == "right"
    with pytest.raises(KernelError, match="differs from the portable kernel"):
        contest(simulate(), wrong=(factor, 0))


def test_small_work_and_a_spent_budget_take_the_first_that_agrees(simulate, monkeypatch):
    assert contest(simulate(), rows=100, slow=(2, 3), fast=(2, 1)) == ("slow", {"slow"})
    with monkeypatch.context() as patch:
        patch.setattr(tuner, "BUDGET_SECONDS", 0.0)
        assert contest(simulate(), slow=(2, 3), fast=(2, 1)) == ("slow", {"slow"})
    assert contest(simulate(), slow=(2, 3), fast=(2, 1))[0] == "fast"


@pytest.mark.parametrize("text", ["{", "[1]", '{"doubling, up to 1024 rows": ["gone"]}'])
def test_a_damaged_cache_only_means_tuning_again(simulate, text):
    backend = simulate()
    backend.tuner.path.parent.mkdir()
    backend.tuner.path.write_text(text)
    assert contest(backend, slow=(2, 3), fast=(2, 1))[0] == "fast"
    assert json.loads(backend.tuner.path.read_text()) == {"doubling, up to 1024 rows": "fast"}


def test_a_cache_that_cannot_be_written_is_no_error(simulate, tmp_path):
    (tmp_path / "rustingbrain").write_text("a file in the way")
    assert contest(simulate(), slow=(2, 3), fast=(2, 1))[0] == "fast"

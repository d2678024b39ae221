import importlib.util

import pytest

from rustingbrain.backends import BackendUnavailableError, get_backend

from .simulated.gpu import CARDS, INDEX, Gpu

MISSING = [name for name in ("cupy", "nvmath", "triton") if importlib.util.find_spec(name) is None]


@pytest.fixture(autouse=True)
def _libraries_and_a_cache_of_our_own(monkeypatch, tmp_path_factory):
    if MISSING:
        pytest.skip(f"{MISSING[0]} is not installed")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def simulate(monkeypatch):
    """Opens a backend on a new simulated card, which is then `backend.gpu`.

    Verification is off unless asked for, since a wrong kernel would pass as its portable twin.
    """
    from .simulated.libraries import install

    def open_simulated(name="cuda", card=CARDS[90], sparse=False, cudnn=lambda gpu: None, verify=False):
        gpu = Gpu(card, sparse)
        install(monkeypatch, gpu, cudnn(gpu))
        backend = get_backend(f"{name}:{INDEX}")
        backend.gpu = gpu
        backend.verify &= verify
        return backend

    monkeypatch.setattr("rustingbrain.backends.cuda.tuner.REPEATS", 1)
    return open_simulated


@pytest.fixture
def real_card():
    """Opens a backend on a real card, or skips the test."""

    def open_real(name="cuda", precision="float32"):
        try:
            backend = get_backend(name)
        except BackendUnavailableError as error:
            pytest.skip(error.reason)
        if backend.device.card.capability < 80 and precision == "bfloat16":
            pytest.skip("this card has no bfloat16")
        backend.verify = False
        return backend

    return open_real


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def card(request):
    """Opens a backend on each kind of card in turn."""
    if request.param == "real":
        return request.getfixturevalue("real_card")
    return lambda name="cuda", precision=None: request.getfixturevalue("simulate")(name)

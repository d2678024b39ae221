"""The real CuPy, nvmath, NVRTC and Triton, on a driver that checks every call and computes nothing.

So the product's checks of values are overruled. A test fails on an exception, a warning, a breach of the driver's
rules or a call that the mock lacks.
"""

import gc
import platform
import shutil
import sys
from contextlib import suppress

import numpy as np
import pytest

from . import library


@pytest.fixture(scope="session")
def mock_libraries(tmp_path_factory):
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not (shutil.which("g++") and shutil.which("nm")):
        pytest.skip("the mock driver needs Linux on x86-64, g++ and nm")
    folder = tmp_path_factory.mktemp("mock")
    library.build(folder)
    library.load(folder)
    return folder


@pytest.fixture(autouse=True)
def events(mock_libraries, monkeypatch):
    """What the driver has been asked since the test began."""
    overrule_values(monkeypatch)
    library.events.clear()
    yield library.events
    gc.collect()
    assert not library.trouble()


def overrule_values(monkeypatch):
    from rustingbrain.backends.cuda import comparison
    from rustingbrain.backends.cuda.device import Device, WrongResultError
    from rustingbrain.backends.cuda.tuner import Tuner
    from rustingbrain.inference import decoder

    verify, load, read_tokens = Tuner._verify, Device.load, decoder._read_tokens

    def lenient_verify(*arguments):
        with suppress(WrongResultError), np.errstate(all="ignore"):
            verify(*arguments)

    def checked_load(device, cubin, name, *rest):
        """CuPy passes any number and width of arguments, so this holds them to the cubin's."""
        launch = load(device, cubin, name, *rest)
        widths = library.parameter_bytes()
        library.triton_kernels.add(name)

        def checked_launch(grid, arguments):
            if widths != [x.nbytes if isinstance(x, np.generic) else 8 for x in arguments]:
                library.note("breach", f"{name}: arguments that do not fit its parameters")
            launch(grid, arguments)

        return checked_launch

    monkeypatch.setattr(Tuner, "_verify", lenient_verify)
    monkeypatch.setattr(comparison, "worst_excess", lambda *arrays: (0.0, ""))
    monkeypatch.setattr(Device, "load", checked_load)
    # Nothing is drawn, and id 0 may end the text.
    monkeypatch.setattr(decoder, "_read_tokens", lambda *arguments: [100] * len(read_tokens(*arguments)))

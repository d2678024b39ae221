"""cuDNN's attention as a candidate: on the simulated card, in the real library without a card, and on a real card."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

pytest.importorskip("triton")

from rustingbrain.backends import get_backend
from rustingbrain.backends.cuda import device
from rustingbrain.backends.cuda.tuner import random_array
from rustingbrain.backends.operands import BFLOAT16, Heads
from rustingbrain.diagnostics.parity import TOLERANCES, relative_error

from . import cudnn_plans
from .choosers import Named
from .simulated.cudnn import Cudnn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

every_mask = pytest.mark.parametrize(("window", "packed"), [(None, False), (5, False), (None, True), (5, True)])


@pytest.fixture(autouse=True)
def _empty_cache(_libraries_and_a_cache_of_our_own, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def one_tile(monkeypatch):
    for tiles in ("FORWARD_TILES", "BACKWARD_TILES"):
        monkeypatch.setattr(f"rustingbrain.backends.cuda.attention.{tiles}", {BFLOAT16: {64: [(128, 64, 8, 3)]}})


def attention_error(backend, heads, packed=False, batch=4, seq_len=128):
    qkv, dy = (random_array(BFLOAT16, batch * seq_len, width) for width in (heads.width, heads.q_width))
    # Packed: three tokens that all later ones see, and then examples whose length differs by sequence.
    left = np.arange(seq_len)[::-1]
    reach = np.concatenate([np.where(left >= seq_len - 3, left, left % (11 + i)) for i in range(batch)])

    def run(backend, dtype):
        with backend.active():
            x, upstream = backend.asarray(qkv, dtype), backend.asarray(dy, dtype)
            shape = heads, seq_len, backend.asarray(reach, np.int32) if packed else None
            y, lse = backend.attention(x, *shape)
            results = y, lse, backend.attention_backward(upstream, x, y, lse, *shape)
            return [backend.to_numpy(array).astype(float) for array in results]

    return max(map(relative_error, run(backend, BFLOAT16), run(get_backend("numpy"), float)))


@every_mask
def test_cudnn_competes_for_every_mask(simulate, one_tile, window, packed):
    backend = simulate(cudnn=Cudnn)
    assert attention_error(backend, Heads(4, 2, 16, window), packed) <= TOLERANCES["bfloat16"]
    assert list(backend.tuner.choices.values()) == ["cuDNN"] * 2
    assert "cuDNN 9.19.0 (frontend 1.28.0)" in backend.describe()


def test_without_a_plan_our_kernels_run(simulate, one_tile):
    backend = simulate(cudnn=partial(Cudnn, supported=False))
    assert attention_error(backend, Heads(1, 1, 16)) <= TOLERANCES["bfloat16"]
    assert "cuDNN" not in backend.tuner.choices.values()


def test_a_frontend_that_does_not_suit_the_library_is_named(simulate, one_tile):
    backend = simulate(cudnn=partial(Cudnn, frontend="1.26.0"))
    with pytest.warns(UserWarning, match=r"frontend 1\.26\.0 .* pip install 'nvidia-cudnn-frontend>=1\.27"):
        assert attention_error(backend, Heads(1, 1, 16)) <= TOLERANCES["bfloat16"]
    assert [winner == "cuDNN" for winner in backend.tuner.choices.values()] == [True, False]


@pytest.mark.kernels
@pytest.mark.skipif(device.driver_version() > 0, reason="the tests on the card cover this")
@pytest.mark.parametrize("capability", [80, 86, 89, 90, 120], ids="sm_{}".format)
def test_the_real_cudnn_compiles_our_graphs(capability, tmp_path):
    if not device.import_cudnn():
        pytest.skip("cuDNN is not installed")
    compile_c = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile_c, input=cudnn_plans.stub_driver(), text=True, check=True)
    libraries = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    command = [sys.executable, "-m", cudnn_plans.__name__, str(capability)]
    done = subprocess.run(command, env=os.environ | {"LD_LIBRARY_PATH": libraries}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [str(problem) for problem in cudnn_plans.PROBLEMS]


@pytest.mark.gpu
@every_mask
@pytest.mark.parametrize("head_dim", [64, 128])
def test_cudnn_is_right_at_full_size(real_card, head_dim, window, packed):
    backend = real_card("cuda", "bfloat16")
    if not backend.cudnn:
        pytest.skip("cuDNN is not installed")
    backend.tuner = Named("cuDNN")
    error = attention_error(backend, Heads(12, 4, head_dim, window), packed, batch=2, seq_len=1024)
    assert error <= TOLERANCES["bfloat16"]


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_tuned_attention_is_right_at_full_size(real_card, head_dim):
    error = attention_error(real_card("cuda", "bfloat16"), Heads(12, 4, head_dim), batch=2, seq_len=1024)
    assert error <= TOLERANCES["bfloat16"]

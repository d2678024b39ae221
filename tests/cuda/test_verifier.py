"""A kernel that is wrong, or does not compile, gives way to its portable twin. The faults are planted in its source."""

import importlib
import importlib.util
import inspect
import json
import re
import threading
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("triton")

import rustingbrain as rb
from rustingbrain.backends.cuda import compiler
from rustingbrain.backends.cuda.device import Device, KernelError
from rustingbrain.backends.cuda.tuned import CudaBackend
from rustingbrain.backends.cuda.verifier import WrongCardError
from rustingbrain.diagnostics.cases import CASES
from rustingbrain.diagnostics.parity import compare
from rustingbrain.models import miniature
from tests.test_generation import model
from tests.toys import DENSE, MOE, batch, blobs

from .simulated.gpu import CARDS
from .test_training import EVERY_OPTION

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

SHALLOW = replace(DENSE, n_layers=1, max_seq_len=16)
FAULTS = {
    "rms_norm": ("norm._rms_norm", "/ WIDTH + eps", "/ WIDTH + 0.2"),
    "swiglu_backward": ("elementwise._swiglu_backward", "dgate_up + at + WIDTH, ", "dgate_up + at + WIDTH, 0.9 * "),
    "embedding_backward": ("dense._embedding_backward", "token * WIDTH", "token // 2 * WIDTH"),
    "attention": ("flash.forward", "keys + HEADS.kv_width", "keys"),
    "adamw": ("update._adamw", "(gradient - mean)", "gradient"),
}
"""By the kernel that must be named: a Triton function, a piece of its source, and what takes the place of that."""


@pytest.fixture(autouse=True)
def _empty_cache(_libraries_and_a_cache_of_our_own, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def plant(monkeypatch, tmp_path):
    def edit(where, right, wrong):
        file, name = where.split(".")
        module = importlib.import_module(f"rustingbrain.backends.cuda.{file}")
        source = inspect.getsource(getattr(module, name).fn)
        assert right in source
        path = tmp_path / f"{where}.py"
        path.write_text(source.replace(right, wrong))
        scope = dict(vars(module))
        exec(compile(path.read_text(), path, "exec"), scope)
        monkeypatch.setattr(module, name, scope[name])

    return edit


@pytest.fixture
def refuse_to_compile(monkeypatch):
    """Call it after `simulate`, with a test of the variant."""

    def refuse(is_refused):
        compile_variant = compiler.compile_variant

        def failing(variant, capability):
            if is_refused(variant):
                raise RuntimeError("ptxas fatal: out of luck")
            return compile_variant(variant, capability)

        monkeypatch.setattr(compiler, "compile_variant", failing)

    return refuse


def losses(backend, precision="float32", config=SHALLOW, steps=4):
    trainer = rb.Trainer(rb.TransformerLm(config, backend, precision), rb.AdamW(lr=3e-3))
    return [float(trainer.step(*batch(step))) for step in range(steps)]


def named(caught):
    return sorted(re.match(r"The CUDA kernel (\w+) fails on this card", str(w.message))[1] for w in caught)


def passed(backend):
    return {
        key.split()[0] for key, verdict in json.loads(backend.verifier.path.read_text()).items() if verdict == "passed"
    }


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_planted_fault_is_named_once_and_training_gives_the_cpus_losses(simulate, plant, kernel):
    plant(*FAULTS[kernel])
    backend = simulate(verify=True)
    with pytest.warns(UserWarning) as caught:
        found = losses(backend)
    assert named(caught) == [kernel]
    np.testing.assert_allclose(found, losses("cpu"), rtol=0, atol=1e-5)
    assert backend.gpu.counts["replay"] == 3


def test_all_five_at_once_at_the_default_precision_and_again_from_the_cache(simulate, plant, capsys):
    for kernel in FAULTS.keys() - {"attention"}:  # the tuner alone would refuse that one
        plant(*FAULTS[kernel])
    wanted = losses("cpu", steps=6)
    assert np.abs(np.subtract(losses(simulate(), steps=6), wanted)).max() > 1e-2
    plant(*FAULTS["attention"])
    for first in (True, False):
        backend = simulate(verify=True)
        with pytest.warns(UserWarning) as caught:
            found = losses(backend, "auto", steps=6)
        assert named(caught) == sorted(FAULTS)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=5e-3)
        assert ("Checking the kernels" in capsys.readouterr().err) == first


def test_a_verdict_holds_for_one_card_and_kind_of_model(simulate, capsys):
    def is_checked(card=CARDS[90], config=SHALLOW):
        backend = simulate(card=card, verify=True)
        trainer = rb.Trainer(rb.TransformerLm(config, backend))
        before = backend.gpu.counts["D2H"]
        trainer.step(*batch(0))
        reads_back = backend.gpu.counts["D2H"] > before
        assert reads_back == ("Checking the kernels" in capsys.readouterr().err)
        return reads_back

    assert is_checked()
    assert not is_checked(config=replace(SHALLOW, n_layers=2))
    assert is_checked(config=replace(SHALLOW, d_ff=40))
    assert is_checked(card=CARDS[86])


def test_verification_leaves_no_trace_in_the_losses_or_the_peak_of_memory(simulate):
    losses(simulate(verify=True), steps=1)  # so that the next run reads a verdict, and the last has none
    cached = simulate(verify=True)
    wanted = losses(cached)
    cached.verifier.path.unlink()
    fresh = simulate(verify=True)
    assert losses(fresh) == wanted
    assert fresh.peak_memory() <= cached.peak_memory()


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float8"])
def test_every_kernel_is_verified_and_no_right_one_is_rejected(simulate, precision):
    backend = simulate(verify=True)
    one_gate = replace(MOE, n_layers=1, max_seq_len=16, experts_per_token=1, renormalise_gates=True)
    for config, optimizer in [(replace(EVERY_OPTION, max_seq_len=16), rb.Muon()), (one_gate, rb.SGD(momentum=0.9))]:
        lm = rb.TransformerLm(config, backend, precision)
        rb.Trainer(lm, optimizer, moments="bfloat16").step(*batch(0))
        lm.tokenizer = model(SHALLOW, "numpy").tokenizer
        lm.generate("ab", 2, top_p=0.9)
    rb.Trainer(rb.TransformerLm(replace(SHALLOW, d_ff=48, qk_norm=True), backend, precision)).step(*batch(0))
    rb.Trainer(rb.TransformerLm(SHALLOW, backend, "bfloat16"), state="bfloat16").step(*batch(0))
    lm = rb.TransformerLm(SHALLOW, backend, precision)
    lm.add_adapter(rank=2)
    rb.Trainer(lm).step(*miniature.batch(SHALLOW, 2, packed=True))
    rb.Network([5, 8, 3], "tanh", "softmax", backend=backend, precision=lm.dtype.name).fit(*blobs(), 1, progress=False)
    with backend.active():  # of the steps, only those on several cards make this call
        backend.copy(backend.zeros((5,)), backend.zeros((5,), lm.dtype))
    guarded = {name for name, function in vars(CudaBackend).items() if hasattr(function, "guards")}
    if precision != "float8":
        guarded = {name for name in guarded if "float8" not in name and name != "update_scales"}
    assert guarded - passed(backend) == {"update_bytes", "cross_entropy"}  # no arrays; inlined in _loss_chunk


def test_a_layer_too_large_for_numpy_is_compiled_at_its_widths_and_verified_at_smaller_ones(
    simulate, plant, monkeypatch
):
    monkeypatch.setattr(miniature, "MAX_LAYER_PARAMETERS", 1000)
    monkeypatch.setattr(miniature, "NARROW_WIDTH", 16)
    monkeypatch.setattr("rustingbrain.backends.cuda.verifier.MAX_ELEMENTS", 0)
    plant(*FAULTS["rms_norm"])
    with pytest.warns(UserWarning) as caught:
        found = losses(simulate(verify=True), steps=2)
    assert named(caught) == ["rms_norm"]
    np.testing.assert_allclose(found, losses("cpu", steps=2), rtol=0, atol=1e-5)


def test_a_fault_in_decoding(simulate, plant):
    plant("rope._rope", "tl.where(turns, second, b)", "tl.where(turns, -second, b)")
    with pytest.warns(UserWarning) as caught:
        found = model(SHALLOW, simulate(verify=True)).generate("abc", 8, temperature=0)
    assert named(caught) == ["append_kv"]
    assert found == model(SHALLOW, "numpy").generate("abc", 8, temperature=0)


def test_a_fault_in_a_fused_fp8_kernel(simulate, plant):
    config = replace(SHALLOW, d_ff=48)
    plant("float8._swiglu_float8", "gate * opening * up", "gate * opening * up * 1.05")
    with pytest.warns(UserWarning) as caught:
        found = losses(simulate(verify=True), "float8", config)
    assert named(caught) == ["swiglu_float8"]
    np.testing.assert_allclose(found, losses("numpy", "float8", config), rtol=0, atol=1e-2)


def test_a_fault_in_a_network(simulate, plant):
    def fitted(backend):
        return rb.Network([5, 8, 3], output="softmax", backend=backend).fit(*blobs(), 2, progress=False).losses

    plant(*FAULTS["adamw"])
    with pytest.warns(UserWarning) as caught:
        found = fitted(simulate(verify=True))
    assert named(caught) == ["adamw"]
    np.testing.assert_allclose(found, fitted("numpy"), rtol=1e-4)


def test_a_kernel_that_does_not_compile_gives_way_and_is_tried_again_by_the_next_run(simulate, refuse_to_compile):
    backend = simulate(verify=True)
    refuse_to_compile(lambda variant: variant.kernel.__name__ in ("_swiglu", "forward"))
    with pytest.warns(UserWarning, match="does not compile.*out of luck") as caught:
        found = losses(backend)
    assert named(caught) == ["attention", "swiglu"]
    np.testing.assert_allclose(found, losses("cpu"), rtol=0, atol=1e-5)
    backend = simulate(verify=True)
    losses(backend, steps=1)
    assert {"attention", "swiglu"} <= passed(backend)


def test_a_new_shape_that_does_not_compile(simulate, refuse_to_compile):
    backend = simulate(verify=True)
    with backend.active():
        x, y = (backend.asarray(np.ones((2, width), np.float32)) for width in (4, 6))
        backend.add(x, x)
        refuse_to_compile(lambda variant: True)
        with pytest.warns(UserWarning, match="kernel add fails"):
            assert (backend.to_numpy(backend.add(y, y)) == 2).all()


def test_a_kernel_that_fails_halfway_is_not_repeated_on_what_it_has_changed(simulate, refuse_to_compile):
    def clip(backend, size):
        with backend.active():
            ones = (backend.asarray(np.ones(n, np.float32)) for n in (size, 2))
            backend.clip_gradient(*ones, backend.zeros((5,)), 1.0)

    backend = simulate(verify=True)
    clip(backend, 10)
    backend._loaded.clear()
    refuse_to_compile(lambda variant: variant.kernel.__name__ == "_record_norm")
    with pytest.raises(KernelError, match="Run again, and the portable clip_gradient"):
        clip(backend, 10)
    with pytest.warns(UserWarning, match="kernel clip_gradient fails"):
        clip(simulate(verify=True), 10)


def test_a_wrong_cublas_is_an_error_since_the_twin_needs_it_too(simulate, monkeypatch):
    backend, gemm = simulate(verify=True), Device.gemm
    monkeypatch.setattr(Device, "gemm", lambda *arguments: gemm(*arguments[:9], 1.5))
    with pytest.raises(WrongCardError, match="wrong results for dense, with the portable kernel too"):
        losses(backend)


def test_a_diverged_model_condemns_no_kernel(simulate):
    backend = simulate(verify=True)
    with backend.active():
        backend.swiglu(backend.asarray([[-np.inf, np.nan, 1, 1]], np.float32))
    assert not backend.verifier.rejected and not backend.verifier.path.exists()


def test_check_still_sees_the_wrong_kernel(simulate, plant):
    plant(*FAULTS["rms_norm"])
    case = next(case for case in CASES if "rms_norm" in case.name)
    assert not compare(case, simulate(verify=True), "float32").passed


def test_a_first_step_compiles_its_kernels_ahead_in_other_threads(simulate, refuse_to_compile):
    backend, threads = simulate(verify=True), {}
    trainer = rb.Trainer(rb.TransformerLm(replace(MOE, max_seq_len=16), backend))
    refuse_to_compile(lambda variant: threads.setdefault(variant, threading.current_thread()) is None)
    trainer.step(*batch(0))
    late = {variant.kernel.__name__ for variant, thread in threads.items() if thread is threading.main_thread()}
    assert len(threads) > 30
    assert late <= {"_adamw", "_sum_squares"}  # the number of parameters is compiled in

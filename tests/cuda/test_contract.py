"""Holds `device.py`, and the simulation of what it calls, to the real packages, which import without a driver."""

import ast
import functools
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

cupy = pytest.importorskip("cupy")
triton = pytest.importorskip("triton")
cublas = pytest.importorskip("nvmath.bindings.cublas")

from nvmath import CudaDataType
from nvmath.bindings import cublasLt

from rustingbrain.backends import BackendUnavailableError, get_backend
from rustingbrain.backends.cuda import compiler, device
from rustingbrain.backends.cuda.datasheet import peak_flops
from rustingbrain.backends.operands import BFLOAT16, E4M3, E5M2, FLOAT32, FLOAT64

from .simulated import arrays, blas, gpu, libraries

without_a_driver = pytest.mark.skipif(device.driver_version() > 0, reason="this machine has an NVIDIA driver")


def parameters(function):
    """Names, and how many are required. Where Cython hides a signature, it heads the docstring."""
    try:
        found = [(p.name, p.default is p.empty) for p in inspect.signature(function).parameters.values()]
    except ValueError:
        listed = re.match(r"[\w.]+\((.*?)\)( ->.*)?$", function.__doc__.strip().splitlines()[0])[1]
        found = [(re.split("[=:]", part)[0].split()[-1], "=" not in part) for part in listed.split(",") if part]
    found = [(name, required) for name, required in found if name != "self"]
    return [name for name, _ in found], sum(required for _, required in found)


def test_every_call_into_cupy_exists_and_fits_its_signature():
    calls = [node for node in ast.walk(ast.parse(inspect.getsource(device))) if isinstance(node, ast.Call)]
    calls = [(name, call) for call in calls if re.fullmatch(r"cupy(\.\w+)+", name := ast.unparse(call.func))]
    assert len(calls) > 15
    for name, call in calls:
        function = functools.reduce(getattr, name.split(".")[1:], cupy)
        if function is cupy.cuda.function.Module:  # it documents no signature, and needs no driver
            assert function().ptr == 0
            continue
        names, required = parameters(function)
        assert required <= len(call.args) + len(call.keywords) <= len(names), name
        assert {keyword.arg for keyword in call.keywords} <= set(names[len(call.args) :]), name


@pytest.mark.parametrize(
    ("simulated", "real"),
    [
        (blas.Cublas, cublas),
        (blas.CublasLt, cublasLt),
        (libraries.Stream, cupy.cuda.Stream),
        (libraries.Event, cupy.cuda.Event),
        (libraries.Module, cupy.cuda.function.Module),
        (gpu.MemoryPool, cupy.cuda.MemoryPool),
        (gpu.Graph, cupy.cuda.Graph),
        (arrays.DeviceArray, cupy.ndarray),
    ],
    ids=lambda x: x.__name__,
)
def test_simulated_methods_have_the_real_names_and_order_of_arguments(simulated, real):
    members = {name: x for name, x in vars(simulated).items() if not name.startswith("_") and name != "ptr"}
    assert members
    for name, member in members.items():
        counterpart = getattr(real, name)
        if inspect.isfunction(member) and member.__name__ == name:
            ours, (theirs, required) = parameters(member)[0], parameters(counterpart)
            assert ours == theirs[: max(len(ours), required)], name


def test_constants_are_the_libraries_own():
    types = {FLOAT32: CudaDataType.CUDA_R_32F, FLOAT64: CudaDataType.CUDA_R_64F, BFLOAT16: CudaDataType.CUDA_R_16BF}
    types |= {E4M3: CudaDataType.CUDA_R_8F_E4M3, E5M2: CudaDataType.CUDA_R_8F_E5M2}
    computed = {FLOAT32: cublas.ComputeType.COMPUTE_32F, FLOAT64: cublas.ComputeType.COMPUTE_64F}
    assert (types, computed) == (device.DATA_TYPES, device.COMPUTE_TYPES)
    assert (int(False), int(True)) == (cublas.Operation.N, cublas.Operation.T)
    assert cublas.GemmAlgo.DEFAULT == device.DEFAULT_ALGORITHM
    assert cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION == device.NO_REDUCED_PRECISION_REDUCTION
    assert cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES == device.MAX_DYNAMIC_SHARED_BYTES


@without_a_driver
def test_no_driver_is_one_friendly_line_and_imports_nothing_heavy():
    script = """
import sys
from rustingbrain.backends import BackendUnavailableError, get_backend
try:
    get_backend("cuda")
except BackendUnavailableError as error:
    print(error, [name for name in ("cupy", "nvmath", "triton") if name in sys.modules])
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert re.fullmatch(r"No usable GPU: no NVIDIA driver .*pip install .*\[cuda13\].* \[\]\n", printed.stdout)
    assert not printed.stderr


@without_a_driver
def test_cupys_own_error_becomes_the_friendly_one(monkeypatch):
    monkeypatch.setattr(device, "driver_version", lambda: 13000)
    with pytest.raises(BackendUnavailableError, match=r"did not start \(cudaErrorInsufficientDriver.*\[cuda13\]"):
        get_backend("cuda")


@pytest.mark.parametrize(("driver", "extra"), [(12080, "cuda12"), (13020, "cuda13")])
def test_the_advice_names_the_extra_that_suits_the_driver(monkeypatch, driver, extra):
    monkeypatch.setattr(device, "driver_version", lambda: driver)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(BackendUnavailableError, match=rf"pip install .*\[{extra}\]"):
        get_backend("cuda")


def test_a_card_that_is_not_there(simulate, monkeypatch):
    runtime = simulate().xp.cuda.runtime
    with pytest.raises(BackendUnavailableError, match="there is no card 7, as the driver shows 2"):
        get_backend("cuda:7")

    def hidden():
        raise runtime.CUDARuntimeError(100)

    monkeypatch.setattr(runtime, "getDeviceCount", hidden)
    with pytest.raises(BackendUnavailableError, match=r"shows 0\. Check nvidia-smi and CUDA_VISIBLE_DEVICES"):
        get_backend("cuda")


def test_a_cuda_12_driver_gets_cubins_from_a_cuda_12_assembler(monkeypatch):
    from triton.backends.nvidia.compiler import get_ptxas

    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", "")
    monkeypatch.delenv("TRITON_PTXAS_BLACKWELL_PATH")  # so that it is unset again afterwards
    compiler.suit_assembler_to(12080)
    assert all(get_ptxas(capability).version.startswith("12.") for capability in (80, 90, 120))


def test_no_other_file_imports_the_gpu_libraries():
    imports = re.compile(r"^\s*(import|from) (cupy|nvmath|cudnn|ctypes)\b", re.MULTILINE)
    files = [path.name for path in Path(device.__file__).parent.glob("*.py") if imports.search(path.read_text())]
    assert sorted(files) == ["device.py", "nccl.py"]


def test_peaks_are_given_for_whole_names_only():
    assert peak_flops("NVIDIA H100 80GB HBM3", BFLOAT16) == 989e12
    assert peak_flops("NVIDIA A100-SXM4-80GB", FLOAT32) == 19.5e12
    assert peak_flops("NVIDIA H100 80GB HBM3", FLOAT64) is None
    for name in ("NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA L40"):
        assert peak_flops(name, BFLOAT16) is None

"""Compiles what the backend launches to real cubins, with no GPU, and reads the result.

The variants are not listed by hand: workloads run on a simulated card that executes nothing and notes each one.
"""

import re
import subprocess
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

triton = pytest.importorskip("triton")
pytest.importorskip("cupy")

from rustingbrain.backends.cuda import compiler, device, flash, int8, tuned
from rustingbrain.backends.operands import BFLOAT16, FLOAT32, Heads, Sampling
from rustingbrain.diagnostics.cases import CASES
from rustingbrain.diagnostics.float8_cases import FLOAT8_CASES
from rustingbrain.diagnostics.parity import results
from rustingbrain.inference.decoder import Decoder
from rustingbrain.models.config import LmConfig
from rustingbrain.models.transformer import Transformer
from rustingbrain.training.optimizers import SGD, AdamW, Muon
from rustingbrain.training.trainer import Trainer

from .choosers import Each, Nth
from .simulated import libraries, programs
from .simulated.gpu import CARDS, INDEX, Gpu

ARCHITECTURES = [80, 86, 89, 90, 120]
DENSE = LmConfig(50257, 768, 1, 12, 4, 1408, qkv_bias=True, dropout=0.1)
MOE = LmConfig(256, 768, 1, 12, 4, n_experts=16, expert_d_ff=704)
QK_NORM = LmConfig(256, 1024, 2, 16, 8, 3072, head_dim=128, qk_norm=True)
SMALL_MOE = LmConfig(16384, 576, 1, 9, 3, n_experts=4, expert_d_ff=704, qk_norm=True, max_seq_len=512)


def train(backend, dtype, config, optimizer=None, moments="float32", precision=None):
    model = Transformer(
        config, backend, precision or dtype.name, weights=lambda name, shape: np.zeros(shape, np.float32)
    )
    trainer, ids = Trainer(model, optimizer, moments=moments), np.zeros((1, 512), int)
    for _ in range(2 if precision else 1):  # float8's first step only measures its scales
        trainer.step(ids, ids)
    trainer.evaluate(ids, ids)


def attend(backend, dtype, heads, packed=False):
    qkv, positions = backend.empty((512, heads.width), dtype), backend.empty((512,), np.int32)
    backend.rope(qkv, positions, backend.empty((512, heads.head_dim), FLOAT32), heads)
    reach = positions if packed else None
    y, lse = backend.attention(qkv, heads, 512, reach)
    backend.attention_backward(y, qkv, y, lse, heads, 512, reach)
    cache = backend.empty((1, 512, 2 * heads.kv_width), dtype)
    backend.store_kv(qkv, positions, cache, heads)
    backend.cached_attention(qkv[:1], positions[:1], cache, heads)


def generate(backend, dtype, config, quantize, sampling):
    model = Transformer(config, backend, dtype.name, weights=lambda _, shape: np.zeros(shape, dtype), quantize=quantize)
    decoder = Decoder(model, [[0] * 100], 512, sampling, np.arange(config.vocab_size))
    with suppress(ValueError):  # nothing runs, so the token that it reads back is whatever its memory held
        decoder.step([0], [99], [0.5])


def check(backend, dtype, cases=CASES):
    """What `rustingbrain check` launches, with its sizes of 1 and its primes."""
    for case in cases:
        results(case, backend, dtype.name)
        # Nothing runs, so an index that a case reads back is whatever its memory held. Fresh pages hold zeros.
        backend.xp.get_default_memory_pool().free_all_blocks()


WORKLOADS = {
    "dense": partial(train, config=DENSE, optimizer=AdamW()),
    "qk norm": partial(train, config=QK_NORM),
    "moe": partial(train, config=MOE, optimizer=SGD(momentum=0.9)),
    "muon": partial(train, config=DENSE, optimizer=Muon(), moments="bfloat16"),
    "moe top 1": partial(train, config=replace(MOE, experts_per_token=1), optimizer=SGD()),
    "generation": partial(generate, config=SMALL_MOE, quantize=None, sampling=Sampling(temperature=0)),
    "generation int8": partial(generate, config=SMALL_MOE, quantize="int8", sampling=Sampling(top_k=40, top_p=0.9)),
    **{f"head {size}": partial(attend, heads=Heads(12, 4, size)) for size in (16, 32, 48, 64, 128, 256)},
    **{f"head {size} window": partial(attend, heads=Heads(8, 8, size, 200)) for size in (64, 128)},
    **{f"head {size} packed": partial(attend, heads=Heads(12, 4, size), packed=True) for size in (64, 128)},
}


def launched(workload, capability, dtype, chooser):
    """Each variant that the workload launches, with the width in bytes of each argument that it is passed."""
    found = {}

    def note(gpu, variant, grid, values):
        found[variant] = [x.itemsize if isinstance(x, np.generic) else 8 for x in values]

    with pytest.MonkeyPatch.context() as patch:
        libraries.install(patch, Gpu(CARDS[capability], sparse=True))
        patch.setattr(programs, "launch", note)
        backend = tuned.CudaBackend(device.Device(INDEX))
        backend.tuner = chooser
        backend.verify = False
        with backend.active():
            workload(backend, dtype)
    assert found
    return found


def disassembly(built, tmp_path, option):
    (tmp_path / "kernel.cubin").write_bytes(built.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, option, tmp_path / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def inspect(variant, widths, capability, tmp_path, aligned):
    """`aligned` says that the shapes are a real model's, for which the code must also be fast."""
    built, constants = compiler.compile_variant(variant, capability), dict(variant.constants)
    ptx, where = built.asm["ptx"], f"{variant.kernel.__name__} {variant[1:]}"
    entry = ptx.split(".entry")[1].split(")")[0]
    assert entry.split("(")[0].strip() == built.metadata.name
    assert [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)] == widths, where
    assert built.metadata.shared <= CARDS[capability].shared_bytes, where
    assert built.metadata.num_warps == variant.warps and "tf32" not in ptx, where
    usage = disassembly(built, tmp_path, "--dump-resource-usage")
    registers, spilled = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    assert registers * 32 * variant.warps <= 1 << 16, where
    if not aligned:
        return
    if "M" not in constants:
        # For other chips the assembler at times spills a register or two by choice, to fit one more program.
        assert not (spilled and capability == 90), where
        if constants.get("BLOCK", 0) >= 256 or "SIZE" in constants:
            assert re.search(r"ld\.global\S*\.v[248]", ptx), f"no vector loads: {where}"
    elif variant.types[0].startswith("*bf16"):
        assert "mma" in ptx, f"no tensor cores: {where}"
        if (
            capability == 90
            and ("HEADS" not in constants or constants["HEADS"].head_dim in (64, 128))
            and variant.kernel not in (flash.cached, int8.few_rows)
        ):
            assert "wgmma.mma_async" in ptx and "mma.sync" not in ptx, f"no wgmma: {where}"
            assert "cp.async.cg" in ptx and re.search(r"cp\.async\.wait_group\s+[1-9]", ptx), f"no pipeline: {where}"
            assert not spilled, where


def compile_all(workload, capability, dtype, tmp_path, chooser, aligned=True):
    for variant, widths in launched(workload, capability, dtype, chooser).items():
        inspect(variant, widths, capability, tmp_path, aligned)


@pytest.mark.parametrize(
    ("workload", "capability", "dtype"),
    [
        ("dense", 90, BFLOAT16),
        ("muon", 90, BFLOAT16),
        ("moe", 90, BFLOAT16),
        ("head 128", 86, BFLOAT16),
        ("head 64", 120, FLOAT32),
    ],
    ids=str,
)
def test_a_sample_compiles(workload, capability, dtype, tmp_path):
    compile_all(WORKLOADS[workload], capability, dtype, tmp_path, Nth(0))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("capability", ARCHITECTURES, ids="sm_{}".format)
def test_every_candidate_compiles(workload, capability, dtype, tmp_path):
    compile_all(WORKLOADS[workload], capability, dtype, tmp_path, Each())


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("capability", [86, 90], ids="sm_{}".format)
def test_odd_sizes_compile(capability, dtype, tmp_path):
    compile_all(check, capability, dtype, tmp_path, Nth(0), aligned=False)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "config", [replace(DENSE, n_layers=2, vocab_size=256, dropout=0), QK_NORM], ids=["bias", "norm"]
)
@pytest.mark.parametrize("capability", [89, 90, 120], ids="sm_{}".format)
def test_float8_compiles(capability, config, tmp_path):
    found = launched(partial(train, config=config, precision="float8"), capability, BFLOAT16, Nth(0))
    for variant, widths in found.items():
        inspect(variant, widths, capability, tmp_path, aligned=True)
        if "float8" in variant.kernel.__name__:
            ptx = compiler.compile_variant(variant, capability).asm["ptx"]
            assert "cvt.rn.satfinite" in ptx and "st.global.b8" not in ptx, variant.kernel.__name__
    assert len({variant.kernel for variant in found if "float8" in variant.kernel.__name__}) == 5


@pytest.mark.kernels
@pytest.mark.parametrize("capability", [89, 90, 120], ids="sm_{}".format)
def test_float8s_odd_sizes_compile(capability, tmp_path):
    workload = partial(check, cases=FLOAT8_CASES)
    compile_all(workload, capability, BFLOAT16, tmp_path, Nth(0), aligned=False)

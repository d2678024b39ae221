"""Sharding and 16-bit state: peak memory, the loss, and speed beside FSDP2. This file is also what mpiexec runs."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import mean, median

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.diagnostics.workloads import SHAPES
from rustingbrain.models.presets import PRESETS
from rustingbrain.runs import execute

from .conversations import conversations
from .worker import peak_resident_mib

MEMORY_CASES = {
    "float32": (1, 21, {}),
    "float32, sharded": (4, 21, dict(state="float32", shard=True)),
    "16-bit": (1, 21, dict(state="bfloat16")),
    "16-bit, sharded": (4, 21, dict(state="bfloat16", shard=True)),
    "16-bit, 2B": (1, 43, dict(state="bfloat16")),
}
"""Processes, layers of the preset `large`, and settings."""
ROUNDS, DELAY = 5, 0.002


def launch(n, function, *arguments):
    command = [Path(sys.executable).with_name("mpiexec"), "-n", n, sys.executable, "-m", "bench.test_large", function]
    return json.loads(subprocess.check_output([*map(str, command), *map(str, arguments)]))


def peak_memory(world, case, out):
    """Of two steps, a validation, a checkpoint and the saved model."""
    (_, n_layers, settings), plans, plan_memory = MEMORY_CASES[case], [], execute.plan_memory
    execute.plan_memory = lambda *arguments: plans.append(plan_memory(*arguments)) or plans[-1]
    config, threads = replace(PRESETS["large"].config, n_layers=n_layers), world.placement("cpu")[1]
    lm, ids = rb.TransformerLm(config, "cpu", threads=threads, lazy=True), np.arange(1300) % 7
    shape = dict(batch_size=4, micro_batch_size=1, seq_len=16, optimizer="adamw", lr=1e-5, val_every=2, progress=False)
    history = lm.fit(ids, 2, out=out, **shape, **settings)
    assert history.val_loss < history.losses[0]
    return lm.n_parameters, plans[0].peak / 2**20, max(world.gather_all(peak_resident_mib()))


@pytest.mark.parametrize("case", MEMORY_CASES)
def test_large_memory(benchmark, record, tmp_path, case):
    n = MEMORY_CASES[case][0]
    parameters, planned, measured = benchmark.pedantic(launch, [n, "peak_memory", case, tmp_path / "run"])
    shutil.rmtree(tmp_path / "run")
    figures = {"planned": planned, "measured": measured, "bytes a parameter": measured * 2**20 / parameters}
    record("peak memory of a process, MiB", run=case, processes=n, parameters=parameters, **figures)


def final_loss(world, text, optimizer, state, micro_batch_size, seed):
    settings = dict(batch_size=32, seq_len=64, optimizer=optimizer, state=state, seed=int(seed), threads=1)
    return rb.train(
        text, steps=300, micro_batch_size=int(micro_batch_size), progress=False, **settings
    ).history.val_loss


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_loss_with_16_bit_state(benchmark, record, request, optimizer):
    if not (text := request.config.getoption("shakespeare")):
        pytest.skip("it needs --shakespeare")
    ways = {"float32": ("float32", 32), "16-bit": ("bfloat16", 32), "16-bit, 32 micro-batches": ("bfloat16", 1)}
    runs = [(*way, seed) for way in ways.values() for seed in range(3)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        losses = benchmark.pedantic(
            lambda: list(pool.map(lambda x: launch(1, "final_loss", text, optimizer, *x), runs))
        )
    means = {name: f"{mean(losses[3 * i : 3 * i + 3]):.4f}" for i, name in enumerate(ways)}
    record("validation loss, mean of three seeds", optimizer=optimizer, **means)


def test_lora_on_int8(benchmark, record):
    def tune(quantize):
        model, examples = "HuggingFaceTB/SmolLM2-135M-Instruct", conversations(160)
        return rb.finetune(model, examples, epochs=1, quantize=quantize, val_fraction=0.1, progress=False).history

    for base, history in zip(("as stored", "int8"), (tune(None), benchmark.pedantic(tune, ["int8"])), strict=True):
        losses = {"before": f"{history.val_loss_before:.3f}", "after": f"{history.val_loss:.3f}"}
        record("LoRA: validation loss", base=base, **losses, **{"tokens/s": history.tokens_per_second})


def fsdp2_steps(world, config):
    import torch
    from torch.distributed.fsdp import fully_shard

    from . import peer

    torch.set_num_threads(1)
    address = "tcp://127.0.0.1:29517"
    torch.distributed.init_process_group("gloo", address, rank=world.rank, world_size=world.size)
    mesh, steps = torch.distributed.device_mesh.init_device_mesh("cpu", (world.size,)), {}
    for mode in ("eager", "compiled"):
        model = peer.Lm(config)
        for layer in model.layers:
            if mode == "compiled":
                layer.compile(dynamic=False)
            fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

        def step(*batch, model=model, optimizer=optimizer):
            model(*(torch.from_numpy(x).chunk(world.size)[world.rank] for x in batch))[0].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        steps[f"FSDP2 {mode}"] = step
    return steps


def by_turns(world, steps, batch):
    """The median seconds of each."""
    times = {name: [] for name in steps}
    for _ in range(1 + ROUNDS):
        for name, step in steps.items():
            world.barrier()
            start = time.perf_counter()
            step(*batch)
            times[name].append(time.perf_counter() - start)
    return {name: median(each[1:]) for name, each in times.items()}


def trainer_of(world, shard):
    lm = rb.TransformerLm(SHAPES["small"].config, "cpu", "float32", threads=1)
    return rb.Trainer(lm, rb.AdamW(1e-4), world=world, shard=shard)


def speeds(world):
    workload, steps = (
        SHAPES["small"],
        {"unsharded": trainer_of(world, False).step, "sharded": trainer_of(world, True).step},
    )
    times = by_turns(world, steps | fsdp2_steps(world, workload.config), workload.batch(0))
    return {name: workload.tokens / seconds for name, seconds in times.items()}


def test_sharded_speed(benchmark, record):
    found = benchmark.pedantic(launch, [2, "speeds"])
    record(
        "two processes, tokens/s", **found, ratio=found["sharded"] / max(found["FSDP2 eager"], found["FSDP2 compiled"])
    )


def exposed_delay(world, shard):
    """The milliseconds that a step's exchanges are delayed by in all, and by how many that slows the step."""
    trainer, batch = trainer_of(world, shard == "True"), SHAPES["small"].batch(0)
    link, delays, delayed = trainer._link, [], 0.0

    def slowed(exchange):
        def run(arrays):
            nonlocal delayed
            time.sleep(delays[-1])
            delayed += delays[-1]
            exchange(arrays)

        return run

    def stepping(delay):
        return lambda *batch: (delays.append(delay), trainer.step(*batch))

    for name in ("sum_for_all", "sum_for_owners", "copy_from_owners"):
        setattr(link, name, slowed(getattr(link, name)))
    steps = {"plain": stepping(0), "delayed": stepping(DELAY)}
    extra = [by_turns(world, steps, batch) for _ in range(3)]
    return 1000 * delayed / (3 * (1 + ROUNDS)), 1000 * median(each["delayed"] - each["plain"] for each in extra)


@pytest.mark.parametrize("shard", [False, True])
def test_overlap(benchmark, record, shard):
    added, exposed = benchmark.pedantic(launch, [2, "exposed_delay", shard])
    record(
        "2 ms more for each exchange, ms a step", sharded=shard, added=added, slower=exposed, hidden=1 - exposed / added
    )


if __name__ == "__main__":
    launched = rb.World.launched()
    result = globals()[sys.argv[1]](launched, *sys.argv[2:])
    if launched.rank == 0:
        print(json.dumps(result))

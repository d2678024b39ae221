"""Two single-threaded processes beside one, on the same batches and by turns. This file is also what mpiexec runs."""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import pytest

import rustingbrain as rb
from rustingbrain.diagnostics.workloads import SHAPES

STEPS_A_TURN = {"tiny": 8, "small": 1, "moe": 1}
ROUNDS = 7


def measure(name, optimizer):
    from mpi4py import MPI

    world, workload = rb.World.launched(), SHAPES[name]
    batches = [workload.batch(step) for step in range(STEPS_A_TURN[name])]
    alone, together = (
        rb.Trainer(rb.TransformerLm(workload.config, "cpu", threads=1), getattr(rb, optimizer)(1e-4), world=its_world)
        for its_world in (None, world)
    )

    def speed(trainer):
        start = time.perf_counter()
        for batch in batches:
            trainer.step(*batch)
        return len(batches) * workload.tokens / (time.perf_counter() - start)

    speeds = []
    for _ in range(1 + ROUNDS):
        one = speed(alone) if world.rank == 0 else 0
        waiting = MPI.COMM_WORLD.Ibarrier()
        while not waiting.Test():  # a plain barrier would spin beside the process that is being timed
            time.sleep(0.002)
        world.barrier()
        speeds.append((one, speed(together)))
    if world.rank == 0:
        print(json.dumps([median(each) for each in zip(*speeds[1:], strict=True)]))


@pytest.mark.parametrize("optimizer", ["AdamW", "Muon"])
@pytest.mark.parametrize("name", STEPS_A_TURN)
def test_two_processes(benchmark, record, name, optimizer):
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, __file__, name, optimizer]
    one, two = json.loads(benchmark.pedantic(subprocess.check_output, [command]))
    record("processes, tokens/s", shape=name, optimizer=optimizer, one=one, two=two, ratio=two / one)


if __name__ == "__main__":
    measure(*sys.argv[1:])

"""The GPU tests, training beside PyTorch and generation beside `transformers`, as tables and a JSON file.

Every part has its own process and a time limit, and the file is rewritten after each, so a crash hides nothing else.
Compilers and tests run side by side, and nothing is timed until they have ended.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

import rustingbrain as rb
from rustingbrain.backends.operands import BFLOAT16
from rustingbrain.diagnostics import machine

from . import gpu_tables, race, writers
from .worker import CAPTURED, OURS, OURS_FLOAT8, Worker, WorkerError
from .workloads import GPU_ROWS, SMALL_BATCH_TOKENS, toy

FIRST_ROWS = ("base-4x1024", "base-32x1024", "moe-16x1024")
"""The most telling. Their table is printed before anything else starts."""
PARTS = ("tests", *GPU_ROWS, "race", *writers.TASKS)


def our_modes(name):
    workload = GPU_ROWS[name]
    large_and_dense = workload.tokens > SMALL_BATCH_TOKENS and not workload.config.n_experts
    return [OURS, OURS_FLOAT8] if large_and_dense else [OURS]


def peer_modes(name):
    """A list for each process. A capture comes last, since a failed one can ruin its process.

    "reduce-overhead" holds a step's memory from its first call on, so it runs only where launches matter.
    """
    workload = GPU_ROWS[name]
    launches_matter = workload.tokens <= SMALL_BATCH_TOKENS or workload.config.n_experts
    return [["compiled", "eager", CAPTURED], *([["reduce-overhead"]] if launches_matter else [])]


def rate(tokens, times):
    return {"tokens_per_second": tokens / median(times), "spread": (max(times) - min(times)) / median(times)}


class Report:
    def __init__(self, options):
        self.options = options
        self.start = time.monotonic()
        self.device = "cpu" if options.rehearse else "cuda"
        self.data = {"rehearsal": options.rehearse, "hardware": machine.hardware(), "versions": machine.versions()}
        self.data |= {"rows": {}, "race": {}, "generation": {}}

    def left(self):
        return max(0.0, self.start + 60 * self.options.minutes - time.monotonic())

    def call(self, worker, *arguments):
        return worker.call(*arguments, timeout=self.left())

    def save(self, what):
        aside = self.options.out.with_suffix(".partial")
        aside.parent.mkdir(parents=True, exist_ok=True)
        aside.write_text(json.dumps(self.data, indent=2) + "\n")
        aside.replace(self.options.out)
        print(f"{time.monotonic() - self.start:4.0f} s  {what}", file=sys.stderr)

    def run_tests(self):
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "-n", str(min(os.cpu_count(), 8))]
        try:
            done = subprocess.run(
                [*command, "tests/cuda"],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=self.left() / 2,
            )
            self.data["tests"] = {"passed": done.returncode == 0, "output": done.stdout[-60000:].splitlines()}
        except subprocess.TimeoutExpired:
            self.data["tests"] = {"passed": False, "output": ["out of time"]}
        self.save(f"tests: {self.data['tests']['output'][-1]}")

    def measure_rows(self, names, with_tests):
        rows = {name: toy(GPU_ROWS[name]) if self.options.rehearse else GPU_ROWS[name] for name in names}

        def compiled(name, mode):
            """A worker that has compiled the mode. What fails here fails again in its row, and is reported there."""
            worker = Worker()
            with suppress(WorkerError):
                self.call(worker, "compile", rows[name], mode, self.device)
            return worker

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [] if self.options.no_peers else [(name, modes) for name in rows for modes in peer_modes(name)]
            peers = [(name, modes, pool.submit(compiled, name, modes[0])) for name, modes in jobs]
            tests = [pool.submit(self.run_tests)] if with_tests else []
            ours = [pool.submit(compiled, name, mode) for name in rows for mode in our_modes(name)]
            for future in ours:  # our kernels load quickly from their cache on disk
                future.result().close()
            for future in tests:
                future.result()
        self.save("compiled")

        for name, workload in rows.items():
            with Worker() as worker:
                self.measure(worker, name, workload, our_modes(name))
            for modes, future in [(modes, future) for theirs, modes, future in peers if theirs == name]:
                with future.result() as worker:
                    self.measure(worker, name, workload, modes)

    def measure(self, worker, name, workload, modes):
        row = self.data["rows"].setdefault(name, {})
        for mode in modes:
            try:
                first = self.call(worker, "open", workload, mode, self.device, "bfloat16")
                # A step of many micro-batches takes seconds and is steady from the start.
                warm_up, rounds = (1, 1) if workload.micro_batch_size else (3, 3)
                self.call(worker, "time", 0, warm_up)
                times = self.call(worker, "time", 0.01 if self.options.rehearse else 0.3, rounds)
                row[mode] = rate(workload.tokens, times) | {"first_step_seconds": first} | self.call(worker, "facts")
                if self.device == "cuda" and mode in (OURS, OURS_FLOAT8, CAPTURED) and not workload.micro_batch_size:
                    row[mode]["kernel_ms"] = self.call(worker, "time_by_kernel")
            except WorkerError as error:
                row[mode] = {"error": str(error)}
            self.save(f"{name}: {mode}")

    def measure_race(self):
        scale = 0.01 if self.options.rehearse else 1
        for mode in [OURS] if self.options.no_peers else [OURS, CAPTURED]:
            with Worker(race.Racer) as worker:
                try:
                    self.data["race"][mode] = self.call(worker, "run", self.options.text, mode, self.device, scale)
                except WorkerError as error:
                    self.data["race"][mode] = {"error": str(error)}
            self.save(f"race: {mode}")

    def measure_generation(self, tasks):
        tiny = replace(writers.SMOLLM2, vocab_size=256, d_model=36, n_layers=1, d_ff=32)
        with tempfile.TemporaryDirectory() as folder:
            writers.save_random_model(folder, tiny if self.options.rehearse else writers.SMOLLM2)
            for mode in gpu_tables.WRITERS[: 2 if self.options.no_peers else None]:
                with Worker(writers.Writer) as worker:
                    self.measure_writer(worker, folder, mode, tasks)

    def measure_writer(self, worker, folder, mode, tasks):
        opened = False
        for name, task in tasks.items():
            row = self.data["generation"].setdefault(name, {})
            try:
                if not opened:
                    self.call(worker, "open", folder, mode, self.device)
                    opened = True
                # PyTorch compiles in the first call, and records its graphs in the second.
                row[mode] = rate(task.tokens, self.call(worker, "time", task, 5)[2:])
            except WorkerError as error:
                row[mode] = {"error": str(error)}
            self.save(f"{name}: {mode}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help=f"comma-separated, of: {', '.join(PARTS)}")
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare, without which there is no race")
    parser.add_argument("--no-peers", action="store_true", help="time rustingbrain alone")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes on the CPU; the figures mean nothing")
    parser.add_argument("--minutes", type=float, default=20, help="what is not done by then is reported as such")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-report.json"))
    options = parser.parse_args()
    chosen = options.only.replace(",", " ").split() or PARTS
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no row {min(unknown)}; there are {', '.join(PARTS)}")

    report = Report(options)
    try:
        backend = rb.get_backend(report.device)
    except rb.BackendUnavailableError as error:
        sys.exit(f"{error} To rehearse on the CPU: make gpu-report REHEARSE=1")
    report.data |= {"device": backend.describe(), "datasheet_flops": backend.datasheet_flops(BFLOAT16)}
    rows = [name for name in chosen if name in GPU_ROWS]
    if not options.only:
        report.measure_rows(FIRST_ROWS, with_tests=False)
        print(*gpu_tables.lines(report.data), "", sep="\n", flush=True)
        rows = [name for name in rows if name not in FIRST_ROWS]
    report.measure_rows(rows, with_tests="tests" in chosen)
    if "race" in chosen and options.text:
        report.measure_race()
    if tasks := {name: task for name, task in writers.TASKS.items() if name in chosen}:
        report.measure_generation(tasks)

    print(*gpu_tables.lines(report.data), f"Saved to {options.out}", sep="\n")
    passed = report.data.get("tests", {"passed": True})["passed"]
    sys.exit(0 if passed and not gpu_tables.failures(report.data) else 1)


if __name__ == "__main__":
    main()

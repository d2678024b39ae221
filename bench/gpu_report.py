"""The GPU tests, the training step beside PyTorch and generation beside `transformers`, as tables and a JSON file.

Every part has its own process and a time limit, and the file is rewritten after each, so a crash hides nothing else.
"""

import argparse
import json
import math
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

from . import writers
from .worker import OURS, Worker, WorkerError
from .workloads import GPU_ROWS, toy

PYTORCH_MODES = ("eager", "compiled", "reduce-overhead")
CAPTURED = "captured"
"""Reported beside them, and last, since a failed capture can ruin its process."""
WRITERS = (writers.BFLOAT16, writers.INT8, writers.EAGER, writers.COMPILED)
PARTS = ("tests", *GPU_ROWS, *writers.TASKS)
SMALL_BATCH_TOKENS = 4096
TEST_SHARE, COMPILE_SHARE = 0.2, 0.3
"""Of the time limit; the rest is for the rows."""


class Report:
    def __init__(self, options):
        self.options, self.start = options, time.monotonic()
        self.device = "cpu" if options.rehearse else "cuda"
        self.data = {
            "rehearsal": options.rehearse,
            "hardware": machine.hardware(),
            "versions": machine.versions(),
            "rows": {},
            "generation": {},
        }
        self.model_folder = tempfile.TemporaryDirectory()

    def left(self, share=1.0):
        return max(0.0, self.start + 60 * self.options.minutes * share - time.monotonic())

    def save(self, what):
        aside = self.options.out.with_suffix(".partial")
        aside.parent.mkdir(parents=True, exist_ok=True)
        aside.write_text(json.dumps(self.data, indent=2) + "\n")
        aside.replace(self.options.out)
        print(f"{time.monotonic() - self.start:4.0f} s  {what}", file=sys.stderr)

    def run_tests(self):
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "-n", str(min(os.cpu_count(), 12))]
        try:
            done = subprocess.run(
                [*command, "tests/cuda"],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=self.left(TEST_SHARE),
            )
            self.data["tests"] = {"passed": done.returncode == 0, "output": done.stdout[-20000:].splitlines()}
        except subprocess.TimeoutExpired:
            self.data["tests"] = {"passed": False, "output": ["out of time"]}
        self.save(f"tests: {self.data['tests']['output'][-1]}")

    def compile_peers(self, rows, tasks):
        """Fills PyTorch's cache on disk. What fails here fails again in its row, and is reported there."""

        def compile_one(job):
            with Worker() as worker, suppress(WorkerError):
                worker.call("compile", *job, self.device, timeout=self.left(TEST_SHARE + COMPILE_SHARE))

        def compile_writer(task):
            with Worker(writers.Writer) as worker, suppress(WorkerError):
                worker.call("open", self.model_folder.name, writers.COMPILED, self.device, timeout=self.left())
                worker.call("time", task, timeout=self.left(TEST_SHARE + COMPILE_SHARE))

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            pool.map(compile_writer, [task for task in tasks.values() if task.new > 1])
            list(pool.map(compile_one, [(workload, mode) for mode in PYTORCH_MODES[1:] for workload in rows.values()]))
        self.save("peers compiled")

    def measure(self, name, workload, modes):
        worker, row = Worker(), self.data["rows"].setdefault(name, {})
        for mode in modes:
            try:
                first = worker.call("open", workload, mode, self.device, "bfloat16", timeout=self.left())
                # A step of many micro-batches takes seconds and is steady from the start.
                warm_up, rounds = (int(mode == OURS), 1) if workload.micro_batch_size else (3, 3)
                worker.call("time", 0, warm_up, timeout=self.left())
                times = worker.call("time", 0.01 if self.options.rehearse else 0.3, rounds, timeout=self.left())
                row[mode] = {
                    "tokens_per_second": workload.tokens / median(times),
                    "spread": (max(times) - min(times)) / median(times),
                    "first_step_seconds": first,
                    **worker.call("facts", timeout=self.left()),
                }
            except WorkerError as error:
                row[mode] = {"error": str(error)}
                worker.close()
                worker = Worker()
            self.save(f"{name}: {mode}")
        worker.close()

    def measure_generation(self, mode, tasks):
        opened = False
        with Worker(writers.Writer) as worker:
            for name, task in tasks.items():
                row = self.data["generation"].setdefault(name, {})
                try:
                    if not opened:
                        worker.call("open", self.model_folder.name, mode, self.device, timeout=self.left())
                        opened = True
                    # PyTorch compiles in the first call, and records its graphs in the second.
                    times = worker.call("time", task, 5, timeout=self.left())[2:]
                    spread = (max(times) - min(times)) / median(times)
                    row[mode] = {"tokens_per_second": task.tokens / median(times), "spread": spread}
                except WorkerError as error:
                    row[mode] = {"error": str(error)}
                self.save(f"{name}: {mode}")


def failures(rows):
    return [
        f"{name}, {mode}: {result['error'].splitlines()[-1]}"
        for name, row in rows.items()
        for mode, result in row.items()
        if "error" in result
    ]


def generation_table(rows):
    lines = [["tokens/s", *WRITERS, "bfloat16 x fastest mode (target 2)"], ["---"] * (len(WRITERS) + 2)]
    for name, row in rows.items():
        speeds = [row[mode].get("tokens_per_second", math.nan) for mode in WRITERS]
        ratio = speeds[0] / (math.nan if math.isnan(sum(speeds[2:])) else max(speeds[2:]))
        lines.append([name, *(cell.replace("nan", "-") for cell in (*(f"{x:,.0f}" for x in speeds), f"{ratio:.2f}"))])
    return ["", *(f"| {' | '.join(line)} |" for line in lines)] if rows else []


def table(data, rows):
    modes, ratios = (OURS, *PYTORCH_MODES, CAPTURED), []
    lines = [["tokens/s", *modes, "x fastest mode", "x captured", "x its memory", "of datasheet"]]
    lines.append(["---"] * len(lines[0]))
    for name, row in data["rows"].items():
        speeds = {mode: row[mode].get("tokens_per_second", math.nan) for mode in modes}
        ours, best = row[OURS], max(PYTORCH_MODES, key=lambda mode: row[mode].get("tokens_per_second", 0))
        figures = [
            speeds[OURS] / speeds[best],
            speeds[OURS] / speeds[CAPTURED],
            ours.get("peak_mib", math.nan) / row[best].get("peak_mib", math.nan),
            speeds[OURS] * rows[name].flops_per_token / (data["datasheet_flops"] or math.nan),
        ]
        cells = [f"{speed:,.0f}" for speed in speeds.values()] + [f"{figure:.2f}" for figure in figures]
        lines.append([name, *(cell.replace("nan", "-") for cell in cells)])
        if GPU_ROWS[name].tokens <= SMALL_BATCH_TOKENS:
            ratios.append(figures[0])
    text = [f"| {' | '.join(line)} |" for line in lines]
    if ratios:
        text.append(f"Geometric mean of {len(ratios)} small batches: {math.prod(ratios) ** (1 / len(ratios)):.2f}x")
    errors = failures(data["rows"] | data["generation"])
    return text + generation_table(data["generation"]) + errors, not errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help=f"comma-separated, of: {', '.join(PARTS)}")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes on the CPU; the figures mean nothing")
    parser.add_argument("--minutes", type=float, default=7.5, help="what is not done by then is reported as such")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-report.json"))
    options = parser.parse_args()
    chosen = options.only.replace(",", " ").split() or PARTS
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no row {min(unknown)}; there are {', '.join(PARTS)}")
    rows = {name: toy(GPU_ROWS[name]) if options.rehearse else GPU_ROWS[name] for name in chosen if name in GPU_ROWS}
    tasks = {name: task for name, task in writers.TASKS.items() if name in chosen}

    report = Report(options)
    try:
        backend = rb.get_backend(report.device)
    except rb.BackendUnavailableError as error:
        sys.exit(f"{error} To rehearse on the CPU: make gpu-report REHEARSE=1")
    report.data |= {"device": backend.describe(), "datasheet_flops": backend.datasheet_flops(BFLOAT16)}
    if "tests" in chosen:
        report.run_tests()
    if tasks:
        tiny = replace(writers.SMOLLM2, vocab_size=256, d_model=36, n_layers=1, d_ff=32)
        writers.save_random_model(report.model_folder.name, tiny if options.rehearse else writers.SMOLLM2)
    report.compile_peers(rows, tasks)
    for name, workload in rows.items():
        report.measure(name, workload, [OURS])
        report.measure(name, workload, [*PYTORCH_MODES, CAPTURED])
    for mode in WRITERS if tasks else ():
        report.measure_generation(mode, tasks)

    lines, complete = table(report.data, rows)
    tests = report.data.get("tests", {"passed": True, "output": ["not run"]})
    title = "A REHEARSAL at toy sizes, not a GPU result: " * options.rehearse + report.data["device"]
    print(title, f"GPU tests: {tests['output'][-1]}", *lines, f"Saved to {options.out}", sep="\n")
    sys.exit(0 if complete and tests["passed"] else 1)


if __name__ == "__main__":
    main()

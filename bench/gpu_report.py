"""The GPU tests, then the training step beside PyTorch's modes, as one table and one JSON file.

Every part has its own process and a time limit, and the file is rewritten after each, so a crash hides nothing else.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

import rustingbrain as rb
from rustingbrain.backends.operands import BFLOAT16
from rustingbrain.diagnostics import machine

from .worker import OURS, Worker, WorkerError
from .workloads import GPU_ROWS, toy

PYTORCH_MODES = ("eager", "compiled", "reduce-overhead")
CAPTURED = "captured"
"""Reported beside them, and last, since a failed capture can ruin its process."""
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
        }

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

    def compile_peers(self, rows):
        """Fills PyTorch's cache on disk. What fails here fails again in its row, and is reported there."""

        def compile_one(job):
            with Worker() as worker, suppress(WorkerError):
                worker.call("compile", *job, self.device, timeout=self.left(TEST_SHARE + COMPILE_SHARE))

        with ThreadPoolExecutor(os.cpu_count()) as pool:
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


def table(data, rows):
    modes, ratios, errors = (OURS, *PYTORCH_MODES, CAPTURED), [], []
    lines = [["tokens/s", *modes, "x fastest mode", "x captured", "x its memory", "of datasheet"]]
    lines.append(["---"] * len(lines[0]))
    for name, row in data["rows"].items():
        errors += [f"{name}, {mode}: {row[mode]['error'].splitlines()[-1]}" for mode in row if "error" in row[mode]]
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
    return text + errors, not errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help=f"comma-separated, of: tests, {', '.join(GPU_ROWS)}")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes on the CPU; the figures mean nothing")
    parser.add_argument("--minutes", type=float, default=7.5, help="what is not done by then is reported as such")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-report.json"))
    options = parser.parse_args()
    chosen = options.only.replace(",", " ").split() or ["tests", *GPU_ROWS]
    if unknown := set(chosen) - {"tests", *GPU_ROWS}:
        parser.error(f"there is no row {min(unknown)}; there are tests, {', '.join(GPU_ROWS)}")
    rows = {name: toy(GPU_ROWS[name]) if options.rehearse else GPU_ROWS[name] for name in chosen if name != "tests"}

    report = Report(options)
    try:
        backend = rb.get_backend(report.device)
    except rb.BackendUnavailableError as error:
        sys.exit(f"{error} To rehearse on the CPU: make gpu-report REHEARSE=1")
    report.data |= {"device": backend.describe(), "datasheet_flops": backend.datasheet_flops(BFLOAT16)}
    if "tests" in chosen:
        report.run_tests()
    report.compile_peers(rows)
    for name, workload in rows.items():
        report.measure(name, workload, [OURS])
        report.measure(name, workload, [*PYTORCH_MODES, CAPTURED])

    lines, complete = table(report.data, rows)
    tests = report.data.get("tests", {"passed": True, "output": ["not run"]})
    title = "A REHEARSAL at toy sizes, not a GPU result: " * options.rehearse + report.data["device"]
    print(title, f"GPU tests: {tests['output'][-1]}", *lines, f"Saved to {options.out}", sep="\n")
    sys.exit(0 if complete and tests["passed"] else 1)


if __name__ == "__main__":
    main()

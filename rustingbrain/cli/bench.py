"""The benchmark command."""

import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import rustingbrain as rb

from ..runs.settings import STEP_SETTINGS
from .options import Json, Threads
from .output import print_json, print_text
from .settings import given_flags, with_settings

BAR_WIDTH = 24
FORMULAS = """\
Share of the ceiling, training: tokens/s x (6 x active weights + 6 x layers x seq x attention width) / product FLOP/s.
Fitting a Network: likewise, with rows for tokens. Generation: tokens/s x bytes of active weights / copy bytes/s.
A kernel's floor is the longer of its FLOP at the product ceiling and its bytes at the copy ceiling."""


@with_settings(STEP_SETTINGS)
def bench(
    files: Annotated[list[Path] | None, Argument(help="With --compare: files that --json wrote.")] = None,
    compare: Annotated[bool, Option("--compare", help="Line up saved results instead of measuring.")] = False,
    chart: Annotated[Path | None, Option(help="With --compare: also draw a .png, .svg or .pdf.")] = None,
    profile: Annotated[bool, Option("--profile", help="Say where every training step's time goes.")] = False,
    backend: Annotated[str | None, Option(help="Only this one. [default: all that this machine has]")] = None,
    precision: Annotated[str | None, Option(help="Beside float32. [default: the backend's fastest]")] = None,
    threads: Threads = None,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Measure this machine on a fixed suite, in about two minutes. With flags of train, time that step alone."""
    if compare:
        comparison = rb.compare_benchmarks(files or [])
        if chart:
            rb.plots.benchmarks(comparison).savefig(chart)
        (print_json if as_json else _print_comparison)(comparison)
    elif files or chart:
        raise ValueError("Files and --chart go with --compare. To save results, use: rustingbrain bench --json > FILE")
    else:
        say = partial(print, file=sys.stderr, flush=True)
        report = rb.bench(backend, precision, threads=threads, profile=profile, report=say, **given_flags(settings))
        (print_json if as_json else _print_report)(report)
        if report.get("interrupted"):
            raise Exit(128 + signal.SIGINT)


def _print_table(*rows: Sequence[str]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        print_text("  ".join(["", first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _print_report(report: dict[str, Any]) -> None:
    print_text(f"Suite version {report['suite_version']} on {report['hardware']['processor']}")
    for result in report["results"]:
        print_text(f"\n{result['backend']} {result['precision']}: {result['kernel_path']}")
        flops, bandwidth = result["product_flops"] / 1e9, result["copy_bytes_per_second"] / 1e9
        print_text(f"Ceilings: large product {flops:,.0f} GFLOP/s, copy {bandwidth:,.0f} GB/s")
        rows = [row for row in result["rows"] if "error" not in row]
        _print_table(
            ["", "tokens/s", "spread", "of ceiling", "peak MiB", "of datasheet" if result["datasheet_flops"] else ""],
            *(
                [
                    f"{row['task']} {row['workload']}",
                    f"{row['tokens_per_second']:,.0f}",
                    _percent(row["spread"]),
                    _percent(row["share_of_ceiling"]),
                    f"{row['peak_bytes'] / 2**20:,.0f}",
                    _percent(row.get("share_of_datasheet")),
                ]
                for row in rows
            ),
        )
        for row in result["rows"]:
            if "error" in row:
                print_text(f"  {row['task']} {row['workload']}: {row['error']}")
            elif "kernels" in row:
                _print_profile(row)
    print_text(f"\n{FORMULAS}")


def _print_profile(row: dict[str, Any]) -> None:
    step, rest = row["seconds"], row["seconds"] - sum(entry["seconds"] for entry in row["kernels"])
    print_text("")
    _print_table(
        [f"a step of {row['workload']}", "calls", "ms", "of step", "floor ms", "x floor"],
        *(
            [
                entry["kernel"],
                str(entry["calls"]),
                f"{entry['seconds'] * 1e3:.2f}",
                _percent(entry["seconds"] / step),
                f"{entry['floor_seconds'] * 1e3:.2f}",
                f"{entry['seconds'] / entry['floor_seconds']:.1f}",
            ]
            for entry in row["kernels"]
        ),
        ["cold caches and the host", "", f"{rest * 1e3:.2f}", _percent(rest / step), "", ""],
    )


def _print_comparison(comparison: dict[str, dict[str, float]]) -> None:
    rows = [["", "tokens/s", "of fastest", ""]]
    for workload, speeds in comparison.items():
        rows.append([workload, "", "", ""])
        for label, speed in speeds.items():
            share = speed / max(speeds.values())
            rows.append(
                [f"  {label}", f"{speed:,.0f}", _percent(share), ("#" * round(share * BAR_WIDTH)).ljust(BAR_WIDTH)]
            )
    _print_table(*rows)

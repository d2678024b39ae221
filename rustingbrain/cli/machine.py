"""The commands about this machine."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

import rustingbrain as rb

from .options import Backend, Json
from .output import print_json, print_text


def info(as_json: Json = False) -> None:
    """Show the hardware, the backends, and why one is unavailable."""
    report = rb.info()
    if as_json:
        print_json(report)
        return
    hardware = report["hardware"]
    memory = f", {hardware['memory_gib']} GiB" if hardware["memory_gib"] else ""
    print_text(f"{hardware['processor']}, {hardware['cores']} cores{memory}, {hardware['system']}")
    print_text(", ".join(f"{name} {version}" for name, version in report["versions"].items()) + "\n")
    for name, backend in report["backends"].items():
        if backend["available"]:
            status = "auto" if name == report["auto"] else "yes"
            detail = f"{backend['description']}; auto precision {backend['auto_precision']}"
        else:
            status = "no"
            detail = backend["reason"]
        print_text(f"{name:6} {status:5} {detail}")


def check(
    backend: Backend = "auto",
    precision: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float8. [default: all that the backend has]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare every kernel with the portable float64 one, on this machine."""
    device = rb.get_backend(backend)
    pending = rb.check(device, precision)
    outcomes = []
    print(f"Checking {device.name}: {device.describe()}", file=sys.stderr)
    for outcome in pending:
        outcomes.append(outcome)
        if not as_json:
            verdict = "ok" if outcome.passed else f"FAILED in {outcome.worst}"
            print_text(f"{outcome.precision:9} {outcome.case:82} {outcome.error:7.1e}  {verdict}")
    failed = sum(not outcome.passed for outcome in outcomes)
    if as_json:
        cases = [asdict(outcome) | {"passed": outcome.passed} for outcome in outcomes]
        print_json({"backend": device.name, "passed": len(outcomes) - failed, "failed": failed, "cases": cases})
    else:
        print_text(f"{len(outcomes) - failed} passed, {failed} failed")
    if failed:
        raise typer.Exit(1)

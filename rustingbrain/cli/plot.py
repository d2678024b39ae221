"""The picture command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rustingbrain as rb

from .options import Backend, Precision


def plot(
    folders: Annotated[list[Path], Argument(help="Runs of language models; or one network or table model.")],
    data: Annotated[Path | None, Option(help="A table; or for a plain network, an .npz with x and y.")] = None,
    kind: Annotated[
        list[str] | None, Option(help="losses, confusion, curve, boundary, hidden or surface. [default: all that suit]")
    ] = None,
    out: Annotated[Path | None, Option(help="A .png, .svg or .pdf. [default: plot.png in the first folder]")] = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
) -> None:
    """Draw the curves of language models' runs; or how a network trained, and what it learnt."""
    out = out or folders[0] / "plot.png"
    if len(folders) == 1 and not rb.plots.is_run(folders[0]):
        rb.plots.overview(rb.load(folders[0], backend, precision), data, kind or ()).savefig(out)
    elif data or kind:
        raise ValueError("--data and --kind are for one network or table model, not for runs.")
    else:
        rb.plots.runs(folders).savefig(out)
    print(f"Saved to {out}", file=sys.stderr)

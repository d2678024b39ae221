"""The picture command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rustingbrain as rb

from .options import Backend, Precision


def plot(
    model: Annotated[Path, Argument(help="A network's or a table model's folder.")],
    data: Annotated[Path | None, Option(help="A table; or for a plain network, an .npz with x and y.")] = None,
    kind: Annotated[
        list[str] | None, Option(help="losses, confusion, curve, boundary, hidden or surface. [default: all that suit]")
    ] = None,
    out: Annotated[Path | None, Option(help="A .png, .svg or .pdf. [default: plot.png in the model's folder]")] = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
) -> None:
    """Draw how a network trained, and what it learnt."""
    out = out or model / "plot.png"
    rb.plots.overview(rb.load(model, backend, precision), data, kind or ()).savefig(out)
    print(f"Saved to {out}", file=sys.stderr)

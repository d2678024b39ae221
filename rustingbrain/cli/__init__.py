"""The command line. Each command makes one call that a Python user can make too, and prints the result."""

import sys
import warnings

import typer

from ..progress import say
from . import bench, finetune, generate, machine, models, plot, tables, train
from .output import printable

app = typer.Typer(
    help="Train and run dense networks and transformer language models on a CPU or an NVIDIA GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train.train)
app.command()(finetune.finetune)
app.command()(generate.generate)
app.command("eval")(models.evaluate)
app.command()(models.merge)
app.command()(models.export)
app.command()(tables.fit)
app.command()(tables.predict)
app.command()(plot.plot)
app.command()(machine.info)
app.command()(machine.check)
app.command()(bench.bench)


def _say(kind: str, message: object) -> None:
    say(f"{kind}: {printable(' '.join(str(message).splitlines())) or type(message).__name__}")


def main() -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("Warning", message)
            app(prog_name="rustingbrain")
    except Exception as error:
        from .. import BackendUnavailableError, DivergedError

        if not isinstance(error, ValueError | OSError | MemoryError | BackendUnavailableError | DivergedError):
            raise
        _say("Error", error)
        sys.exit(1)

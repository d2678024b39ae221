"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Backend = Annotated[str, Option(help="auto, cpu, cuda or cuda:N; numpy or cupy for the portable kernels alone.")]
Precision = Annotated[str, Option(help="auto, float32 or bfloat16.")]
Threads = Annotated[int | None, Option(help="Limit the CPU backend. [default: every usable core]")]
Encoding = Annotated[str, Option(help="Of the text files.")]
Config = Annotated[Path | None, Option(help="A TOML file of settings, named as the flags are.")]
Resume = Annotated[bool, Option("--resume", help="Go on with the run in --out, as it was set up.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Save even if --out is not empty.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]

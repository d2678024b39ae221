"""Options that several commands share."""

from typing import Annotated

from typer import Option

Backend = Annotated[str, Option(help="auto, cpu, cuda or cuda:N; numpy or cupy for the portable kernels alone.")]
Precision = Annotated[str, Option(help="auto, float32 or bfloat16.")]
Threads = Annotated[int | None, Option(help="Limit the CPU backend. [default: every usable core]")]
Encoding = Annotated[str, Option(help="Of the text files.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]

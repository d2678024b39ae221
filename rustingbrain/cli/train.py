"""The command that trains a language model."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import rustingbrain as rb

from ..runs.settings import NAMES
from ..runs.signals import caller_exits
from .options import Config, Json, Overwrite, Resume
from .output import print_json, print_text
from .settings import given_flags, with_settings

FIGURES = (
    *("steps", "tokens", "epochs", "loss", "val_loss", "val_loss_before", "kept_step"),
    *("tokens_per_second", "seconds", "skipped_updates", "interrupted"),
)


@with_settings(NAMES["train"])
def train(
    text: Annotated[list[Path] | None, Argument(help="Text, JSONL or Parquet files, or folders of them.")] = None,
    out: Annotated[Path | None, Option(help="The folder for the model, its checkpoints and its metrics.")] = None,
    config: Config = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the parameter counts and the memory plan.")] = False,
    gpu_memory: Annotated[str | None, Option(help="With --dry-run: plan for cards of this size, such as 24G.")] = None,
    processes: Annotated[int | None, Option(help="With --dry-run: plan for so many processes or cards.")] = None,
    demo: Annotated[bool, Option("--demo", help="Learn from Python's own source for a minute.")] = False,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Train a language model on text. Flags override the TOML file, which overrides the preset."""
    settings = given_flags(settings)
    if dry_run:
        plan = rb.plan(out, config=config, resume=resume, gpu_memory=gpu_memory, processes=processes, **settings)
        (print_json if as_json else _print_plan)(plan)
        return
    if gpu_memory is not None or processes is not None:
        raise ValueError("--gpu-memory and --processes go with --dry-run. mpiexec -n starts several processes.")
    if out is None and not demo:
        raise ValueError("Give text files and --out, the folder to save the model in; or try --demo.")
    with caller_exits():
        result = rb.train(text or (), out, demo=demo, config=config, resume=resume, overwrite=overwrite, **settings)
    lm, history = result.model, result.history
    if result.rank:
        return
    if as_json:
        model = {
            "out": result.out and str(result.out),
            "parameters": lm.n_parameters,
            "backend": lm.backend.name,
            "precision": lm.precision,
        }
        print_json(model | {name: getattr(history, name) for name in FIGURES} | {"sample": result.sample})
    elif not history.interrupted:
        saved = f"Saved to {result.out}. " if out else ""
        print(saved + ("A sample:" if result.sample else ""), file=sys.stderr)
        print_text(result.sample)
    if history.interrupted:
        raise Exit(128 + history.interrupted)


def _print_plan(plan: dict[str, Any]) -> None:
    from ..training.memory_plan import size

    head = (
        "{parameters:,} parameters: {active_parameters:,} active for a token, {embedding_parameters:,} in embeddings\n"
        "{tokens_per_step:,} tokens a step in micro-batches of {micro_batch_size}, with {recompute} blocks recomputed\n"
        "Weights and gradients in {state}, {where}\n"
        "Memory for each process ({processes} on {backend}, {precision}):"
    )
    where = "sharded over the processes" if plan["shard"] else "not sharded"
    rows = plan["memory"] | {"peak": plan["peak_bytes"], "available": plan["available_bytes"]}
    print_text(
        "\n".join([head.format(**plan, where=where), *(f"  {name:<12}{size(n):>12}" for name, n in rows.items())])
    )

"""The command that fine-tunes a language model."""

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
from .train import FIGURES


@with_settings(NAMES["finetune"])
def finetune(
    model: Annotated[str | None, Argument(help="A model's folder or Hub name, or an adapter's.")] = None,
    data: Annotated[list[Path] | None, Argument(help="Text, or JSONL of messages or of prompt and completion.")] = None,
    out: Annotated[Path | None, Option(help="The folder for the result, its checkpoints and its metrics.")] = None,
    config: Config = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show one example as the model sees it, and stop.")] = False,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Fine-tune a language model on conversations, prompts with completions, or text."""
    if out is None and not dry_run:
        raise ValueError("Give a model, the data and --out, the folder to save the result in.")
    options: dict[str, Any] = dict(config=config, resume=resume, overwrite=overwrite, dry_run=dry_run)
    with caller_exits():
        result = rb.finetune(model, data or (), out, **options, **given_flags(settings))
    lm, history = result.model, result.history
    if result.rank:
        return
    if result.out is None:
        print_json(result.counts | {"preview": result.preview}) if as_json else print_text(result.preview)
        return
    out = result.out
    if as_json:
        trained = sum(parameter.size for parameter in lm.parameters().values() if parameter.trainable)
        report = {"out": str(out), "trained_parameters": trained, "backend": lm.backend.name, "precision": lm.precision}
        print_json(report | result.counts | {name: getattr(history, name) for name in FIGURES})
    elif not history.interrupted:
        alone = lm.adapter_config and (out / "adapter_config.json").exists()
        print(f"Saved {f'an adapter for {lm.source}' if alone else 'the whole model'} to {out}.", file=sys.stderr)
    if history.interrupted:
        raise Exit(128 + history.interrupted)

"""Opens a run: joins its processes, locks its folder, and combines the given settings with the stored ones."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..data.text import StrPath
from ..formats import checkpoints
from ..formats import run as run_format
from ..formats.adapter_base import relocations
from ..formats.run import Record, plain
from ..training.distributed import World
from .config import SCHEDULE_CLASSES, SCHEDULES, Kind, RunConfig
from .history import History
from .settings import CHANGEABLE, PATHS, Settings, flattened, overridden
from .signals import StopSignal


@dataclass
class Run:
    """One process's part in a run, from its start or its resumption until it ends or is stopped."""

    world: World
    out: Path | None
    checkpoint: Path | None
    """The one to resume from."""
    config: RunConfig
    """Defaults that depend on the model or the data are still None, unless the run is resumed from a checkpoint."""
    record: Record
    """What run.json holds. `record.given` is what the user has asked for so far."""
    progress: bool
    """Whether this process prints."""
    callbacks: Sequence[Callable[[History], object]] = ()
    begun: bool = False
    """Set just before the first step."""
    signal: StopSignal = field(default_factory=StopSignal)

    @property
    def folder(self) -> Path | None:
        """`out` in the one process that writes there, and None in the others."""
        return self.out if self.world.rank == 0 else None


@contextmanager
def open_run(
    kind: Kind,
    given: Settings,
    out: StrPath | None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = False,
    dry_run: bool = False,
    callbacks: Sequence[Callable[[History], object]] = (),
) -> Iterator[Run]:
    """A `dry_run` takes no lock and writes nothing."""
    if resume and out is None:
        raise ValueError("--resume needs --out, the folder of the run.")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise ValueError(f"callbacks must be a list of functions of the history, not {callbacks!r}.")
    world = World.launched()
    out = None if out is None else Path(out)
    with world.all_or_nothing(), ExitStack() as stack:
        record, checkpoint, is_new = Record(), None, False
        if out and world.rank == 0:
            if not dry_run:
                stack.enter_context(run_format.locked(out))
                run_format.check_destination(out, resume, overwrite)
            recorded = (out / run_format.RECORD).exists()
            if resume and recorded:
                record, checkpoint = run_format.read_record(out), checkpoints.latest(out)
                kind = _resumed_kind(kind, record, out, checkpoint)
                if not dry_run and record.replaces is not None:
                    run_format.check_replaceable(out, record)
            elif not dry_run:
                record.replaces = [run_format.weights_digest(out)]  # with --overwrite, the model that is there now
                is_new = not recorded or run_format.never_began(out)
        kind, record, checkpoint = world.broadcast((kind, record, checkpoint))

        if out and checkpoint:
            settings = _resumed_settings(record, given, out)
        else:
            settings = record.given = overridden(record.given, given)
        _check_code_is_given(settings, record)
        config = RunConfig.from_settings(kind, settings)
        if out and any(Path(path).resolve() == out.resolve() for path in (*config.text, *(config.val or ()))):
            raise ValueError(f"{out} holds the text, and the run's files would join it. Try --out {out / 'run'}.")
        run = Run(world, out, checkpoint, config, record, progress and world.rank == 0, callbacks)
        try:
            if out and is_new:  # already now, so that a run which is stopped while it reads its text can be resumed
                record.settings = flattened(config)
                run_format.write_record(out, record)
            yield run
        except Exception:
            if out and is_new and not run.begun:  # a run that was refused leaves nothing
                run_format.remove_record(out)
            raise
    run.signal.deliver()


def _resumed_kind(kind: Kind, record: Record, out: Path, checkpoint: Path | None) -> Kind:
    """The kind that the run began with. `train` and `lm.fit` can resume each other's runs from whole weights."""
    began: Kind = record.settings["kind"]
    if began != kind and (began == "finetune" or (kind == "finetune" and began == "train")):
        raise ValueError(f"The run in {out} goes on with rustingbrain {began}, which began it.")
    if began == "fit" and kind != "fit" and (kind == "finetune" or record.settings.get("lora") or not checkpoint):
        raise ValueError(f"lm.fit began the run in {out}, with a model of its own. Resume it with lm.fit.")
    return began if checkpoint else kind


def _resumed_settings(record: Record, given: Settings, out: Path) -> Settings:
    """The stored settings with the changes that a resumed run allows. It updates `record.given` as well."""
    record.settings["state"] = record.settings.get("state") or "float32"  # version 0.1.0 had no other
    for name, value in given.items():
        stored = record.settings.get(name)
        if name not in CHANGEABLE and plain(value) not in (stored, record.given.get(name, stored)):
            has = "was started without it" if stored is None else f"has {stored}"
            raise ValueError(
                f"--{name.replace('_', '-')} is {plain(value)}, but the run in {out} {has}. "
                "Leave it out to resume, or start a new run in another --out."
            )
    # An optimizer, a schedule or a loss of the user's own cannot be rebuilt from the record.
    changes = {name: given[name] for name in (*CHANGEABLE, "optimizer", "schedule", "loss") if name in given}
    for name in PATHS:
        if name not in changes and record.settings.get(name):
            changes[name] = [_followed(Path(path), out) for path in record.settings[name]]
    record.given = overridden(record.given, changes)
    return overridden(record.settings, changes)


def _followed(path: Path, out: Path) -> Path:
    """Where a file is now, if it has moved together with the run's folder."""
    return next((place for place in (path, *relocations(path, out)) if os.path.exists(place)), path)


def _check_code_is_given(settings: Settings, record: Record) -> None:
    if record.settings.get("loss") and not callable(settings.get("loss")):
        raise ValueError("The run has a loss of your own, and code is not stored. Resume it with lm.fit and loss=.")
    stored = record.settings.get("schedule")
    name = stored.get("name") if isinstance(stored, dict) else stored
    if name not in (None, *SCHEDULES, *SCHEDULE_CLASSES) and settings.get("schedule") == stored:
        raise ValueError("The run has a schedule of your own, and code is not stored. Pass schedule= again to resume.")

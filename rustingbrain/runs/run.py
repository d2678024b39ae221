"""One sitting of a run: who takes part, where it is stored, and which settings hold when it is resumed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.text import StrPath
from ..formats import checkpoints
from ..formats import run as run_format
from ..training.distributed import World
from ..training.settings import BUDGETS

Settings = dict[str, Any]

PLACES = ("text", "val", "data")
"""Files may move. The data's fingerprint says whether they are still the same."""
MACHINE = ("backend", "precision", "threads", "micro_batch_size", "recompute", "save_every", "save_minutes", "keep")
CHANGEABLE = (*BUDGETS, "epochs", *PLACES, *MACHINE)
RIVALS = ((*BUDGETS, "epochs"), ("save_every", "save_minutes"))
"""A new setting from one of these groups replaces all the old ones in it."""


@dataclass
class Run:
    world: World
    out: Path | None = None
    checkpoint: Path | None = None
    """The one to go on from."""
    given: Settings = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)
    provisional: bool = False
    """A new folder gets its record before the text is read, so that a stop there can be resumed."""

    def settle(self, given: Settings, complete: Callable[[Settings], Settings]) -> Settings:
        """Every setting of the run, from those that the user gave now and those that are stored.

        `complete` fills in the defaults of a new run. Past a checkpoint, what shapes the result cannot change.
        """
        if self.checkpoint:
            for name, value in given.items():
                same = run_format.plain(value) in (
                    self.settings.get(name),
                    self.given.get(name, self.settings.get(name)),
                )
                if not same and name not in CHANGEABLE:
                    has = "was started without it" if self.settings.get(name) is None else f"has {self.settings[name]}"
                    raise ValueError(
                        f"--{name.replace('_', '-')} is {run_format.plain(value)}, but the run in {self.out} {has}. "
                        "Leave it out to resume, or start a new run in another --out."
                    )
            # An optimizer of the user's own cannot be rebuilt from the record.
            changed = {name: given[name] for name in (*CHANGEABLE, "optimizer") if name in given}
            self.given, self.settings = overridden(self.given, changed), overridden(self.settings, changed)
        else:
            self.given = overridden(self.given, given)
            self.settings = complete(self.given)
        places = [Path(path).resolve() for name in PLACES for path in self.settings.get(name) or ()]
        if self.out and self.out.resolve() in places:
            raise ValueError(
                f"{self.out} holds the text, and the run's files would join it. Try --out {self.out / 'run'}."
            )
        if self.out and self.provisional:
            run_format.write_record(self.out, self.given, self.settings)
        return self.settings


def overridden(old: Settings, new: Settings) -> Settings:
    replaced = {name for group in RIVALS if any(map(new.get, group)) for name in group}
    return {name: value for name, value in old.items() if name not in replaced} | new


@contextmanager
def open_run(
    out: StrPath | None, resume: bool = False, overwrite: bool = False, look: bool = False, command: str = "train"
) -> Iterator[Run]:
    """Joins the other processes, if any, and holds the folder's lock. To only `look` takes no lock."""
    if resume and out is None:
        raise ValueError("--resume needs --out, the folder of the run.")
    run = Run(World.launched(), None if out is None else Path(out))
    with run.world.all_or_nothing(), ExitStack() as stack:
        if run.out and run.world.rank == 0:
            if not look:
                stack.enter_context(run_format.locked(run.out))
                run_format.check_destination(run.out, resume, overwrite)
                recorded = (run.out / run_format.RECORD).exists()
                run.provisional = not recorded or (not resume and run_format.never_began(run.out))
            if resume and (run.out / run_format.RECORD).exists():
                run.given, run.settings = run_format.read_record(run.out)
                run.checkpoint = checkpoints.latest(run.out)
                if (began := "finetune" if "lora" in run.settings else "train") != command:
                    raise ValueError(f"The run in {run.out} goes on with rustingbrain {began}, which began it.")
        run.checkpoint, run.given, run.settings = run.world.broadcast((run.checkpoint, run.given, run.settings))
        try:
            yield run
        except Exception:
            if run.out and run.provisional:  # a run that was refused leaves nothing
                run_format.remove_record(run.out)
            raise

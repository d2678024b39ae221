"""Saves and restores a run: its checkpoints, its best weights and its result. formats/checkpoints.py has the files."""

import math
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ..checks import whole_number
from ..formats import adapter as adapter_format
from ..formats import adapter_base, checkpoints, tensors
from ..formats import lm as lm_format
from ..formats import run as run_format
from ..training import adapters
from ..training.trainer import Trainer
from .config import RunConfig
from .history import History
from .run import Run
from .training_data import TrainingData

if TYPE_CHECKING:
    from ..api.lm import TransformerLm

CLEARLY_BETTER = 0.02
"""A validation loss that is lower than another by this fraction is clearly better."""
SMALL_MODEL = 1 << 24
"""Up to this many trainable parameters, copying them takes no noticeable time or memory."""


def restore(lm: "TransformerLm", checkpoint: Path) -> None:
    """Gives the model the weights in a checkpoint's folder: all of them, or its adapter's."""
    if adapter_format.holds_adapter(checkpoint) != bool(lm.adapter_config):
        has = "no adapter, but the model has one" if lm.adapter_config else "an adapter, so call add_adapter first"
        raise ValueError(f"{checkpoint} holds {has}.")
    if lm.adapter_config:
        adapters.restore(lm, checkpoint)
        return
    with lm_format.stored_weights(checkpoint, lm) as read:
        _replace_weights(lm, lm.parameters(), read)


def _replace_weights(lm: "TransformerLm", parameters: dict[str, Any], read: Callable[..., np.ndarray]) -> None:
    """One parameter at a time, so that the host never holds a second copy of the model."""
    with lm.backend.active():
        for name, parameter in parameters.items():
            lm.replace_weight(parameter, read(name, parameter.shape))


def restore_optimizer(trainer: Trainer, checkpoint: Path) -> None:
    with tensors.opened([checkpoint / checkpoints.STATE], run_format.RECORD) as read:
        read.unread.clear()  # each process takes only its own shard
        trainer.load_state(read)


def read_progress(checkpoint: Path, data: TrainingData, config: RunConfig) -> tuple[History, dict[str, Any]]:
    """A checkpoint's history and its checkpoint.json, once it is clear that the run can go on from there."""
    with checkpoints.reading(checkpoint / checkpoints.PROGRESS) as progress:
        step, fingerprint = int(progress["step"]), progress["data"]
        whole_number("micro_batch_size", progress["micro_batch_size"])
        if progress["val_loss"] is not None:
            progress["val_loss"] = float(progress["val_loss"])
    with checkpoints.reading(checkpoint / checkpoints.HISTORY) as stored:
        stored |= {"interrupted": 0, "kept_step": 0, "epochs": step / data.steps_per_epoch}
        before = stored.get("val_loss_before")
        history = History(val_loss_before=None if before is None else float(before))
        for field in (field for field in fields(History) if field.name != "val_loss_before"):
            setattr(history, field.name, type(getattr(history, field.name))(stored[field.name]))
        history.val_losses = {int(at): float(loss) for at, loss in history.val_losses.items()}
        if history.steps != step:
            raise ValueError(f"it has {history.steps} losses for {step} steps")

    if fingerprint != data.fingerprint and data.examples and not progress.get("whole_examples"):
        warnings.warn(
            f"The examples give other tokens than {checkpoint} was trained on. Version 0.1.0, which wrote it, left "
            "parts of some examples out. The run goes on with the corrected tokens.",
            stacklevel=1,
        )
        history.val_losses.clear()
    elif fingerprint != data.fingerprint:
        raise ValueError(
            f"The text is not what {checkpoint} was trained on: {data.why_it_may_differ}. "
            "Restore it to resume, or go on with other text by rustingbrain finetune."
        )
    max_steps = config.max_steps(math.prod(data.shape))
    if step > max_steps:
        flag = "--tokens" if max_steps != config.steps else "--epochs" if config.epochs else "--steps"
        raise ValueError(f"{flag} ends the run at step {max_steps:,}, but it has reached step {step:,}.")
    if history.spent < 1 and config.minutes and history.seconds >= 60 * config.minutes:
        raise ValueError(
            f"--minutes is the whole run's time, and it has had {history.seconds / 60:.3g} already. Give more."
        )
    return history, progress


class Checkpointer:
    """Writes all the weights that a run stores. Every process calls it alike, and the first one writes."""

    def __init__(
        self,
        lm: "TransformerLm",
        run: Run,
        config: RunConfig,
        data: TrainingData,
        history: History,
        facts: dict[str, Any],
        base_digest: str,
    ) -> None:
        """`facts` go into each checkpoint.json. `base_digest` is of the frozen weights under an adapter."""
        self.lm, self.run, self.config, self.history, self._facts = lm, run, config, history, facts
        self._trainable = {name: parameter for name, parameter in lm.parameters().items() if parameter.trainable}
        self._is_small = sum(parameter.size for parameter in self._trainable.values()) <= SMALL_MODEL
        # On examples, answers go on improving after the validation loss has turned, so the last weights are kept.
        self._returns_to_best = not data.counts or bool(config.patience)
        self._base_digest = base_digest
        self.last_loss: float | None = None
        """Of the latest checkpoint, on the held-out sample."""
        self._best = checkpoints.Ranked(math.inf, 0, None)
        self._best_file: IO[bytes] | None = None
        """Holds the best weights of a run that has no folder."""

    def begin(self) -> None:
        """Records the settings, and prepares the run's folder."""
        lm, run, folder = self.lm, self.run, self.run.folder
        with lm.read_by_first_process():
            if folder and run.record.replaces is None:
                self._adopt_unrecorded_model(folder)
        if folder:
            run_format.begin(folder, run.record, afresh=not run.checkpoint)
            own_base = folder / checkpoints.FOLDER / checkpoints.BASE
            if lm.adapter_config and lm.source is None and not own_base.exists():
                # An adapter's checkpoint is of no use without the frozen weights, and no other folder has these.
                lm_format.save(own_base, lm, lm.tokenizer, overwrite=True, merge=False)
            self._best = checkpoints.best(folder) or self._best
        self._best = run.world.broadcast(self._best)
        run.begun = True

    def _adopt_unrecorded_model(self, folder: Path) -> None:
        """Version 0.1.0 did not record which model a run wrote. It is the one that the last checkpoint gives."""
        record = self.run.record
        record.replaces = [run_format.weights_digest(folder)]
        if not (folder / checkpoints.UNFINISHED).exists():
            with run_format.scratch(folder) as scratch:
                self._write_result(scratch)
                record.replaces = [run_format.weights_digest(scratch)]
            run_format.check_replaceable(folder, record)
            if not self.lm.adapter_config:  # nor did it record whether adapters depend on that model
                adapter_format.claim_base(str(folder.absolute()), self.lm, adapter_base.digest(self.lm))

    def save(self, trainer: Trainer, val_loss: float | None) -> None:
        """A checkpoint to resume from. `val_loss` is on the held-out sample."""
        history, folder = self.history, self.run.folder
        self.last_loss = val_loss if val_loss is not None and math.isfinite(val_loss) else None
        if self.run.out is None:
            return
        trainer.make_room()
        reading = ExitStack()

        def pieces() -> Iterator[np.ndarray]:
            reading.close()  # the weights have been written
            yield from (piece for _, piece in trainer.state_pieces())

        state, failure = pieces(), f"No checkpoint at step {history.steps:,}"
        # A run that goes on may find room next time, and one that has ended needs what there is for its model.
        with reading, _warning_if_unwritable(failure, fatal=history.interrupted > 0):
            reading.enter_context(self.lm.read_by_first_process())
            if folder:
                progress = self._facts | {"val_loss": self.last_loss}
                layout = trainer.state_layout()
                checkpoints.write(folder, history.steps, progress, vars(history), self._write_weights, layout, state)
                checkpoints.prune(folder, self.config.keep)
        for _ in state:  # the other processes send their shards, whether or not anyone writes them
            pass
        self._best = self.run.world.broadcast(checkpoints.best(folder) if folder else None) or self._best

    def keep_if_best(self, val_loss: float) -> None:
        """Between checkpoints, keeps a copy of the weights with the lowest loss on the held-out sample."""
        history, run = self.history, self.run
        # A model can only overfit data that it sees twice. Short of that, a large one makes do with its checkpoints.
        repeats_data = history.epochs > history.spent
        if not val_loss < self._best.val_loss or not (self._is_small or repeats_data or self.config.patience):
            return
        best = None
        with (
            _warning_if_unwritable(f"The weights of step {history.steps:,} were not kept"),
            self.lm.read_by_first_process(),
        ):
            if run.folder:
                checkpoints.write_best(run.folder, history.steps, val_loss, self._write_weights)
                best = checkpoints.best(run.folder)
            elif run.out is None and self._returns_to_best and not self.lm.shards:
                self._copy_to_temporary_file()
                best = checkpoints.Ranked(val_loss, history.steps, None)
        everyone = run.world.gather_all(best)
        if run.out is None and not all(everyone):
            self._best = checkpoints.Ranked(math.inf, 0, None)
        else:
            self._best = everyone[0] or self._best

    def _copy_to_temporary_file(self) -> None:
        self.close()
        self._best_file = tempfile.SpooledTemporaryFile(max_size=4 * SMALL_MODEL)  # noqa: SIM115 (see close)
        with self.lm.backend.active():
            for parameter in self._trainable.values():
                np.save(self._best_file, self.lm.backend.to_numpy(self.lm.backend.widen(parameter.value)))

    def close(self) -> None:
        if self._best_file:
            self._best_file.close()

    def choose_weights(self, last_loss: float | None) -> Path | None:
        """Puts the best weights back into the model, if they are clearly better than the last.

        Returns the folder of such weights if the run keeps its last ones all the same.
        """
        history, best = self.history, self._best
        history.kept_step = history.steps
        margin = 0 if self.config.patience else CLEARLY_BETTER
        if last_loss is None or not last_loss - best.val_loss > margin * min(abs(last_loss), sys.float_info.max):
            return None
        if not self._returns_to_best:
            return best.folder
        if best.folder:
            restore(self.lm, best.folder)
        elif file := self._best_file:
            file.seek(0)
            _replace_weights(self.lm, self._trainable, lambda name, shape: np.load(file))
        history.kept_step = best.step
        return None

    def save_result(self) -> None:
        """The finished model. If another has been saved into the run's folder meanwhile, it goes beside that."""
        run = self.run
        with self.lm.read_by_first_process():
            if run.folder:
                run.out = run_format.finish(run.folder, run.record, self._write_result)
        run.out = run.world.broadcast(run.out)

    def count_tokens(self) -> None:
        """Notes on the model how long its weights have been trained, which decides a later run's defaults."""
        before, history = self.config.tokens_before, self.history
        if before is not None and not self.lm.adapter_config and history.steps:
            tokens = history.tokens * (history.kept_step or history.steps) // history.steps
            self.lm.tokens_trained = before + tokens

    def _write_weights(self, folder: Path) -> None:
        """A model's folder or, under LoRA, an adapter's."""
        lm = self.lm
        if lm.adapter_config:
            assert self.run.out
            base = lm.source or str(self.run.out.absolute() / checkpoints.FOLDER / checkpoints.BASE)
            adapter_format.save(folder, lm, lm.adapter_config, base, True, lm.tokenizer, self._base_digest)
        else:
            self.count_tokens()
            lm_format.save(folder, lm, lm.tokenizer, overwrite=True, matrices=self.config.state)

    def _write_result(self, folder: Path) -> None:
        """An adapter stands alone only if its base is stored outside the run."""
        if self.lm.adapter_config and (self.config.merge or self.lm.source is None):
            self.lm.save(folder, overwrite=True)
        else:
            self._write_weights(folder)


@contextmanager
def _warning_if_unwritable(what: str, fatal: bool = False) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"{what}: {error}. Earlier checkpoints are intact."
        if fatal:
            raise OSError(message) from None
        warnings.warn(message, stacklevel=1)

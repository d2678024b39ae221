"""The training loop of a language model: step, validate, log, save."""

import math
import sys
import time
from typing import TYPE_CHECKING

import numpy as np

from ..formats.metrics import Line
from ..training.evaluation import expert_load
from ..training.trainer import Loss, Trainer
from .config import RunConfig
from .history import History
from .run import Run
from .training_data import TrainingData

if TYPE_CHECKING:
    from .checkpoint import Checkpointer
    from .logging import Logger

N_VALIDATIONS = 10
LOG_SECONDS = 0.25
"""Logging reads from the device, which makes a GPU wait for the host."""
MIN_FINAL_VALIDATION, MAX_FINAL_VALIDATION, MAX_SAMPLE = 1 << 17, 1 << 24, 1 << 20
"""In tokens."""
EXPERT_LOAD_STEPS, EXPERT_LOAD_TOKENS = 100, 4096
"""How often the experts' load is measured, and on how much text."""
MAX_SKIPPED = 10
MAX_STEPS_ABOVE_START = 100
"""A loss spike that lasts longer is divergence."""


class DivergedError(ArithmeticError):
    """The gradients stopped being finite, or the model became clearly worse than it was before the run."""


class StepLoop:
    """Trains from where `history` stands until the budget is spent or a signal arrives, and keeps `history` current."""

    def __init__(
        self,
        trainer: Trainer,
        data: TrainingData,
        config: RunConfig,
        history: History,
        run: Run,
        logger: "Logger",
        checkpointer: "Checkpointer",
    ) -> None:
        self.trainer, self.data, self.config, self.history = trainer, data, config, history
        self.signal, self.callbacks, self.logger, self.checkpointer = run.signal, run.callbacks, logger, checkpointer
        self.has_callbacks = any(trainer.world.gather_all(bool(run.callbacks)))
        """In any process."""
        self.tokens_per_step = math.prod(data.shape)
        self.max_steps = config.max_steps(self.tokens_per_step)
        self.steps = history.steps
        """Steps taken. `history.steps` lags behind it until `read_losses`."""
        self.pending: list[tuple[Loss, Line]] = []
        """The steps since the last `log`: their losses, which are still on the device, and their metrics."""
        self.sample_loss: float | None = None
        """The present weights' loss on the held-out sample, if it has been measured."""
        self._clock = _Clock(history)
        self._spent_before = 0.0
        self._logged_at = -math.inf
        self._saved_at = history.seconds
        history.spent = self._spent()
        trainer.schedule = lambda _: history.rate_share

    def run(self) -> None:
        if self.config.kind == "finetune" and not self.steps and self.data.validation:
            planned = self.max_steps * self.tokens_per_step if self.max_steps < math.inf else 0
            self.history.val_loss_before = self._final_validation(int(planned))
        while not self.ended:
            self.step()
            save = self._checkpoint_is_due()
            validate = (save or self._validation_is_due()) and not self.history.interrupted
            if not (self.ended or validate or self.has_callbacks or self._log_is_due()):
                continue  # the host runs ahead of the device
            self.read_losses()
            self.check_divergence()
            if validate:
                self.validate()
            if self.is_told_to_stop() and not self.ended:
                self.history.spent = 1.0
                validate = True
                self.validate()
            self.log(validate)
            self.save(checkpoint=save or self.ended)
            self._clock.resume()

    @property
    def ended(self) -> bool:
        return self.history.spent >= 1 or self.history.interrupted > 0

    def step(self) -> None:
        """One update. It reads nothing from the device."""
        history, trainer = self.history, self.trainer
        batch = self.data.batch(self.steps)
        history.rate_share = self._lr_factor()
        self.steps += 1
        self.sample_loss = None
        history.tokens += self.data.count_tokens(batch)
        history.epochs = self.steps / self.data.steps_per_epoch
        line: Line = {"step": self.steps, "tokens": history.tokens, "learning_rate": trainer.learning_rate}
        self.pending.append((trainer.step(*batch), line))

        # Every process must decide alike, so all go by the first one's clock and by anyone's signal.
        everyone = trainer.world.gather_all((self._clock.seconds(), self.signal.received))
        history.seconds = everyone[0][0]
        self._spent_before = history.spent
        history.spent = self._spent()
        history.interrupted = max(signal for _, signal in everyone) if history.spent < 1 else 0

    def read_losses(self) -> None:
        """Waits for the device, and brings `history` up to date."""
        for loss, line in self.pending:
            self.history.losses.append(float(loss))
            line |= self._in_both_units("", self.history.losses[-1])
        self.history.skipped_updates = self.trainer.skipped_updates
        self._line.update(seconds=self.history.seconds, gradient_norm=self.trainer.gradient_norm)
        if speed := self._clock.pause():
            self._line["tokens_per_second"] = speed

    def check_divergence(self) -> None:
        history, trainer = self.history, self.trainer
        finished = history.spent >= 1
        advice = f"Try a learning rate below {trainer.optimizer.lr:g}."
        skipped = trainer.skipped_in_a_row
        if skipped >= MAX_SKIPPED or (skipped and finished and not math.isfinite(history.losses[-1])):
            raise DivergedError(
                f"Training diverged: since step {history.steps - skipped + 1} no gradient was finite. {advice}"
            )

        if self.config.loss:  # nothing is known of how far such a loss may rise
            return
        first = history.losses[0]
        limit = first + max(0.5, 0.1 * first)
        if finished:
            suspect = history.steps == 1 or history.loss > limit
        else:
            recent = history.losses[-MAX_STEPS_ABOVE_START:]
            suspect = self.steps % MAX_STEPS_ABOVE_START == 0 and min(recent) > limit
        # The later batches may only be harder than the first, so that one is measured again.
        if suspect and not (loss := trainer.evaluate(*self.data.batch(0))) <= limit:
            raise DivergedError(
                f"Training diverged: the loss went from {first:.3g} to {loss:.3g} by step {history.steps:,}. {advice}"
            )

    def validate(self) -> None:
        """On a fixed sample, and at the end also on more. All validations together take about 3% of a run."""
        history, held_out = self.history, self.data.validation
        if held_out is None:
            return
        if not history.sample_tokens:
            history.sample_tokens = min(max(history.tokens // 10, self.tokens_per_step), MAX_SAMPLE)
        if self.sample_loss is None:
            self.sample_loss = self.trainer.evaluate(*held_out(history.sample_tokens))
        loss = self._final_validation(history.tokens) if history.spent >= 1 else self.sample_loss
        # When checkpoints fall must not decide when patience runs out.
        if not self.config.patience or self._validation_is_due():
            history.val_losses[self.steps] = loss
        self._line.update(self._in_both_units("val_", loss))

    def _final_validation(self, tokens_trained: int) -> float:
        assert self.data.validation
        n_tokens = min(max(MIN_FINAL_VALIDATION, tokens_trained // 10), MAX_FINAL_VALIDATION)
        return self.trainer.evaluate(*self.data.validation(n_tokens))

    def is_told_to_stop(self) -> bool:
        """By a callback of any process, or by `patience`."""
        losses, patience = list(self.history.val_losses.values()), self.config.patience
        stop = False
        if patience and self.sample_loss is not None and len(losses) > patience:
            stop = not min(losses[-patience:]) < min(losses[:-patience])
        if self.has_callbacks:
            answers = [callback(self.history) for callback in self.callbacks]
            stop = any(self.trainer.world.gather_all(stop or any(x is True or x is np.True_ for x in answers)))
        return stop

    def log(self, validated: bool) -> None:
        model, data = self.trainer.model, self.data
        has_experts = model.config.n_experts and not self.config.loss  # type: ignore[attr-defined]
        takes_part = self.trainer.world.rank == 0 or self.trainer.sharded
        if has_experts and takes_part and (validated or self.steps % EXPERT_LOAD_STEPS == 0):
            inputs, targets = data.validation(EXPERT_LOAD_TOKENS) if data.validation else data.batch(0)
            with self.trainer.paging() as pager:
                self._line["expert_load"] = expert_load(model, inputs, targets, EXPERT_LOAD_TOKENS, pager)
        self.logger.write(self.history, [line for _, line in self.pending])
        self.pending.clear()
        self._logged_at = self.history.seconds

    def save(self, checkpoint: bool) -> None:
        """A whole checkpoint, or else the weights alone if they are the best so far."""
        if checkpoint:
            self.checkpointer.save(self.trainer, self.sample_loss)
            self._saved_at = self.history.seconds
        elif self.sample_loss is not None:
            self.checkpointer.keep_if_best(self.sample_loss)

    @property
    def _line(self) -> Line:
        """The latest step's metrics."""
        return self.pending[-1][1]

    def _in_both_units(self, prefix: str, loss: float) -> Line:
        line: Line = {f"{prefix}loss": loss}
        if self.data.bytes_per_token and not self.config.loss:
            line[f"{prefix}bits_per_byte"] = loss / math.log(2) / self.data.bytes_per_token
        return line

    def _spent(self) -> float:
        by_time = self.history.seconds / 60 / (self.config.minutes or math.inf)
        return min(1.0, max(self.steps / self.max_steps, by_time))

    def _lr_factor(self) -> float:
        history = self.history
        # Under a time limit, the number of steps is forecast from the pace so far.
        steps = round(self.steps / history.spent if history.spent else min(self.max_steps, sys.maxsize))
        schedule = self.config.make_schedule(max(steps, 1))
        factor = float(schedule(self.steps))
        if not self.config.has_named_schedule:
            return factor
        # A finished run that is given more budget warms up again, and does not jump back to a high rate.
        return min(factor, history.rate_share + 1 / max(schedule.warmup, 1))  # type: ignore[attr-defined]

    def _checkpoint_is_due(self) -> bool:
        if self.checkpointer.run.out is None:
            return False
        if self.config.save_every:
            return self.steps % self.config.save_every == 0
        return self.history.seconds - self._saved_at >= 60 * self.config.save_minutes

    def _validation_is_due(self) -> bool:
        """After each tenth of the budget. A small corpus can be overfitted within the first, so that has more."""
        spent = self.history.spent
        if self.config.val_every:
            return spent >= 1 or self.steps % self.config.val_every == 0
        tenths, tenths_before = (math.floor(x * N_VALIDATIONS + 1e-9) for x in (spent, self._spent_before))
        if spent >= 1 or tenths > tenths_before:
            return True
        # After 2, 4, 8, ... epochs.
        epochs, epochs_before = (int(step / self.data.steps_per_epoch) for step in (self.steps, self.steps - 1))
        return tenths == 0 and epochs >= 2 and epochs.bit_length() > epochs_before.bit_length()

    def _log_is_due(self) -> bool:
        return self.steps % EXPERT_LOAD_STEPS == 0 or self.history.seconds >= self._logged_at + LOG_SECONDS


class _Clock:
    """The run's time and speed. It starts after this process's first step, which may compile kernels."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._start: float | None = None
        self._resumed_at, self._resumed_tokens = 0.0, 0
        self._stepping_seconds, self._stepping_tokens = 0.0, 0

    def seconds(self) -> float:
        """Since the run began, in this process and those before it."""
        if self._start is None:
            return self._history.seconds
        return max(self._history.seconds, time.perf_counter() - self._start)

    def pause(self) -> float | None:
        """Ends a stretch of steps, and gives its tokens a second."""
        now = time.perf_counter()
        if self._start is None:
            self._start = now - self._history.seconds
            return None
        seconds, tokens = now - self._resumed_at, self._history.tokens - self._resumed_tokens
        self._stepping_seconds += seconds
        self._stepping_tokens += tokens
        self._history.tokens_per_second = self._stepping_tokens / self._stepping_seconds
        return tokens / seconds

    def resume(self) -> None:
        self._resumed_at, self._resumed_tokens = time.perf_counter(), self._history.tokens

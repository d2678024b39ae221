"""The training step, written once for every model and backend."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NoReturn, cast

import numpy as np

from ..backends import Backend
from ..backends.operands import Array, DType, Status, accumulation_dtype
from ..backends.overrides import runs
from ..backends.signatures import checked_once
from ..checks import number, one_of, whole_number
from ..models import miniature
from ..models.transformer import BATCH_ROWS, Transformer
from ..nn import Model, Tensor
from ..nn.float8 import Float8State
from ..nn.paging import Pager
from .distributed import World
from .evaluation import total_loss
from .flat_buffers import FlatStorage, Layout
from .optimizers import AdamW, Muon, Optimizer
from .own_loss import OwnLoss
from .passes import LossFunction, Passes
from .schedules import Schedule
from .sharding import PagedStorage
from .stages import can_be_narrow, stage_units
from .updater import Read, Updater, moment_dtype


class Loss:
    """A step's mean loss. It stays on the device until `float` asks for it."""

    def __init__(self, backend: Backend, total: Array, n_targets: int) -> None:
        self._backend, self._total, self.n_targets = backend, total, n_targets

    def __float__(self) -> float:
        return float(self._backend.to_numpy(self._total)) / max(self.n_targets, 1)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return f"Loss({float(self):.6g})"


class Trainer:
    """Takes optimiser steps on a model.

    A batch is cut into micro-batches of `micro_batch_size` sequences, which saves memory and changes the result by
    rounding only. So many blocks as `recompute` keep no activations, and run twice instead.
    The whole gradient is clipped to `clip_norm`, unless that is None. `schedule` maps the step to a
    multiple of the optimiser's learning rate. `moments="bfloat16"` halves the optimiser's memory.
    `state="bfloat16"` keeps a language model's matrices, their gradients and by default their moments in 16 bits.

    `loss(model, *arrays)` replaces the model's own loss. It gets a step's arrays, cut along their first axis into
    micro-batches, and returns a Tensor with one loss a row. The step minimises their mean.

    In a `world` of several processes, each makes the same calls with the same whole batches, and computes its share.
    With `shard`, each also keeps only its share of the matrices and their gradients.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer | None = None,
        clip_norm: float | None = 1.0,
        *,
        loss: Callable[..., Tensor] | None = None,
        micro_batch_size: int | None = None,
        recompute: int = 0,
        schedule: Schedule | None = None,
        moments: str | None = None,
        state: str = "float32",
        shard: bool = False,
        world: World | None = None,
    ) -> None:
        model.check_trainable()
        self.model, self.schedule, self.steps, self.world = model, schedule, 0, world or World()
        self.optimizer = optimizer or AdamW()
        if not isinstance(self.optimizer, Optimizer):
            raise ValueError(f"optimizer must be one such as rb.AdamW(lr=3e-4), not {optimizer!r}.")
        if loss is not None and not callable(loss):
            raise ValueError(f"loss must be a function of the model and a batch's arrays, not {loss!r}.")
        self._objective: Any = model if loss is None else OwnLoss(model, loss)
        self.clip_norm = None if clip_norm is None else number("clip_norm", clip_norm)
        self.micro_batch_size = None if micro_batch_size is None else whole_number("micro_batch_size", micro_batch_size)
        self.recompute = whole_number("recompute", recompute, least=0)
        self._memory: Any = dict(moments=moments, state=state)
        self._wide, backend = accumulation_dtype(model.dtype), model.backend
        narrow, self.sharded = _is_narrow(model, state, shard), bool(shard) and self.world.size > 1
        kept, muon = moment_dtype(moments, state, model.dtype), isinstance(self.optimizer, Muon)
        trainable = [parameter for parameter in model.parameters().values() if parameter.trainable]
        if not trainable:
            raise ValueError("The model has no trainable parameter.")
        _check_alike(
            self.world,
            model=[parameter.shape for parameter in trainable],
            backend=backend.name,
            precision=model.precision,
            optimizer=self.optimizer,
            clip_norm=self.clip_norm,
            moments=kept,
            state=state,
            shard=self.sharded,
        )
        self._leave_other_shards()
        with backend.active():
            self._link, status = self.world.connect(backend), backend.zeros((len(Status),), self._wide)
            self._paged = None
            if (narrow or self.sharded) and any(stages := stage_units(cast(Transformer, model), muon, self.world.size)):
                storing = narrow, self.sharded, self.world, self._link, status
                self._paged = PagedStorage(cast(Transformer, model), stages, *storing)
                trainable = [parameter for parameter in trainable if parameter not in self._paged.gradients]
            layout = Layout(trainable, muon, self.world.size)
            self._storage = FlatStorage(model, layout)
            if self._paged:
                self._paged.gradients |= self._storage.gradients
            backend.footprint.release()  # where the weights lay before
            parts = layout, self._storage.flat, self._paged
            self._updater = Updater(model, *parts, self.optimizer, kept, self.world, self._link, status)
        self._mark_updated()
        self._first_key = int(np.random.SeedSequence(model.seed).generate_state(1)[0])
        self._prepared: tuple[object, Callable[..., None], Array] | None = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Trainer cannot be copied or pickled; copy the model, and make a new Trainer for it.")

    @property
    def learning_rate(self) -> float:
        """Of the next step."""
        return self.optimizer.lr * (self.schedule(self.steps) if self.schedule else 1.0)

    def step(self, *batch: Any, **named: Any) -> Loss:
        """One update, which reads nothing back from the device.

        A language model takes `inputs` and `targets`, integer arrays [batch, seq] where a target of -100 is ignored. A
        Network takes what its `fit` does, and a loss of your own takes any arrays with the same number of rows.
        """
        objective, backend = self._objective, self.model.backend
        batch = objective.check_batch(*batch, **named)
        n_losses, n_targets = objective.count(batch[-1])
        if backend.verify and self._prepared is None:
            self._rehearse(packed=objective is self.model and batch[0].shape != batch[1].shape)
        with backend.active():
            losses = self.advance(objective.loss, batch, n_losses, n_targets)
            return Loss(backend, backend.sum(losses), n_targets)

    def gradients(self, *batch: Any, **named: Any) -> dict[str, np.ndarray]:
        """What `step` would follow, before clipping, by the name of each trainable parameter. Nothing is updated."""
        model, backend, storage = self.model, self.model.backend, self._storage
        batch = self._objective.check_batch(*batch, **named)
        n_losses, n_targets = self._objective.count(batch[-1])
        with backend.active():
            self._attach()
            arrays = map(backend.asarray, (self._dropout_key(), *batch))
            losses = backend.zeros((n_losses,), self._wide)
            try:
                self._passes(self._objective.loss, losses, len(batch[0]), None)(*arrays)
                if self._link:
                    self._link.sum_for_all(storage.flat.gradients)
                found = {}
                for name, parameter in model.parameters().items():
                    if parameter in storage.gradients:
                        found[name] = backend.to_numpy(storage.gradients[parameter])
                    elif self._paged and parameter in self._paged.gradients:
                        found[name] = self._paged.assembled(parameter, self._paged.sums, for_all=True)
                return {name: x.astype(self._wide, copy=False) / (n_targets or 1) for name, x in found.items()}
            finally:
                storage.flat.gradients.fill(0)

    def _attach(self) -> None:
        """A recorded step holds the addresses of frozen parameters too, which another trainer may have moved."""
        if self._storage.attach():
            self._leave_other_shards()
            self._prepared = None
            if self._paged:
                self._paged.attach()

    def _leave_other_shards(self) -> None:
        """An earlier trainer may have sharded the model, whose weights this one takes over whole."""
        if not self.sharded:
            self.model.shards, self.model.writes = None, True

    def _mark_updated(self) -> None:
        for parameter in (self._paged or self._storage).gradients:
            parameter.weight.layouts.clear()

    def _dropout_key(self) -> np.ndarray:
        return np.array(((self._first_key + self.steps) % 2**31,), np.int32)  # the kernel scrambles it

    def _passes(self, loss: LossFunction, losses: Array, n_rows: int, exchange: Pager | None) -> Callable[..., None]:
        model, rounds = self.model, self._rounds(n_rows, self.micro_batch_size or n_rows, bool(self._paged))
        float8 = Float8State(model.backend, model.parameters().values()) if model.float8 else None
        return Passes(self._storage, self._paged, exchange, float8, loss, losses, rounds, self.recompute)

    def _rounds(self, n_rows: int, size: int, in_step: bool) -> list[slice | None]:
        """This process's micro-batches. If all must keep `in_step`, one with fewer than the others gets Nones."""
        rank, n_processes = self.world.rank, self.world.size
        first, stop = n_rows * rank // n_processes, n_rows * (rank + 1) // n_processes
        rounds: list[slice | None] = [slice(start, min(start + size, stop)) for start in range(first, stop, size)]
        return rounds + [None] * (math.ceil(math.ceil(n_rows / n_processes) / size) - len(rounds) if in_step else 0)

    def _rehearse(self, packed: bool) -> None:
        """Have the backend compile and verify a language model's kernels, by a step of two micro-batches."""
        # An optimiser of the user's own may have state, and a rate near zero would hide a wrong update.
        ours = type(self.optimizer).__module__ == AdamW.__module__
        optimizer = replace(self.optimizer, lr=0.01) if ours else AdamW()  # type: ignore[type-var]

        def step(small: Transformer) -> None:
            trainer = Trainer(small, optimizer, self.clip_norm, micro_batch_size=2, **self._memory)
            trainer.step(*miniature.batch(small.config, 3, packed))

        miniature.rehearse(self.model, f"training {optimizer} {self._memory} packed={packed}", step)

    def advance(self, loss: LossFunction, batch: tuple[np.ndarray, ...], n_losses: int, n_targets: int) -> Array:
        """One update by loss(run, *batch, losses), for a checked batch and an active backend.

        Returns the losses, which the next update overwrites.
        """
        storage, settings = self._storage, (loss, self.optimizer, self.clip_norm, self.micro_batch_size, self.recompute)
        key = [(x.shape, x.dtype) for x in batch], settings
        self._attach()
        if self._prepared is None or self._prepared[0] != key:
            self._prepared = None  # only the latest is kept, since each holds its memory
            tally = self.model.backend.zeros((n_losses + self._updater.n_slots,), self._wide)
            # The user's own code may run a block twice, so that its gradient is not complete after one backward.
            once = isinstance(self._objective, Transformer) and runs(self.model, Transformer.loss, Transformer.hidden)
            exchange = self._updater.exchange if once else None
            passes = self._passes(loss, tally[:n_losses], len(batch[0]), exchange)
            step = partial(_step, passes, self._updater, tally, self.optimizer, self.clip_norm)
            self._prepared = key, self.model.backend.repeatable(checked_once(step)), tally[:n_losses]
        controls = np.array((self.learning_rate, 1 / (n_targets or 1)), self._wide)
        try:
            self._prepared[1](controls, self._dropout_key(), *batch)
        except BaseException:
            storage.flat.gradients.fill(0)  # half a gradient must not leak into the next step
            if self._updater.exchange:
                self._updater.exchange.abandon()
            raise
        finally:
            self._mark_updated()
        self.steps += 1
        return self._prepared[2]

    def evaluate(self, *batch: Any, **named: Any) -> float:
        """The mean loss, without dropout and without an update."""
        batch = self._objective.check_batch(*batch, **named)
        model, objective, n_rows = self.model, self._objective, len(batch[0])
        # The model's own loss cuts its batch as it likes, unless memory is short.
        size = n_rows if objective is model and not self._paged else self.micro_batch_size or n_rows
        totals = []

        def run() -> None:
            with self.paging() as pager:
                for rows in self._rounds(n_rows, min(size, self._most_rows(batch)), self.sharded):
                    own: Any = tuple(x[rows or slice(1)] for x in batch)
                    if objective is model:
                        found = total_loss(model, own[0], own[1], pager=pager)[0]
                    else:
                        found = objective.total(own, size, pager)
                    totals.append(found if rows else 0.0)

        if self._paged:
            self.make_room()
            model.backend.transient(run)
        else:
            run()
        return sum(self.world.gather_all(sum(totals))) / max(objective.count(batch[-1])[1], 1)

    def make_room(self) -> None:
        """Where memory is short and the host's, frees the step's scratch for validating or saving."""
        if self._paged and self.model.backend.footprint.holds_host_copies:
            self._prepared = None

    def _most_rows(self, batch: tuple[np.ndarray, ...]) -> int:
        """Sharded processes must make equally many passes, so `total_loss` must not cut a round again."""
        return max(1, BATCH_ROWS // self._objective.count(batch[-1][:1])[0]) if self.sharded else len(batch[0])

    @contextmanager
    def paging(self) -> Iterator[Pager | None]:
        """The pager for passes without gradients, which every process of a sharded model must make alike."""
        if not (self.sharded and self._paged):
            yield None
            return
        with self.model.backend.active():
            self._attach()
            with self._paged.passes():
                yield self._paged

    def state(self) -> Iterator[tuple[str, np.ndarray]]:
        """All that a resume needs besides the weights, one named host tensor at a time.

        Every process must run through it, and only rank 0 gets the tensors.
        """
        layout = self.state_layout()
        for name, pieces in groupby(self.state_pieces(), lambda named: named[0]):
            yield name, np.concatenate([piece for _, piece in pieces]).reshape(layout[name][0])

    def state_pieces(self) -> Iterator[tuple[str, np.ndarray]]:
        """`state`, with each tensor flat and in pieces, so that a large one need not be held."""
        if self.world.rank == 0:
            yield "steps", np.array([self.steps], np.float64)
            yield "status", self.model.backend.to_numpy(self._updater.status)
        yield from self._updater.moment_pieces()

    def state_layout(self) -> dict[str, tuple[tuple[int, ...], DType]]:
        """The shapes and types of `state`, in its order, for a file whose header comes first."""
        status = self._updater.status
        counts = {"steps": ((1,), np.dtype(np.float64)), "status": (status.shape, status.dtype)}
        return counts | self._updater.moment_layout()

    def load_state(self, read: Read) -> None:
        """Go on from a `state` of any backend and number of processes. read(name, shape) gives one of its tensors."""

        def checked(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if (tensor := np.asarray(read(name, shape))).shape != shape:
                raise ValueError(f"The stored {name} has shape {tensor.shape}, but this trainer needs {shape}.")
            return tensor

        backend, status = self.model.backend, self._updater.status
        with backend.active():
            self._updater.load_moments(checked)
            status[...] = backend.asarray(checked("status", status.shape), status.dtype)
        self.steps = int(checked("steps", (1,))[0])

    @property
    def gradient_norm(self) -> float:
        """Of the last step, before clipping."""
        return self._read(Status.NORM)

    @property
    def skipped_updates(self) -> int:
        """Steps that changed nothing, because their gradient was not finite."""
        return int(self._read(Status.SKIPPED))

    @property
    def skipped_in_a_row(self) -> int:
        """How many of the latest steps had no finite gradient."""
        return int(self._read(Status.SKIPPED_IN_A_ROW))

    def _read(self, place: Status) -> float:
        return float(self.model.backend.to_numpy(self._updater.status)[place])


def _is_narrow(model: Model, state: str, shard: bool) -> bool:
    narrow = one_of("state", state, ("float32", "bfloat16")) == "bfloat16"
    if (narrow or shard) and not isinstance(model, Transformer):
        raise ValueError("state and shard are for language models.")
    if narrow and not can_be_narrow(model.backend, model.dtype):
        raise ValueError(f'state="bfloat16" needs precision="bfloat16" on this backend, not {model.precision}.')
    return narrow


def _check_alike(world: World, **settings: object) -> None:
    for rank, theirs in enumerate(everyone := world.gather_all(settings)):
        if odd := [name for name in settings if theirs[name] != everyone[0][name]]:
            raise ValueError(f"Processes that train together need the same {odd[0]}, but 0 and {rank} differ in it.")


def _step(
    passes: Callable[..., None],
    updater: Updater,
    tally: Array,
    optimizer: Optimizer,
    clip_norm: float | None,
    controls: Array,
    *key_and_batch: Array,
) -> None:
    """All that the device does in a step. What changes from one step to the next arrives from `controls` on."""
    if updater.n_slots:
        tally.fill(0)
    passes(*key_and_batch)
    updater(optimizer, clip_norm, controls, tally)

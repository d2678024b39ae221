"""The training step, written once for every model and backend."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ..backends import Backend
from ..backends.operands import Array, DType, Status, accumulation_dtype
from ..backends.signatures import checked_once
from ..checks import number, whole_number
from ..models import miniature
from ..models.transformer import Transformer
from ..nn import Model, Pass, Tensor
from ..nn.float8 import Float8State
from .distributed import World
from .evaluation import total_loss
from .flat_buffers import FlatStorage, Layout
from .optimizers import AdamW, Muon, Optimizer
from .own_loss import OwnLoss
from .schedules import Schedule
from .updater import Read, Updater

LossFunction = Callable[..., None]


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

    `loss(model, *arrays)` replaces the model's own loss. It gets a step's arrays, cut along their first axis into
    micro-batches, and returns a Tensor with one loss a row. The step minimises their mean.

    In a `world` of several processes, each makes the same calls with the same whole batches, and computes its share.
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
        moments: str = "float32",
        world: World | None = None,
    ) -> None:
        model.refuse_if_quantized("trained")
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
        self._moments = moments
        self._wide = accumulation_dtype(model.dtype)
        layout = Layout(model.parameters().values(), isinstance(self.optimizer, Muon), self.world.size)
        _check_alike(
            self.world,
            model=[parameter.shape for parameter in layout.starts],
            backend=model.backend.name,
            precision=model.precision,
            optimizer=self.optimizer,
            clip_norm=self.clip_norm,
            moments=moments,
        )
        with model.backend.active():
            self._storage = FlatStorage(model, layout)
            model.backend.footprint.release()  # where the weights lay before
            self._updater = Updater(model, layout, self._storage.flat, self.optimizer, moments, self.world)
        self._storage.mark_updated()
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
            if storage.attach():
                self._prepared = None
            arrays = map(backend.asarray, (self._dropout_key(), *batch))
            losses = backend.zeros((n_losses,), self._wide)
            try:
                self._passes(self._objective.loss, losses, len(batch[0]))(*arrays)
                self._updater.sum_gradients()
                found = {name: storage.gradients.get(parameter) for name, parameter in model.parameters().items()}
                return {name: backend.to_numpy(x) / (n_targets or 1) for name, x in found.items() if x is not None}
            finally:
                storage.flat.gradients.fill(0)

    def _dropout_key(self) -> np.ndarray:
        return np.array(((self._first_key + self.steps) % 2**31,), np.int32)  # the kernel scrambles it

    def _passes(self, loss: LossFunction, losses: Array, n_rows: int) -> Callable[..., None]:
        model = self.model
        float8 = Float8State(model.backend, model.parameters().values()) if model.float8 else None
        options = self._share(n_rows), self.micro_batch_size or n_rows, self.recompute
        return partial(_forward_and_backward, self._storage, float8, loss, losses, *options)

    def _rehearse(self, packed: bool) -> None:
        """Have the backend compile and verify a language model's kernels, by a step of two micro-batches."""
        # An optimiser of the user's own may have state, and a rate near zero would hide a wrong update.
        ours = type(self.optimizer).__module__ == AdamW.__module__
        optimizer = replace(self.optimizer, lr=0.01) if ours else AdamW()  # type: ignore[type-var]

        def step(small: Transformer) -> None:
            trainer = Trainer(small, optimizer, self.clip_norm, micro_batch_size=2, moments=self._moments)
            trainer.step(*miniature.batch(small.config, 3, packed))

        miniature.rehearse(self.model, f"training {optimizer} {self._moments} packed={packed}", step)

    def advance(self, loss: LossFunction, batch: tuple[np.ndarray, ...], n_losses: int, n_targets: int) -> Array:
        """One update by loss(run, *batch, losses), for a checked batch and an active backend.

        Returns the losses, which the next update overwrites.
        """
        storage, settings = self._storage, (loss, self.optimizer, self.clip_norm, self.micro_batch_size, self.recompute)
        key = [(x.shape, x.dtype) for x in batch], settings
        # A recorded step holds the addresses of frozen parameters too, which another trainer may have moved.
        if storage.attach() or self._prepared is None or self._prepared[0] != key:
            self._prepared = None  # only the latest is kept, since each holds its memory
            tally = self.model.backend.zeros((n_losses + self._updater.n_slots,), self._wide)
            passes = self._passes(loss, tally[:n_losses], len(batch[0]))
            step = partial(_step, passes, self._updater, tally, self.optimizer, self.clip_norm)
            self._prepared = key, self.model.backend.repeatable(checked_once(step)), tally[:n_losses]
        controls = np.array((self.learning_rate, 1 / (n_targets or 1)), self._wide)
        try:
            self._prepared[1](controls, self._dropout_key(), *batch)
        except BaseException:
            storage.flat.gradients.fill(0)  # half a gradient must not leak into the next step
            raise
        finally:
            storage.mark_updated()
        self.steps += 1
        return self._prepared[2]

    def evaluate(self, *batch: Any, **named: Any) -> float:
        """The mean loss, without dropout and without an update."""
        batch = self._objective.check_batch(*batch, **named)
        own = tuple(x[self._share(len(x))] for x in batch)
        if not len(own[0]):
            total = 0.0
        elif self._objective is self.model:
            total = total_loss(self.model, *own)[0]
        else:
            total = self._objective.total(own, self.micro_batch_size or len(own[0]))[0]
        return sum(self.world.gather_all(total)) / max(self._objective.count(batch[-1])[1], 1)

    def _share(self, n: int) -> slice:
        """This process's sequences of a batch."""
        rank, size = self.world.rank, self.world.size
        return slice(n * rank // size, n * (rank + 1) // size)

    def state(self) -> Iterator[tuple[str, np.ndarray]]:
        """All that a resume needs besides the weights, one named host tensor at a time.

        Every process must run through it, and only rank 0 gets the tensors.
        """
        if self.world.rank == 0:
            yield "steps", np.array([self.steps], np.float64)
            yield "status", self.model.backend.to_numpy(self._updater.status)
        yield from self._updater.moments()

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


def _forward_and_backward(
    storage: FlatStorage,
    float8: Float8State | None,
    loss: LossFunction,
    losses: Array,
    share: slice,
    size: int,
    recompute: int,
    dropout_key: Array,
    *batch: Array,
) -> None:
    """Sums the gradients of this process's share of the batch, `size` rows at a time."""
    model, n = storage.model, len(batch[0])
    each, unwritten = len(losses) // n, set(storage.stale)
    with float8.step() if float8 else nullcontext():
        for start in range(share.start, share.stop, size):
            run = Pass(model.backend, model.dtype, storage.gradients, dropout_key, start * each, recompute=recompute)
            run.unwritten, run.float8 = unwritten, float8
            if (stop := min(start + size, share.stop)) - start == n:
                loss(run, *batch, losses)
            else:
                loss(run, *(array[start:stop] for array in batch), losses[start * each : stop * each])
            run.backward()
    for parameter in unwritten:  # no pass used it
        storage.gradients[parameter].fill(0)

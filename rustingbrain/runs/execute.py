"""Takes a model through a run. `train`, `lm.fit` and `finetune` differ only in the model and the data."""

import math
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from ..formats import adapter as adapter_format
from ..formats import adapter_base, checkpoints
from ..progress import progress_bar, say
from ..training.memory_plan import MemoryPlan, plan_memory
from ..training.trainer import Trainer
from . import logging
from .checkpoint import Checkpointer, read_progress, restore, restore_optimizer
from .config import RunConfig, resolve
from .history import History
from .run import Run
from .settings import flattened
from .step_loop import DivergedError, StepLoop
from .training_data import TrainingData

if TYPE_CHECKING:
    from ..api.lm import TransformerLm


def execute(lm: "TransformerLm", data: TrainingData, run: Run) -> History:
    """Resolves the config, restores the checkpoint if there is one, trains, and saves the result."""
    world, config = run.world, run.config
    if not run.checkpoint:
        config = replace(config, tokens_before=lm.tokens_trained, lora=bool(lm.adapter_config))
    if config.merge and not lm.adapter_config:
        raise ValueError("merge is for a model with an adapter. Call add_adapter first.")
    if config.patience and data.validation is None:
        raise ValueError("patience needs data to validate on, and none is held out.")
    config = resolve(config, lm.config, data)

    history, progress = read_progress(run.checkpoint, data, config) if run.checkpoint else (History(), {})
    machine = {"backend": lm.backend.name, "precision": lm.precision, "processes": world.size}
    # The same micro-batches give the same bits.
    max_micro_batch = progress.get("micro_batch_size") if progress.get("machine") == machine else None
    plan = plan_memory(lm, lm.backend, lm.dtype, config.step_settings(data.shape), world, max_micro_batch)
    config = replace(config, state=plan.state, moments=config.moments or plan.state)
    run.record.settings = flattened(config)
    lm.tokenizer = data.tokenizer
    if run.checkpoint and (lm.adapter_config or not plan.shard):
        restore(lm, run.checkpoint)
    base_digest = adapter_base.digest(lm) if lm.adapter_config and run.folder else ""
    _settle_source(lm, run, config, base_digest)
    if lm.quantize and run.out and lm.source is None:
        raise ValueError(
            "An adapter on quantized weights needs its base in a folder that lasts, which a checkpoint is not. "
            "Save the exact model to a folder of its own, and start from that."
        )
    if run.progress:
        say(lm.where + (f"; {world.size} processes" if world.size > 1 else ""))
        say(f"{lm.n_parameters:,} parameters; {data.description}")
        say(plan.summary())

    facts = {"data": data.fingerprint, "machine": machine, "micro_batch_size": plan.micro_batch_size}
    facts["whole_examples"] = True  # see read_progress
    checkpointer = Checkpointer(lm, run, config, data, history, facts, base_digest)
    checkpointer.last_loss = progress.get("val_loss")
    better = None
    with closing(checkpointer), run.signal.deferred(has_checkpoints=run.out is not None):
        try:
            _train(lm, data, run, config, plan, checkpointer)
        except DivergedError:
            checkpointer.choose_weights(last_loss=math.inf)
            raise
        if not history.interrupted:
            better = checkpointer.choose_weights(checkpointer.last_loss)
            checkpointer.save_result()
        checkpointer.count_tokens()
        world.barrier()
    run.signal.received = run.signal.received or history.interrupted  # perhaps only another process got it
    if run.progress:
        say(logging.summary(history, run.out, better))
    return history


def _settle_source(lm: "TransformerLm", run: Run, config: RunConfig, base_digest: str) -> None:
    """Leaves `lm.source` set only if the run's adapter can rely on finding its base there."""
    if not lm.adapter_config:
        lm.source = None
    elif run.out and lm.source:
        if not config.merge:
            adapter_format.check_destination(run.out, lm.source, overwrite=True)
        # Users delete a run's checkpoints when it is over.
        usable = not checkpoints.is_checkpoint(lm.source)
        if usable and run.folder:
            usable = adapter_format.claim_base(lm.source, lm, base_digest)
        if not run.world.broadcast(usable):
            lm.source = None


def _train(
    lm: "TransformerLm", data: TrainingData, run: Run, config: RunConfig, plan: MemoryPlan, checkpointer: Checkpointer
) -> None:
    history = checkpointer.history
    trainer = Trainer(
        lm,
        config.make_optimizer(),
        config.clip_norm,
        loss=config.loss,
        micro_batch_size=plan.micro_batch_size,
        recompute=plan.recompute,
        moments=config.moments,
        state=plan.state,
        shard=plan.shard,
        world=run.world,
    )
    trainer.steps = config.first_step
    if run.checkpoint:
        if plan.shard and not lm.adapter_config:  # only now is there a place for this process's share
            restore(lm, run.checkpoint)
        restore_optimizer(trainer, run.checkpoint)
        if run.progress:
            say(f"Resuming after step {history.steps:,}")
    checkpointer.begin()
    with progress_bar(run.progress) as show:
        logger = logging.Logger(show, run.folder, history.steps)
        StepLoop(trainer, data, config, history, run, logger, checkpointer).run()

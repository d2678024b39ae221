"""Every setting of a run, and every default.

A field of `RunConfig` is a keyword in Python, a flag and a key of a TOML file. A constant default is the field's own.
One that depends on the model, its weights or the data is None there, and `resolve` fills it in.

The command line builds its help from this module, which therefore imports nothing heavy.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from ..checks import known_names, number, one_of, whole_number
from ..models import presets
from ..models.config import LmConfig, RopeScaling
from ..training.schedules import Schedule, WarmupCosine, WarmupStableDecay

if TYPE_CHECKING:
    from ..training.memory_plan import StepSettings
    from ..training.optimizers import Optimizer
    from .training_data import TrainingData

Kind = Literal["train", "fit", "finetune"]
"""The entry point that began a run: `rb.train`, `lm.fit` or `rb.finetune`."""

BUDGETS = ("steps", "tokens", "minutes", "epochs")
OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon", "adam": "Adam", "sgd": "SGD"}
SCHEDULES = ("cosine", "wsd")
SCHEDULE_CLASSES = {"warmupcosine": WarmupCosine, "warmupstabledecay": WarmupStableDecay}
MAX_STEP_TOKENS = 1 << 26

DEFAULT_STEPS = 2000
MAX_DEFAULT_EPOCHS, MIN_DEFAULT_STEPS = 12, 30
"""A small corpus gets fewer steps, because a model that sees it more often than this memorises it."""
FINETUNE_EPOCHS = 3
FINETUNE_SEQ_LEN = 512
"""For plain text."""
LORA_RANK = 16

PRETRAINED_RATIO = 4
"""Weights count as pretrained if they have seen more than this many times the tokens that the run will add."""
PRETRAINED_LR_FACTOR = 0.1
"""Of the learning rate for training from scratch, which would undo what the model knows."""
LORA_LR_FACTOR, MIN_LORA_LR = 2 / 3, 2e-4
"""Likewise for an adapter, whose best rate falls more slowly with the model's width. On SmolLM2-135M-Instruct, the full
rate spoilt plain answers after tuning on tool calls, and a third of it learnt only half of a new set of facts."""
MAX_MUON_COST = 1.5
"""Muon's FLOPs as a multiple of the model's. At 1.3, which is the `moe` preset's, it still wins by the clock."""

WARMUP_FRACTION, MUON_WARMUP_FRACTION, MAX_WARMUP = 0.15, 0.02, 1000
WSD_DECAY_FRACTION = 0.6


@dataclass(frozen=True)
class RunConfig:
    """A field with `Annotated` is a setting that users give, and the text is its help."""

    kind: Kind = "train"

    # The budget. A run ends with the first of these that is spent.
    steps: Annotated[int | None, "Train for this many optimiser steps."] = None
    tokens: Annotated[int | None, "Train on this many tokens."] = None
    minutes: Annotated[float | None, "Train for this long."] = None
    epochs: Annotated[int | None, "Train for this many passes over the data."] = None

    # The step.
    batch_size: Annotated[int, "Sequences, or examples, a step over all processes; the preset's, or 8."] = 8
    seq_len: Annotated[int | None, "Tokens a sequence, or the most in an example."] = None
    optimizer: Annotated[Any, "adamw or muon; by default Muon from scratch, unless the batch is too small."] = None
    lr: Annotated[float | None, "The peak learning rate; by default it follows the model's width."] = None
    weight_decay: Annotated[float | None, "Of matrices; 0.1 by default."] = None
    clip_norm: Annotated[float | None, "The gradient's largest norm; 1 by default."] = 1.0
    moments: Annotated[str | None, "float32, or bfloat16 to halve the optimiser's memory; as the state."] = None
    state: Annotated[str | None, "float32, or bfloat16 for 16-bit weights and gradients; planned by default."] = None
    shard: Annotated[bool | None, "Each process keeps only its share of the model; planned by default."] = None
    schedule: Annotated[Any, "cosine (AdamW's default), or wsd (Muon's): stay, and fall over the last 60%."] = None
    warmup: Annotated[int | None, "Steps of warm-up; by default 15% of the run, 2% with Muon, at most 1000."] = None
    micro_batch_size: Annotated[int | None, "Sequences at a time (gradient accumulation); planned by default."] = None
    recompute: Annotated[int | None, "Blocks to recompute (activation checkpointing); planned by default."] = None

    loss: Any = None
    """A loss of the user's own, as `Trainer` takes it."""

    # Validation and checkpoints.
    val_every: Annotated[int | None, "Steps between validations; by default each tenth of the run."] = None
    patience: Annotated[int | None, "Stop after so many validations with no better loss, and keep the best."] = None
    save_every: Annotated[int | None, "Steps between checkpoints, in place of --save-minutes."] = None
    save_minutes: Annotated[float, "Minutes between checkpoints; 15 by default."] = 15.0
    keep: Annotated[int, "The latest checkpoints to keep, besides the best; 3 by default."] = 3

    # The data.
    text: Sequence[Path] = ()
    """The files and folders to train on. `finetune` calls them `data`."""
    tokenizer: Annotated[Any, "bpe (the default), byte, char or the path of a tokenizer.json."] = None
    val: Annotated[Any, "Validate on this text, and hold out none of the rest. It may be repeated."] = None
    val_fraction: Annotated[float, "The fraction of the data to hold out; 0.05 by default."] = 0.05
    text_field: Annotated[str | None, "Where the text is, in JSONL and Parquet."] = None
    chat_template: Annotated[str | None, "In place of the model's: default, chatml or a Jinja file."] = None
    encoding: Annotated[str, "Of the text files; utf-8 by default."] = "utf-8"

    # The model.
    preset: Annotated[str, "tiny (the default), small, base, medium, large, xl, 7b, moe or moe-large."] = "tiny"
    architecture: Mapping[str, Any] = field(default_factory=dict)
    """Fields of LmConfig, which override the preset's."""
    model: str | None = None
    """The folder or Hub name that `finetune` starts from."""
    seed: Annotated[int, "Of the starting weights, the batches and dropout; 0 by default."] = 0
    backend: Annotated[Any, "auto (the default), cpu, cuda or cuda:N."] = "auto"
    precision: Annotated[str, "auto (the default), float32, bfloat16 or float8."] = "auto"
    threads: Annotated[int | None, "Limit the CPU backend; by default it takes every usable core."] = None

    # LoRA.
    lora: Annotated[bool, "Train an adapter (the default), or with --full all weights."] = False
    rank: Annotated[int, f"Of the adapter; {LORA_RANK} by default."] = LORA_RANK
    alpha: Annotated[float | None, "Scales the adapter by alpha / rank; twice the rank by default."] = None
    targets: Annotated[Any, "The projections to adapt, such as q_proj,v_proj or experts."] = None
    quantize: Annotated[str | None, "int8 holds the frozen weights under an adapter in 8 bits."] = None
    merge: Annotated[bool, "Save a whole model with the adapter merged in."] = False

    # Facts about the run's start, which a resumed run must not derive anew.
    first_step: int = 0
    """A model's second run starts at a later step, and so draws other batches and dropout masks."""
    tokens_before: int | None = None
    """How many tokens the weights had been trained on. None if that is unknown, as for a published model."""
    n_shares: int = 1
    """The number of processes that examples are packed for."""

    def __post_init__(self) -> None:
        whole_number("keep", self.keep)
        whole_number("seed", self.seed, least=0)
        for name in ("steps", "tokens", "epochs", "seq_len", "micro_batch_size", "save_every", "val_every", "patience"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        for name in ("warmup", "recompute"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least=0)
        for name in ("minutes", "clip_norm"):
            if getattr(self, name) is not None:
                number(name, getattr(self, name))
        whole_number("batch_size", self.batch_size, most=MAX_STEP_TOKENS // (self.seq_len or 1))
        number("save_minutes", self.save_minutes)
        number("val_fraction", self.val_fraction, zero=True, below=1)
        for name in ("moments", "state"):
            if getattr(self, name) is not None:
                one_of(name, getattr(self, name), ("float32", "bfloat16"))
        for name in ("encoding", "text_field", "chat_template"):
            if not isinstance(value := getattr(self, name), str) and (value is not None or name == "encoding"):
                raise ValueError(f"{name} must be a name, not {value!r}.")
        for name, flag in {"lora": self.lora, "merge": self.merge, "shard": self.shard or False}.items():
            if flag not in (True, False):
                raise ValueError(f"{name} must be true or false, not {flag!r}.")
        self.make_optimizer()
        self.make_schedule(steps=1)

    @classmethod
    def from_settings(cls, kind: Kind, settings: Mapping[str, Any]) -> "RunConfig":
        """From flat settings, as users give them and as run.json stores them."""
        own = {field.name: settings[field.name] for field in fields(cls) if field.name in settings}
        own["architecture"] = {field.name: settings[field.name] for field in fields(LmConfig) if field.name in settings}
        if kind == "train":
            own.setdefault("batch_size", presets.preset(own.get("preset", cls.preset)).batch_size)
        if kind == "finetune":
            own.setdefault("lora", True)
        own["kind"] = kind
        return cls(**own)

    def model_config(self) -> LmConfig:
        """The preset's shape with `architecture` applied. Until there is a tokenizer, vocab_size is a bound."""
        shape = dict(vars(presets.preset(self.preset).config))
        given = dict(self.architecture)
        if self.seq_len:
            shape["max_seq_len"] = self.seq_len
        if "n_heads" in given and whole_number("n_heads", given["n_heads"]) % shape["n_kv_heads"]:
            shape["n_kv_heads"] = None
        if given.get("n_experts") == 0:
            shape["expert_d_ff"] = None
        scaling = given.get("rope_scaling")
        if isinstance(scaling, int | float):
            given["rope_scaling"] = RopeScaling(scaling)
        elif isinstance(scaling, dict):
            known_names("field of rope_scaling", scaling, [field.name for field in fields(RopeScaling)])
            given["rope_scaling"] = RopeScaling(**dict[str, Any](factor=0.0) | scaling)
        return LmConfig(**shape | given)

    def text_seq_len(self, model: LmConfig, n_tokens: int | None = None) -> int:
        """The length of the sequences that a corpus of `n_tokens` is cut into."""
        if self.seq_len is None and self.kind == "train":
            return model.max_seq_len
        if self.seq_len is None and self.kind == "finetune" and n_tokens is not None:
            return max(1, min(FINETUNE_SEQ_LEN, model.max_seq_len, n_tokens - 1))
        return model.checked_seq_len(self.seq_len)

    def max_steps(self, tokens_per_step: int) -> float:
        """Of a resolved config. Infinite if minutes are the only budget."""
        by_tokens = math.ceil(self.tokens / tokens_per_step) if self.tokens else math.inf
        return min(self.steps or math.inf, by_tokens)

    def make_optimizer(self) -> "Optimizer":
        """`optimizer` is a name, an Optimizer, or a dict of a name and its arguments."""
        from ..training import optimizers

        overrides = {name: getattr(self, name) for name in ("lr", "weight_decay") if getattr(self, name) is not None}
        chosen: Any = "adamw" if self.optimizer is None else self.optimizer
        if isinstance(chosen, optimizers.Optimizer):
            return replace(chosen, **overrides) if overrides and is_dataclass(chosen) else chosen
        arguments = dict(chosen) if isinstance(chosen, dict) else {"name": chosen}
        name = one_of("optimizer", str(arguments.pop("name", None)).lower(), OPTIMIZERS)
        kind = getattr(optimizers, OPTIMIZERS[name])
        known_names(f"argument of {name}", arguments, [field.name for field in fields(kind)])
        arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
        return kind(**arguments | overrides)

    @property
    def uses_muon(self) -> bool:
        from ..training.optimizers import Muon

        return isinstance(self.make_optimizer(), Muon)

    @property
    def has_named_schedule(self) -> bool:
        """A named schedule is stretched over the run's budget. Any other is followed as it is."""
        return not (callable(self.schedule) or isinstance(self.schedule, dict))

    def make_schedule(self, steps: int) -> Schedule:
        """For a run of `steps`. `schedule` is a name, a function of the step, or the record of one of our classes."""
        if not self.has_named_schedule:
            if self.warmup is not None:
                raise ValueError("warmup is for the schedules cosine and wsd. Any other schedule has its own.")
            if callable(self.schedule):
                return self.schedule
            arguments = dict(self.schedule)
            kind = SCHEDULE_CLASSES[one_of("the schedule's name", arguments.pop("name", None), SCHEDULE_CLASSES)]
            known_names("argument of the schedule", arguments, [field.name for field in fields(kind)])
            return kind(**{"steps": steps} | arguments)
        warmup = self.warmup
        if warmup is None:
            fraction = MUON_WARMUP_FRACTION if self.uses_muon else WARMUP_FRACTION
            warmup = min(math.ceil(steps * fraction), MAX_WARMUP)
        if self.schedule is not None and one_of("schedule", self.schedule, SCHEDULES) == "wsd":
            return WarmupStableDecay(steps, warmup, decay=WSD_DECAY_FRACTION)
        return WarmupCosine(steps, warmup)

    def step_settings(self, shape: tuple[int, int]) -> "StepSettings":
        """What the memory plan needs to know, for batches of this shape."""
        from ..training.memory_plan import StepSettings

        choices = self.micro_batch_size, self.recompute, self.precision == "float8", self.state, self.shard
        return StepSettings(shape[0], shape[1], self.make_optimizer(), self.moments, *choices)


def resolve(config: RunConfig, model: LmConfig, data: "TrainingData | None" = None) -> RunConfig:
    """Fills in the budget, optimiser, learning rate and schedule. What is already set stays.

    Without `data`, as for a dry run, the corpus is taken to be large.
    """
    batch_size, seq_len = data.shape if data else (config.batch_size, config.text_seq_len(model))
    tokens_per_step = batch_size * seq_len
    if config.kind != "finetune":  # there it is a limit on examples, and not the batches' length
        config = replace(config, seq_len=seq_len)
    config = replace(config, steps=_steps(config, data, tokens_per_step))
    pretrained = _is_pretrained(config, tokens_per_step)

    if config.optimizer is None:
        from_scratch = not (pretrained or config.lora)
        config = replace(config, optimizer=faster_optimizer(model, tokens_per_step) if from_scratch else "adamw")
    # An Optimizer brings its own learning rate, and a dict of arguments may.
    has_lr = "lr" in config.optimizer if isinstance(config.optimizer, dict) else not isinstance(config.optimizer, str)
    if config.lr is None and not has_lr:
        if config.lora:
            lr = max(LORA_LR_FACTOR * default_learning_rate(model.d_model), MIN_LORA_LR)
        elif pretrained:
            lr = PRETRAINED_LR_FACTOR * default_learning_rate(model.d_model)
        else:
            lr = default_learning_rate(model.d_model, config.uses_muon)
        config = replace(config, lr=lr)
    if config.schedule is None:
        config = replace(config, schedule="wsd" if config.uses_muon else "cosine")
    return config


def _steps(config: RunConfig, data: "TrainingData | None", tokens_per_step: int) -> int | None:
    """The budget in steps, with `epochs` converted. None if only tokens or minutes limit the run."""
    if not any(getattr(config, name) for name in BUDGETS):
        if data is None:
            return DEFAULT_STEPS
        if config.kind == "finetune":
            return data.steps_in(FINETUNE_EPOCHS)
        if config.tokens_before is None:
            return min(DEFAULT_STEPS, data.steps_in(FINETUNE_EPOCHS))
        return min(DEFAULT_STEPS, max(data.steps_in(MAX_DEFAULT_EPOCHS), MIN_DEFAULT_STEPS))
    if data is None or config.epochs is None:
        return config.steps
    if config.epochs * data.steps_per_epoch > 2 * config.max_steps(tokens_per_step):
        return config.steps  # another budget ends the run long before, so the epochs need not be counted
    steps = data.steps_in(config.epochs)
    return min(steps, config.steps or steps)


def _is_pretrained(config: RunConfig, tokens_per_step: int) -> bool:
    """Whether the weights hold more than this run could teach them, so that it must change them gently."""
    if config.tokens_before is None:
        return True
    if config.kind == "finetune":
        return config.tokens_before > 0
    steps = config.max_steps(tokens_per_step)
    if steps == math.inf:  # the pace is not known yet
        steps = DEFAULT_STEPS
    return config.tokens_before > PRETRAINED_RATIO * steps * tokens_per_step


def default_learning_rate(d_model: int, muon: bool = False) -> float:
    """From scratch. Under Adam a layer's output moves in proportion to its width, under Muon to its root."""
    return min(0.035 / math.sqrt(d_model) if muon else 0.3 / d_model, 5e-3)


def faster_optimizer(model: LmConfig, tokens_per_step: int) -> str:
    """Muon costs the same in every step, about 17 * d_model FLOP for each of its weights, however small the batch."""
    from ..models.transformer import Layers

    layers = Layers(model)
    hidden = sum(p.size for p in layers.parameters().values() if p.is_matrix and p.hidden)
    cost = 17 * model.d_model * hidden / (6 * layers.n_active_parameters * tokens_per_step)
    return "muon" if cost < MAX_MUON_COST else "adamw"

"""How a run trains. With LmConfig these fields are the one schema behind keywords, flags and TOML files.

The command line builds its help from this module, which therefore imports nothing heavy.
"""

import math
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from ..checks import known_names, number, one_of, whole_number

if TYPE_CHECKING:
    from ..models.config import LmConfig
    from .optimizers import Optimizer

DEFAULT_STEPS = 2000
BUDGETS = ("steps", "tokens", "minutes")
OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon", "adam": "Adam", "sgd": "SGD"}
SCHEDULES = ("cosine", "wsd")
MAX_STEP_TOKENS = 1 << 26
MAX_MUON_COST = 1.5
"""Muon's products as a multiple of the model's. At 1.3, which is the `moe` preset's, it still wins by the clock."""


def default_learning_rate(d_model: int, muon: bool = False) -> float:
    """Under Adam a layer's output moves in proportion to its width, and under Muon to the root of that."""
    return min(0.035 / math.sqrt(d_model) if muon else 0.3 / d_model, 5e-3)


def faster_optimizer(config: "LmConfig", tokens_per_step: int) -> str:
    """Muon costs the same in every step, about 17 * d_model FLOP for each of its weights, however small the batch."""
    from ..models.transformer import Layers

    layers = Layers(config)
    hidden = sum(p.size for p in layers.parameters().values() if p.is_matrix and p.hidden)
    cost = 17 * config.d_model * hidden / (6 * layers.n_active_parameters * tokens_per_step)
    return "muon" if cost < MAX_MUON_COST else "adamw"


@dataclass(frozen=True)
class RunSettings:
    """A run ends with the first of its budgets to be spent."""

    steps: Annotated[int | None, f"Optimiser steps; {DEFAULT_STEPS} if no budget is given."] = None
    tokens: Annotated[int | None, "Train on this many tokens."] = None
    minutes: Annotated[float | None, "Train for this long."] = None
    batch_size: Annotated[int, "Sequences a step, over all processes."] = 8
    seq_len: Annotated[int | None, "Tokens a sequence."] = None
    optimizer: Annotated[Any, "adamw or muon; train takes Muon unless the batch is too small to pay for it."] = "adamw"
    lr: Annotated[float | None, "The peak learning rate; by default it follows the model's width."] = None
    weight_decay: Annotated[float | None, "Of matrices; 0.1 by default."] = None
    clip_norm: Annotated[float | None, "The gradient's largest norm; 1 by default."] = 1.0
    moments: Annotated[str, "float32, or bfloat16 to halve the optimiser's memory."] = "float32"
    schedule: Annotated[str | None, "cosine (AdamW's default), or wsd (Muon's): stay, and fall over the last 60%."] = (
        None
    )
    warmup: Annotated[int | None, "Steps of warm-up; by default 15% of the run, 2% with Muon, at most 1000."] = None
    micro_batch_size: Annotated[int | None, "Sequences at a time; by default the memory plan decides."] = None
    recompute: Annotated[int | None, "Blocks to run again in the backward; by default the memory plan decides."] = None
    save_every: Annotated[int | None, "Steps between checkpoints, in place of --save-minutes."] = None
    save_minutes: Annotated[float, "Minutes between checkpoints; 15 by default."] = 15.0
    keep: Annotated[int, "The latest checkpoints to keep, besides the best; 3 by default."] = 3

    def __post_init__(self) -> None:
        def given(*names: str) -> list[str]:
            return [name for name in names if getattr(self, name) is not None]

        for name in ("batch_size", "keep", *given("steps", "tokens", "seq_len", "micro_batch_size", "save_every")):
            whole_number(name, getattr(self, name))
        whole_number("batch_size", self.batch_size, most=MAX_STEP_TOKENS // (self.seq_len or 1))
        for name in given("warmup", "recompute"):
            whole_number(name, getattr(self, name), least=0)
        for name in ("save_minutes", *given("minutes", "clip_norm")):
            number(name, getattr(self, name))
        one_of("moments", self.moments, ("float32", "bfloat16"))
        for name in given("schedule"):
            one_of(name, self.schedule, SCHEDULES)
        self.make_optimizer()

    def completed(self, config: "LmConfig") -> "RunSettings":
        """With the defaults that depend on the model. An optimizer of None becomes the faster one."""
        steps = self.steps if self.steps or self.tokens or self.minutes else DEFAULT_STEPS
        seq_len = config.checked_seq_len(self.seq_len)
        optimizer = faster_optimizer(config, self.batch_size * seq_len) if self.optimizer is None else self.optimizer
        chosen = replace(self, steps=steps, seq_len=seq_len, optimizer=optimizer)
        if chosen.lacks_rate:
            chosen = replace(chosen, lr=default_learning_rate(config.d_model, chosen.uses_muon))
        return replace(chosen, schedule=self.schedule or ("wsd" if chosen.uses_muon else "cosine"))

    @property
    def lacks_rate(self) -> bool:
        """An Optimizer brings its own rate, and a dict of arguments may."""
        named = isinstance(self.optimizer, str) or (isinstance(self.optimizer, dict) and "lr" not in self.optimizer)
        return named and self.lr is None

    @cached_property
    def uses_muon(self) -> bool:
        from .optimizers import Muon

        return isinstance(self.make_optimizer(), Muon)

    @property
    def most_steps(self) -> float:
        """Infinite under a budget of minutes alone."""
        by_tokens = math.ceil(self.tokens / (self.batch_size * (self.seq_len or 1))) if self.tokens else math.inf
        return min(self.steps or math.inf, by_tokens)

    def make_optimizer(self) -> "Optimizer":
        """`optimizer` is a name, an Optimizer, or a dict of a name and its arguments."""
        from . import optimizers

        own = {name: getattr(self, name) for name in ("lr", "weight_decay") if getattr(self, name) is not None}
        chosen: Any = "adamw" if self.optimizer is None else self.optimizer
        if isinstance(chosen, optimizers.Optimizer):
            return replace(chosen, **own) if own and is_dataclass(chosen) else chosen
        arguments = dict(chosen) if isinstance(chosen, dict) else {"name": chosen}
        name = arguments.pop("name", None)
        kind = getattr(optimizers, OPTIMIZERS[one_of("optimizer", str(name).lower(), OPTIMIZERS)])
        known_names(f"argument of {name}", arguments, [field.name for field in fields(kind)])
        return kind(**{key: tuple(x) if isinstance(x, list) else x for key, x in arguments.items()} | own)


@dataclass(frozen=True)
class TextSettings:
    """How text becomes tokens."""

    tokenizer: Annotated[Any, "bpe (the default), byte, char or the path of a tokenizer.json."] = "bpe"
    val: Annotated[Any, "Validate on this text, and hold out none of the rest. It may be repeated."] = None
    val_fraction: Annotated[float, "The share of the text to hold out; 0.05 by default."] = 0.05
    text_field: Annotated[str | None, "Where the text is, in JSONL and Parquet."] = None
    encoding: Annotated[str, "Of the text files; utf-8 by default."] = "utf-8"

    def __post_init__(self) -> None:
        number("val_fraction", self.val_fraction, zero=True, below=1)
        for name, value in {"encoding": self.encoding, "text_field": self.text_field or ""}.items():
            if not isinstance(value, str):
                raise ValueError(f"{name} must be a name, not {value!r}.")


@dataclass(frozen=True)
class ModelSettings:
    """Which model is made, and where."""

    preset: Annotated[str, "tiny (the default), small, base, medium, large, xl, moe or moe-large."] = "tiny"
    seed: Annotated[int, "Of the starting weights, the batches and dropout; 0 by default."] = 0
    backend: Annotated[Any, "auto (the default), cpu, cuda or cuda:N."] = "auto"
    precision: Annotated[str, "auto (the default), float32 or bfloat16."] = "auto"
    threads: Annotated[int | None, "Limit the CPU backend; by default it takes every usable core."] = None

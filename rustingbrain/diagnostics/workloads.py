"""The models and batches that benchmarks time, and the arithmetic that they take."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..api.jobs import plan
from ..api.lm import TransformerLm
from ..backends import Backend
from ..models.config import LmConfig
from ..models.presets import PRESETS
from ..runs.config import RunConfig
from ..training.optimizers import AdamW, Optimizer
from ..training.trainer import Trainer


@dataclass(frozen=True)
class Workload:
    config: LmConfig
    batch_size: int
    seq_len: int
    micro_batch_size: int | None = None
    optimizer: Optimizer = AdamW(lr=1e-4)  # noqa: RUF009 (it is frozen)
    recompute: int = 0
    moments: str | None = None
    state: str = "float32"

    @property
    def tokens(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def active_weights(self) -> int:
        """The matrix entries that one token is multiplied by, the head's included."""
        config, heads = self.config, self.config.heads
        experts = config.n_experts + 3 * config.experts_per_token * config.expert_hidden
        ffn = sum(experts if config.has_experts(layer) else 3 * config.hidden for layer in range(config.n_layers))
        return config.d_model * (config.n_layers * (heads.width + heads.q_width) + ffn + config.vocab_size)

    @property
    def flops_per_token(self) -> int:
        """Of a training step: 6 for each active weight, and 6 * seq_len * q_width a layer for causal attention."""
        return 6 * (self.active_weights + self.config.n_layers * self.seq_len * self.config.heads.q_width)

    def batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        ids = np.random.default_rng(step).integers(self.config.vocab_size, size=(self.batch_size, self.seq_len + 1))
        return np.ascontiguousarray(ids[:, :-1]), np.ascontiguousarray(ids[:, 1:])

    def trainer(self, backend: str | Backend, precision: str) -> Trainer:
        lm = TransformerLm(self.config, backend, precision)
        options: Any = dict(micro_batch_size=self.micro_batch_size, recompute=self.recompute, moments=self.moments)
        return Trainer(lm, self.optimizer, clip_norm=1.0, state=self.state, **options)

    @classmethod
    def of_train(cls, backend: Backend, precision: str, settings: dict[str, Any]) -> "Workload":
        """The step that `rb.train` would take with these settings, as its memory plan would cut it."""
        planned = plan(backend=backend, precision=precision, **settings)
        config = RunConfig.from_settings("train", planned["settings"])
        shape = config.model_config()
        cut = planned["micro_batch_size"], config.make_optimizer(), planned["recompute"], config.moments
        return cls(shape, config.batch_size, config.text_seq_len(shape), *cut, planned["state"])


SHAPES = {
    "tiny": Workload(replace(PRESETS["tiny"].config, vocab_size=256), 16, 128),
    "small": Workload(PRESETS["small"].config, 8, 256),
    "base": Workload(PRESETS["base"].config, 2, 512),
    "moe": Workload(PRESETS["moe"].config, 8, 256),
}

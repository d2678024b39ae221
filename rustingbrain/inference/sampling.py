"""Picks the next token from a row of logits."""

from dataclasses import dataclass

import numpy as np

from ..checks import number, whole_number


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    """0 always takes the most likely token."""
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        number("temperature", self.temperature, zero=True)
        if number("top_p", self.top_p) > 1:
            raise ValueError(f"top_p must be at most 1, not {self.top_p!r}.")
        if self.top_k is not None:
            whole_number("top_k", self.top_k)

    def pick(self, logits: np.ndarray, rng: np.random.Generator) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise ValueError("The model's logits are not finite: its training diverged, or its weights are damaged.")
        if self.temperature == 0:
            return best
        candidates = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            candidates = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        if self.top_p < 1:
            candidates = candidates[np.argsort(-logits[candidates])]
        with np.errstate(over="ignore"):
            running = np.cumsum(np.exp((logits[candidates].astype(np.float64) - logits[best]) / self.temperature))
        kept = running[np.searchsorted(running, self.top_p * running[-1])]
        return int(candidates[np.searchsorted(running, rng.random() * kept, side="right")])

"""The record of how a run went."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class History:
    """How a run went, or is going. With the Trainer's state it is all that a resumed run needs."""

    losses: list[float] = field(default_factory=list)
    """Each step's training loss."""
    val_losses: dict[int, float] = field(default_factory=dict)
    """By the number of steps taken."""
    val_loss_before: float | None = None
    """Of a fine-tuning run's model before its first step, on the data of the last validation."""
    tokens: int = 0
    epochs: float = 0.0
    tokens_per_second: float = 0.0
    """While stepping: without validation and saving, and without the first step, which may compile kernels."""
    seconds: float = 0.0
    spent: float = 0.0
    """The fraction of the budget that is used."""
    skipped_updates: int = 0
    interrupted: int = 0
    """The number of the signal that stopped the run early, if one did."""
    kept_step: int = 0
    """The step whose weights the finished run left in the model: the last, unless an earlier one was clearly better."""
    rate_share: float = 0.0
    """The last step's learning rate as a fraction of the peak."""
    sample_tokens: int = 0
    """The size of the held-out sample. It is fixed at the first validation, so that validations can be compared."""

    @property
    def steps(self) -> int:
        return len(self.losses)

    @property
    def loss(self) -> float:
        """The mean training loss of the last few steps."""
        return float(np.mean(self.losses[-min(20, 1 + self.steps // 10) :]))

    @property
    def val_loss(self) -> float | None:
        """The validation loss of the weights that the model has now, or else the latest."""
        if not self.val_losses:
            return None
        return self.val_losses.get(self.kept_step, self.val_losses[max(self.val_losses)])

"""The one Trainer, its optimisers and schedules, and the loop around it."""

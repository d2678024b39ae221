"""A training run of a language model: its config, its folder, its step loop and its checkpoints."""

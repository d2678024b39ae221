"""From conversations and prompt-completion pairs to packed batches, for fine-tuning."""

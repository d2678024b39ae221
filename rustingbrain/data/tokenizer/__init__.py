"""Tokenizers, their Hugging Face files, and chat templates."""

from .tokenizer import N_BYTES, SPLIT, Tokenizer

__all__ = ["N_BYTES", "SPLIT", "Tokenizer"]

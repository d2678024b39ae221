"""What the parts of the public language model share."""

from pathlib import Path

from ..checks import whole_number
from ..data.text import StrPath
from ..data.tokenizer import Tokenizer
from ..models.transformer import Transformer
from ..training.settings import LONGEST_DEFAULT


class TextModel(Transformer):
    """A transformer with its tokenizer."""

    _tokenizer: Tokenizer | None = None
    source: str | None = None
    """The Hub name or the absolute path that it was loaded from."""

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Set by `fit` and `rb.load`. You may assign one that fits the vocabulary."""
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        if tokenizer is not None and tokenizer.vocab_size > self.config.vocab_size:
            raise ValueError(
                f"The tokenizer has {tokenizer.vocab_size} tokens, more than vocab_size ({self.config.vocab_size})."
            )
        self._tokenizer = tokenizer

    def export(
        self, path: StrPath, type: str = "q8_0", *, context_length: int | None = None, overwrite: bool = False
    ) -> None:
        """Write a GGUF file for llama.cpp, in "q8_0" or "f16", with the tokenizer and its chat template.

        It replaces a file exported earlier, and anything else only if asked. `context_length` declares a shorter
        context than max_seq_len, which a model with a sliding window needs.
        """
        from ..formats import gguf

        gguf.write(Path(path), self, self._need_tokenizer(), type, context_length, overwrite)

    def _need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError("The model has no tokenizer. Call fit first, or set lm.tokenizer.")
        return self.tokenizer

    def _checked_seq_len(self, seq_len: int | None) -> int:
        limit = self.config.max_seq_len
        seq_len = min(limit, LONGEST_DEFAULT) if seq_len is None else whole_number("seq_len", seq_len)
        if seq_len > limit:
            raise ValueError(f"seq_len ({seq_len}) is past the model's max_seq_len ({limit}).")
        return seq_len

"""The public language model."""

import math
from datetime import timedelta
from pathlib import Path

from ..checks import whole_number
from ..data.batches import Batches, windows
from ..data.text import Paths, StrPath, read_texts
from ..data.tokenizer import N_BYTES, Tokenizer
from ..formats import lm as lm_format
from ..training import loop
from ..training.evaluation import total_loss
from ..training.optimizers import AdamW, Optimizer
from ..training.trainer import Trainer
from .adapters import Adapting
from .corpus import Corpus
from .generating import Generating
from .progress import progress_bar, say

DEFAULT_STEPS = 2000
VAL_FRACTION = 0.05


def default_learning_rate(d_model: int) -> float:
    """Under Adam a layer's output moves in proportion to its width."""
    return min(0.3 / d_model, 5e-3)


class TransformerLm(Adapting, Generating):
    """A transformer language model with its tokenizer.

    `TransformerLm(config, backend="auto", precision="auto", seed=0)` starts from random weights. `block=` replaces
    the decoder layer, and `threads=` limits the CPU backend.
    """

    _steps_fitted = 0

    def __repr__(self) -> str:
        return f"TransformerLm({self.n_parameters:,} parameters, {self.backend.name}, {self.precision})"

    def fit(
        self,
        text: Paths | Corpus,
        steps: int | None = None,
        *,
        minutes: float | None = None,
        batch_size: int = 8,
        seq_len: int | None = None,
        micro_batch_size: int | None = None,
        optimizer: Optimizer | None = None,
        clip_norm: float | None = 1.0,
        tokenizer: Tokenizer | StrPath | None = None,
        val_fraction: float = VAL_FRACTION,
        encoding: str = "utf-8",
        progress: bool = True,
    ) -> loop.History:
        """Train on one or more text files, for `steps` (2,000 by default) or `minutes`.

        A model without a tokenizer gets `tokenizer`: "bpe" (the default; "char" for a vocabulary under 256), "byte",
        "char", a path or a Tokenizer. The last `val_fraction` of each text is held out.
        """
        config = self.config
        budget = loop.Budget(DEFAULT_STEPS if steps is None and minutes is None else steps, minutes)
        batch_size = whole_number("batch_size", batch_size)
        seq_len = self._checked_seq_len(seq_len)
        if self.tokenizer and tokenizer not in (None, self.tokenizer):
            raise ValueError("The model already has a tokenizer, and its weights mean nothing with another.")
        tokenizer = self.tokenizer or tokenizer or ("bpe" if config.vocab_size >= N_BYTES else "char")
        corpus = (
            text
            if isinstance(text, Corpus)
            else Corpus.read(text, tokenizer, config.vocab_size, val_fraction, encoding)
        )
        batches = Batches(corpus.training, batch_size, seq_len, [self.seed, self._steps_fitted])
        validation = windows(corpus.validation, seq_len) if len(corpus.validation) > 1 else None
        if micro_batch_size is None:
            micro_batch_size = math.ceil(batch_size / math.ceil(batch_size * seq_len / self.backend.micro_batch_tokens))
        optimizer = optimizer or AdamW(lr=default_learning_rate(config.d_model))
        trainer = Trainer(self, optimizer, clip_norm, micro_batch_size=micro_batch_size)
        trainer.steps = self._steps_fitted  # so that a second fit draws new dropout masks
        self.tokenizer = corpus.tokenizer
        if progress:
            say(self.where)
            say(
                f"{self.n_parameters:,} parameters; {len(corpus.training):,} tokens to train on and "
                f"{len(corpus.validation):,} held out; {batch_size} x {seq_len} tokens a step"
            )
        with progress_bar(progress) as show:
            history = loop.run(trainer, batches, budget, validation, lambda so_far: show(so_far.spent, _status(so_far)))
        self._steps_fitted = trainer.steps
        return history

    def evaluate(self, text: Paths, *, seq_len: int | None = None, encoding: str = "utf-8") -> dict[str, float]:
        """Loss, perplexity and bits per byte on text files, each cut into windows of seq_len (max_seq_len by default).

        Every token but the first of each file is predicted once.
        """
        tokenizer, seq_len = self._need_tokenizer(), self._checked_seq_len(seq_len)
        nats, n_tokens, n_bytes = 0.0, 0, 0
        for document in read_texts(text, encoding):
            if len(tokens := tokenizer.encode(document)) > 1:
                nats += total_loss(self, *windows(tokens, seq_len))[0]
                n_tokens += len(tokens) - 1
                n_bytes += len(document.encode()) - tokenizer.n_bytes(tokens[0])
        if not n_tokens:
            raise ValueError("The text is too short: it takes two tokens to measure a prediction.")
        loss, bits = nats / n_tokens, nats / math.log(2)
        perplexity = math.inf if loss > 700 else math.exp(loss)
        return {
            "loss": loss,
            "perplexity": perplexity,
            "bits_per_byte": bits / n_bytes,
            "tokens": n_tokens,
            "bytes": n_bytes,
        }

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write a Hugging Face model folder. It replaces a model saved earlier, and anything else only if asked."""
        lm_format.save(Path(path), self, self.tokenizer, overwrite)


def _status(history: loop.History) -> str:
    parts = [f"step {history.steps}", f"loss {history.loss:.3f}"]
    if history.val_loss is not None:
        parts.append(f"val {history.val_loss:.3f}")
    if history.tokens_per_second:
        parts.append(f"{history.tokens_per_second:,.0f} tokens/s")
        parts.append(f"{timedelta(seconds=round(history.seconds * (1 / history.spent - 1)))} left")
    return "  ".join(parts)

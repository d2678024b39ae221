"""The public language model."""

import math
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import overload

import numpy as np

from ..checks import whole_number
from ..data.batches import Batches, windows
from ..data.text import Paths, StrPath, read_texts
from ..data.tokenizer import N_BYTES, Tokenizer
from ..formats import lm as lm_format
from ..inference.generation import generate
from ..inference.sampling import Sampling
from ..models.transformer import Transformer
from ..training import loop
from ..training.evaluation import total_loss
from ..training.optimizers import AdamW, Optimizer
from ..training.trainer import Trainer
from .corpus import Corpus
from .progress import progress_bar, say

DEFAULT_STEPS = 2000
VAL_FRACTION = 0.05
PROMPTS_AT_ONCE = 32


def default_learning_rate(d_model: int) -> float:
    """Under Adam a layer's output moves in proportion to its width."""
    return min(0.3 / d_model, 5e-3)


class TransformerLm(Transformer):
    """A transformer language model with its tokenizer.

    `TransformerLm(config, backend="auto", precision="auto", seed=0)` starts from random weights. `block=` replaces
    the decoder layer, and `threads=` limits the CPU backend.
    """

    _tokenizer: Tokenizer | None = None
    _steps_fitted = 0

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        if tokenizer is not None and tokenizer.vocab_size > self.config.vocab_size:
            raise ValueError(
                f"The tokenizer has {tokenizer.vocab_size} tokens, more than vocab_size ({self.config.vocab_size})."
            )
        self._tokenizer = tokenizer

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

    @overload
    def generate(self, prompt: str, max_new_tokens: int = ..., **options: float | None) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[str], max_new_tokens: int = ..., **options: float | None) -> list[str]: ...

    def generate(  # type: ignore[misc]
        self,
        prompt: str | Sequence[str],
        max_new_tokens: int = 200,
        *,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> str | list[str]:
        """The text that follows a prompt, or each of a list. Temperature 0 is greedy; a seed makes sampling repeat."""
        tokenizer, sampling = self._need_tokenizer(), Sampling(temperature, top_k, top_p)
        whole_number("max_new_tokens", max_new_tokens, least=0)
        entropy = np.random.SeedSequence(None if seed is None else whole_number("seed", seed, least=0)).entropy
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        encoded = [self._prompt_ids(tokenizer, text) for text in prompts]
        # A prompt's random numbers do not depend on its neighbours, yet a repeated prompt gets new ones.
        repeats: Counter[str] = Counter()
        rngs = []
        for text in prompts:
            rngs.append(np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=[repeats[text]])))
            repeats[text] += 1
        texts = []
        for start in range(0, len(prompts), PROMPTS_AT_ONCE):
            some = slice(start, start + PROMPTS_AT_ONCE)
            outputs = generate(
                self, encoded[some], rngs[some], max_new_tokens, sampling, tokenizer.ids, tokenizer.end_id
            )
            # Decoded after their prompts, because some tokenizers drop a space at the start of a text.
            for ids, new in zip(encoded[some], outputs, strict=True):
                texts.append(tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :])
        return texts[0] if isinstance(prompt, str) else texts

    def _prompt_ids(self, tokenizer: Tokenizer, prompt: str) -> list[int]:
        ids = tokenizer.encode(prompt).tolist()
        if not ids:
            raise ValueError("The prompt is empty; give at least one character to continue from.")
        if len(ids) > self.config.max_seq_len:
            raise ValueError(
                f"The prompt has {len(ids)} tokens, past the model's max_seq_len ({self.config.max_seq_len})."
            )
        return ids

    def _checked_seq_len(self, seq_len: int | None) -> int:
        limit = self.config.max_seq_len
        seq_len = limit if seq_len is None else whole_number("seq_len", seq_len)
        if seq_len > limit:
            raise ValueError(f"seq_len ({seq_len}) is past the model's max_seq_len ({limit}).")
        return seq_len

    def _need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError("The model has no tokenizer. Call fit first, or set lm.tokenizer.")
        return self.tokenizer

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

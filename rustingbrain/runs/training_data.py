"""What a run needs of its data, and how a corpus of text provides it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from ..data.batches import Batch, Batches, prefetched, sample_windows
from ..data.corpus.prepare import Corpus
from ..data.examples.reader import Example
from ..data.tokenizer import Tokenizer
from ..models.config import LmConfig
from .config import RunConfig

if TYPE_CHECKING:
    from .run import Run


@dataclass(frozen=True)
class TrainingData:
    tokenizer: Tokenizer
    batch: Callable[[int], Batch]
    """A step's batch. It depends on the step alone, so a resumed run needs no position in the data."""
    validation: Callable[[int], Batch] | None
    """Gives about so many held-out tokens, or all that there are."""
    shape: tuple[int, int]
    """The sequences in a batch, and their length."""
    steps_per_epoch: float
    steps_in: Callable[[int], int]
    """The steps that so many epochs take."""
    fingerprint: str
    """Equal exactly when the tokens are."""
    bytes_per_token: float
    description: str
    counts: dict[str, int] = field(default_factory=dict)
    """How many examples were kept, held out, truncated and dropped. Empty for text."""
    examples: Sequence[Example] = ()
    """Those to train on."""


def read_corpus(run: "Run", tokenizer: Any, vocab_size: int) -> Corpus:
    """The run's text as tokens. `tokenizer` is a Tokenizer, its path, or the kind to learn."""
    config = run.config
    return Corpus.read(
        config.text,
        tokenizer,
        vocab_size,
        config.val_fraction,
        config.encoding,
        val=config.val or None,
        text_field=config.text_field,
        progress=run.progress,
        exclude=run.out,
    )


@contextmanager
def corpus_data(corpus: Corpus, config: RunConfig, model: LmConfig) -> Iterator[TrainingData]:
    n_tokens, n_held_out = len(corpus.training), len(corpus.validation)
    batch_size, seq_len = config.batch_size, config.text_seq_len(model, n_tokens)
    steps_per_epoch = n_tokens / (batch_size * seq_len)
    with prefetched(Batches(corpus.training, batch_size, seq_len, [config.seed, config.first_step])) as batch:
        yield TrainingData(
            tokenizer=corpus.tokenizer,
            batch=batch,
            validation=partial(sample_windows, corpus.validation, seq_len) if n_held_out > 1 else None,
            shape=(batch_size, seq_len),
            steps_per_epoch=steps_per_epoch,
            steps_in=lambda epochs: math.ceil(epochs * steps_per_epoch),
            fingerprint=corpus.fingerprint,
            bytes_per_token=corpus.bytes_per_token,
            description=f"{n_tokens:,} tokens of text to train on and {n_held_out:,} held out; "
            f"{batch_size} x {seq_len} tokens a step",
        )

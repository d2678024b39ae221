"""What a run needs of its data, and how a corpus of text provides it."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.batches import Batches, prefetched, sample_windows
from ..data.corpus import given
from ..data.corpus.prepare import Corpus
from ..data.examples.reader import Example
from ..data.tokenizer import Tokenizer
from ..models.config import LmConfig
from ..training.own_loss import OwnLoss
from .config import DEFAULT_STEPS, RunConfig

if TYPE_CHECKING:
    from ..api.lm import TransformerLm
    from .run import Run


@dataclass(frozen=True)
class TrainingData:
    tokenizer: Tokenizer | None
    batch: Callable[[int], Any]
    """A step's batch. It depends on the step alone, so a resumed run needs no position in the data."""
    validation: Callable[[int], Any] | None
    """Gives about so many held-out tokens, or all that there are."""
    shape: tuple[int, int]
    """The sequences in a batch, and their length."""
    steps_per_epoch: float
    steps_in: Callable[[int], int]
    """The steps that so many epochs take."""
    fingerprint: str
    """Equal exactly when the tokens are."""
    bytes_per_token: float | None
    description: str
    counts: dict[str, int] = field(default_factory=dict)
    """How many examples were kept, held out, truncated and dropped. Empty for text."""
    examples: Sequence[Example] = ()
    """Those to train on."""
    count_tokens: Callable[[Any], int] = lambda batch: batch[1].size
    why_it_may_differ: str = "a file has changed, come or gone"
    """From what a checkpoint was trained on."""


def read_corpus(run: "Run", tokenizer: Any, vocab_size: int, data: Any = None, val: Any = None) -> Corpus:
    """The run's text as tokens. `tokenizer` is a Tokenizer, its path, or the kind to learn.

    `data` and `val` take the place of the run's files. They are arrays of ids or iterators of texts.
    """
    config = run.config
    sources: Any = [config.text if data is None else data, config.val or None if val is None else val]
    as_ids = [isinstance(x, np.ndarray) or (isinstance(x, Sequence) and given.are_token_files(x)) for x in sources]
    if sources[1] is not None and as_ids[0] != as_ids[1]:
        raise ValueError("The data to train on and to validate on must both be token ids, or both be text.")
    if as_ids[0]:
        if tokenizer in ("bpe", "char"):  # those are learnt from text
            tokenizer = None
        elif not isinstance(tokenizer, Tokenizer):
            tokenizer = Tokenizer.byte() if tokenizer == "byte" else Tokenizer.load(tokenizer)
        return Corpus.of_ids(sources[0], sources[1], tokenizer, vocab_size, config.val_fraction)
    with ExitStack() as stack:
        text, val = (stack.enter_context(given.spooled(x)) if isinstance(x, Iterator) else x for x in sources)
        options: Any = dict(val=val, text_field=config.text_field, progress=run.progress, exclude=run.out)
        return Corpus.read(text, tokenizer, vocab_size, config.val_fraction, config.encoding, **options)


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


def function_data(lm: "TransformerLm", batch_of: Callable[[int], Any], val: Any, config: RunConfig) -> TrainingData:
    """From a user's function of the step, and one batch of any size to validate on."""
    if config.epochs:
        raise ValueError("A function of the step has no epochs. Give steps, tokens or minutes.")
    objective: Any = OwnLoss(lm, config.loss) if config.loss else lm

    def arrays(batch: Any) -> Any:
        if isinstance(batch, Mapping) or not (config.loss or (isinstance(batch, tuple | list) and len(batch) == 2)):
            raise ValueError("A batch is a tuple of arrays: inputs and targets, or those that the loss takes.")
        return tuple(batch) if isinstance(batch, tuple | list) else (batch,)

    first = arrays(batch_of(0))
    checked = objective.check_batch(*first)
    row_tokens = checked[-1][0].size
    if config.loss:  # it may send several sequences through the model for each row
        some = tuple(x[: config.micro_batch_size or 2] for x in checked)
        row_tokens = max(1, objective.count_tokens(some) // len(some[0]))
    held_out = None if val is None else objective.check_batch(*arrays(val))
    return TrainingData(
        tokenizer=lm.tokenizer,
        batch=lambda step: arrays(batch_of(step)) if step else first,
        validation=held_out and (lambda n_tokens: held_out),
        shape=(len(checked[0]), row_tokens),
        steps_per_epoch=math.inf,
        steps_in=lambda epochs: DEFAULT_STEPS,
        fingerprint=hashlib.sha256(b"|".join(x.tobytes() for x in checked)).hexdigest(),
        bytes_per_token=None,
        description=f"batches of {len(checked[0])} rows, with {row_tokens} tokens in each",
        count_tokens=lambda batch: len(batch[0]) * row_tokens if config.loss else np.size(batch[1]),
        why_it_may_differ="the function gives another batch for step 0, and must depend on the step alone",
    )

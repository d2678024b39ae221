"""A run on a corpus of text, which `train` and `lm.fit` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from ..data.batches import Batches, prefetched, sample_windows
from ..data.corpus.prepare import Corpus
from ..training.settings import RunSettings, TextSettings
from .run import Run
from .running import run_training
from .schema import pick
from .step_loop import History, TrainingData

if TYPE_CHECKING:
    from ..api.lm import TransformerLm


def read_corpus(run: Run, tokenizer: Any, vocab_size: int, progress: bool) -> Corpus:
    text = pick(TextSettings, run.settings)
    options: dict[str, Any] = dict(val=text.val or None, text_field=text.text_field, exclude=run.out)
    shown = progress and run.world.rank == 0
    return Corpus.read(
        run.settings["text"], tokenizer, vocab_size, text.val_fraction, text.encoding, progress=shown, **options
    )


@contextmanager
def corpus_data(corpus: Corpus, batch_size: int, seq_len: int, seed: list[int]) -> Iterator[TrainingData]:
    validation = partial(sample_windows, corpus.validation, seq_len) if len(corpus.validation) > 1 else None
    description = (
        f"{len(corpus.training):,} tokens of text to train on and {len(corpus.validation):,} held out; "
        f"{batch_size} x {seq_len} tokens a step"
    )
    with prefetched(Batches(corpus.training, batch_size, seq_len, seed)) as batch:
        yield TrainingData(batch, validation, corpus.fingerprint, corpus.bytes_per_token, description)


def fit_corpus(lm: "TransformerLm", corpus: Corpus, settings: RunSettings, run: Run, progress: bool) -> History:
    """A second run of one model starts at a later `first_step`, and so draws other batches and dropout masks."""
    assert settings.seq_len
    first_step = run.settings.get("first_step", 0)
    with corpus_data(corpus, settings.batch_size, settings.seq_len, [run.settings["seed"], first_step]) as data:
        lm.tokenizer = corpus.tokenizer
        history = run_training(lm, data, settings, run, partial(lm.save, overwrite=True), progress, first_step)
    lm.steps_fitted = first_step + history.steps
    return history

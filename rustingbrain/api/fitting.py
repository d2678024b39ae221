"""A run on a corpus of text, which `train` and `lm.fit` share."""

from functools import partial
from typing import TYPE_CHECKING, Any

from ..data.batches import Batches, prefetched, sample_windows
from ..training.loop import History, TrainingData
from ..training.settings import RunSettings, TextSettings
from .corpus import Corpus
from .run import Run
from .running import run_training
from .schema import pick

if TYPE_CHECKING:
    from .lm import TransformerLm


def read_corpus(run: Run, tokenizer: Any, vocab_size: int, progress: bool) -> Corpus:
    text = pick(TextSettings, run.settings)
    options: dict[str, Any] = dict(val=text.val or None, text_field=text.text_field, exclude=run.out)
    shown = progress and run.world.rank == 0
    return Corpus.read(
        run.settings["text"], tokenizer, vocab_size, text.val_fraction, text.encoding, progress=shown, **options
    )


def fit_corpus(lm: "TransformerLm", corpus: Corpus, settings: RunSettings, run: Run, progress: bool) -> History:
    """A second run of one model starts at a later `first_step`, and so draws other batches and dropout masks."""
    assert settings.seq_len
    first_step, seq_len = run.settings.get("first_step", 0), settings.seq_len
    batches = Batches(corpus.training, settings.batch_size, seq_len, [run.settings["seed"], first_step])
    validation = partial(sample_windows, corpus.validation, seq_len) if len(corpus.validation) > 1 else None
    description = (
        f"{len(corpus.training):,} tokens to train on and {len(corpus.validation):,} held out; "
        f"{settings.batch_size} x {seq_len} tokens a step"
    )
    lm.tokenizer = corpus.tokenizer
    with prefetched(batches) as batch:
        data = TrainingData(batch, validation, corpus.fingerprint, corpus.bytes_per_token, description)
        history = run_training(lm, data, settings, run, partial(lm.save, overwrite=True), progress, first_step)
    lm.steps_fitted = first_step + history.steps
    return history

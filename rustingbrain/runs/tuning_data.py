"""A fine-tuning run's batches, from examples or from plain text."""

import hashlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..backends.operands import IGNORED
from ..data.corpus.sources import examples_in, find_files
from ..data.examples.batches import PackedBatches
from ..data.examples.reader import Example, ExampleReader, split_examples
from ..data.records import Record
from ..data.records import records as records_in
from ..data.tokenizer import Tokenizer
from ..models.config import LmConfig
from ..training.settings import RunSettings, TextSettings
from .pretrain import corpus_data, read_corpus
from .run import Run
from .schema import pick
from .step_loop import TrainingData

TEXT_SEQ_LEN = 512
"""What seq_len is by default for plain text, where the model allows it."""
BYTES_SAMPLE = 256
"""The examples on whose answers the bytes in a token are counted."""


@dataclass(frozen=True)
class TuningData:
    tokenizer: Tokenizer
    data: TrainingData
    shape: tuple[int, int]
    """Of a step."""
    steps: Callable[[int], int]
    """In so many epochs."""
    counts: dict[str, int] = field(default_factory=dict)


@contextmanager
def tuning_data(
    run: Run, records: Sequence[Any] | None, tokenizer: Tokenizer, config: LmConfig, progress: bool
) -> Iterator[TuningData]:
    """From `records`, or else from the files in the run's settings."""
    text, how = pick(TextSettings, run.settings), pick(RunSettings, run.settings)
    if records is not None:
        yield _from_examples(run, ((f"data[{i}]", record) for i, record in enumerate(records)), tokenizer, config)
        return
    with warnings.catch_warnings(record=True) as left_out:  # text is listed again, which warns for itself
        files = find_files(run.settings["data"], text.encoding, [*filter(None, [run.out]), *map(Path, text.val or ())])
    if examples := examples_in(files, text.encoding, text.text_field):
        for warning in left_out:
            warnings.warn(warning.message, stacklevel=1)
        yield _from_examples(run, examples, tokenizer, config)
        return

    corpus = read_corpus(
        replace(run, settings=run.settings | {"text": run.settings["data"]}), tokenizer, config.vocab_size, progress
    )
    n_tokens = len(corpus.training)
    seq_len = how.seq_len or max(1, min(TEXT_SEQ_LEN, config.max_seq_len, n_tokens - 1))
    with corpus_data(corpus, how.batch_size, seq_len, [run.settings["seed"], 0]) as data:
        per_epoch = n_tokens / (how.batch_size * seq_len)
        yield TuningData(tokenizer, data, (how.batch_size, seq_len), lambda epochs: math.ceil(epochs * per_epoch))


def _from_examples(run: Run, records: Iterator[Record], tokenizer: Tokenizer, config: LmConfig) -> TuningData:
    text, how = pick(TextSettings, run.settings), pick(RunSettings, run.settings)
    reader = ExampleReader(tokenizer, config.checked_seq_len(how.seq_len))
    read = [reader.read(records)]
    read[0].check("data", reader.seq_len, config.max_seq_len)
    if text.val:
        files = find_files(text.val, text.encoding)
        read.append(reader.read(record for file in files for record in records_in(file, text.encoding)))
        read[1].check("validation data", reader.seq_len, config.max_seq_len)
        training, validation = read[0].kept, read[1].kept
    else:
        training, validation = split_examples(read[0].kept, text.val_fraction, read[0].origins)

    packed = partial(
        PackedBatches, batch_size=how.batch_size, max_seq_len=config.max_seq_len, window=config.sliding_window
    )
    batches = packed(training, seed=run.settings["seed"], n_shares=run.settings["n_shares"])
    n_tokens, n_targets = sum(len(x.inputs) for x in training), sum(len(_answers(x)) for x in training)
    description = (
        f"{len(training):,} examples to train on and {len(validation):,} held out; {n_targets:,} of their "
        f"{n_tokens:,} tokens are answers; about {len(training) / batches.steps(1):.0f} examples a step, "
        f"packed into {batches.n_rows} x {batches.seq_len} tokens"
    )
    if read[0].unlearnt:
        description += f"; {read[0].unlearnt:,} records are marked as not to be learnt"
    fingerprint = hashlib.sha256(b"|".join(b"".join(x.digest for x in side) for side in (training, validation)))
    answers = [_answers(x) for x in (validation or training)[:BYTES_SAMPLE]]
    bytes_per_token = sum(len(reader.tokenizer.decode(ids).encode()) for ids in answers) / sum(map(len, answers))
    sample = packed(validation, seed=0).sample if validation else None
    counts = {
        "examples": len(training),
        "held_out": len(validation),
        "truncated": sum(len(examples.cut) for examples in read),
        "dropped": sum(len(examples.dropped) for examples in read),
    }
    data = TrainingData(batches, sample, fingerprint.hexdigest(), bytes_per_token, description)
    return TuningData(reader.tokenizer, data, (batches.n_rows, batches.seq_len), batches.steps, counts)


def _answers(example: Example) -> Any:
    return example.targets[example.targets != IGNORED]

"""A fine-tuning run's batches, from examples or from plain text."""

import hashlib
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..backends.operands import IGNORED
from ..data.corpus.given import are_token_files
from ..data.corpus.sources import examples_in, find_files
from ..data.examples.batches import PackedBatches
from ..data.examples.reader import Example, ExampleReader, split_examples
from ..data.records import Record
from ..data.records import records as records_in
from ..data.tokenizer import Tokenizer
from ..data.tokenizer.config import read_template
from ..models.config import LmConfig
from .config import RunConfig
from .run import Run
from .settings import CHAT_TEMPLATES
from .training_data import TrainingData, corpus_data, read_corpus

BYTES_SAMPLE = 256
"""The examples on whose answers the bytes in a token are counted."""
COUNTED_EPOCHS, COUNTED_EXAMPLES = 4, 20_000
"""An epoch's steps are counted by packing it. Past both of these limits, later epochs are taken to be as long."""


@contextmanager
def tuning_data(
    run: Run, records: Sequence[Any] | None, tokenizer: Tokenizer, model: LmConfig
) -> Iterator[TrainingData]:
    """From `records`, or else from the files in the run's config."""
    config = run.config
    if config.chat_template in CHAT_TEMPLATES:
        tokenizer = tokenizer.for_chat(config.chat_template)
    elif config.chat_template and not (run.checkpoint and not Path(config.chat_template).exists()):
        tokenizer = tokenizer.for_chat(read_template(Path(config.chat_template)))  # a checkpoint has its own copy
    if records is not None:
        yield _from_examples(config, ((f"data[{i}]", record) for i, record in enumerate(records)), tokenizer, model)
        return
    avoided = [*filter(None, [run.out]), *map(Path, config.val or ())]
    with warnings.catch_warnings(record=True) as left_out:  # text is listed again, which warns for itself
        files = [] if are_token_files(config.text) else find_files(config.text, config.encoding, avoided)
    if examples := files and examples_in(files, config.encoding, config.text_field):
        for warning in left_out:
            warnings.warn(warning.message, stacklevel=1)
        yield _from_examples(config, examples, tokenizer, model)
        return
    with corpus_data(read_corpus(run, tokenizer, model.vocab_size), config, model) as data:
        yield data


def _from_examples(config: RunConfig, records: Iterator[Record], tokenizer: Tokenizer, model: LmConfig) -> TrainingData:
    reader = ExampleReader(tokenizer, model.checked_seq_len(config.seq_len))
    read = [reader.read(records)]
    read[0].check("data", reader.seq_len, model.max_seq_len)
    if config.val:
        files = find_files(config.val, config.encoding)
        read.append(reader.read(record for file in files for record in records_in(file, config.encoding)))
        read[1].check("validation data", reader.seq_len, model.max_seq_len)
        training, validation = read[0].kept, read[1].kept
    else:
        training, validation = split_examples(read[0].kept, config.val_fraction, read[0].origins)

    packed = partial(
        PackedBatches, batch_size=config.batch_size, max_seq_len=model.max_seq_len, window=model.sliding_window
    )
    batches = packed(training, seed=config.seed, n_shares=config.n_shares)

    def steps_in(epochs: int) -> int:
        counted = min(epochs, max(COUNTED_EPOCHS, COUNTED_EXAMPLES // len(training)))
        return math.ceil(batches.steps(counted) * epochs / counted)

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
    return TrainingData(
        tokenizer=reader.tokenizer,
        batch=batches,
        validation=sample,
        shape=(batches.n_rows, batches.seq_len),
        steps_per_epoch=batches.steps(1),
        steps_in=steps_in,
        fingerprint=fingerprint.hexdigest(),
        bytes_per_token=bytes_per_token,
        description=description,
        counts=counts,
        examples=training,
    )


def _answers(example: Example) -> Any:
    return example.targets[example.targets != IGNORED]

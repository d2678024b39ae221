"""A language model's loss, perplexity and bits per byte on text files, or on the answers in files of examples."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from ..backends.operands import IGNORED
from ..data.batches import windows
from ..data.corpus.documents import check_text_field, documents_in
from ..data.corpus.sources import examples_in, find_files
from ..data.examples.reader import ExampleReader
from ..data.text import Paths
from ..data.tokenizer import Tokenizer
from ..models.transformer import BATCH_ROWS, Transformer
from .evaluation import total_loss

Windows = tuple[np.ndarray, np.ndarray]

LENGTH_STEP = 32
"""Short windows are padded to a multiple of this, and batched with others of their length."""


def measure_text(
    model: Transformer, tokenizer: Tokenizer, text: Paths, seq_len: int | None, encoding: str, text_field: str | None
) -> dict[str, float]:
    seq_len = model.config.checked_seq_len(seq_len)
    files = find_files(text, encoding)
    check_text_field(files, text_field)
    records = examples_in(files, encoding, text_field)
    n_bytes = 0

    def all_windows() -> Iterator[Windows]:
        nonlocal n_bytes
        if records is not None:
            examples = ExampleReader(tokenizer, seq_len).read(records)
            examples.check("data", seq_len, model.config.max_seq_len)
            for inputs, targets in examples.kept:
                n_bytes += len(tokenizer.decode(targets[targets != IGNORED]).encode())
                yield inputs[None], targets[None]
            return
        for parts in documents_in(files, encoding, text_field):
            rest = np.array(tokenizer.start_ids, np.int32)
            for ids, size in tokenizer.encode_parts(parts):
                n_bytes += size - (tokenizer.n_bytes(ids[0]) if len(ids) and not len(rest) else 0)
                tokens = np.concatenate([rest, ids])
                whole = max(len(tokens) - 1, 0) // seq_len * seq_len
                yield windows(tokens[: whole + 1], seq_len)
                rest = tokens[whole:]
            yield windows(rest, seq_len)

    nats, n_tokens = 0.0, 0
    for batch in _batched(all_windows(), seq_len):
        total, count = total_loss(model, *batch)
        nats += total
        n_tokens += count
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


def _batched(pieces: Iterable[Windows], seq_len: int) -> Iterator[Windows]:
    waiting: dict[int, list[Windows]] = defaultdict(list)

    def joined(length: int) -> Windows:
        inputs, targets = zip(*waiting.pop(length), strict=True)
        return np.concatenate(inputs), np.concatenate(targets)

    for inputs, targets in pieces:
        if inputs.size:
            length = min(seq_len, inputs.shape[1] + -inputs.shape[1] % LENGTH_STEP)
            padding = (0, 0), (0, length - inputs.shape[1])
            waiting[length].append((np.pad(inputs, padding), np.pad(targets, padding, constant_values=IGNORED)))
            if (len(waiting[length]) + len(inputs)) * length > BATCH_ROWS:
                yield joined(length)
    yield from map(joined, list(waiting))

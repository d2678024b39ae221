"""From text files to a saved model in one call: what `rustingbrain train` does."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..backends import Backend, choose_backend, choose_dtype
from ..checks import whole_number
from ..data.text import Paths, StrPath, standard_library_sources
from ..data.tokenizer import Tokenizer
from ..formats import folder
from ..models import presets
from ..training.loop import Budget, History
from ..training.optimizers import AdamW
from .corpus import Corpus
from .lm import VAL_FRACTION, TransformerLm

DEMO_MINUTES = 1.0
DEMO_PROMPT = "def parse("
SAMPLE_TOKENS = 200


@dataclass(frozen=True)
class Trained:
    model: TransformerLm
    history: History
    sample: str
    """A prompt and how the model continues it."""
    out: Path | None
    """Where it was saved."""


def train(
    text: Paths = (),
    out: StrPath | None = None,
    *,
    demo: bool = False,
    preset: str = "tiny",
    steps: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    micro_batch_size: int | None = None,
    seq_len: int | None = None,
    lr: float | None = None,
    tokenizer: Tokenizer | StrPath = "bpe",
    vocab_size: int | None = None,
    val_fraction: float = VAL_FRACTION,
    encoding: str = "utf-8",
    seed: int = 0,
    backend: str | Backend = "auto",
    precision: str = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Trained:
    """Train a preset on text files, or with `demo` for a minute on Python's own source, and save it to `out`.

    The model's vocabulary is the tokenizer's, and its max_seq_len is seq_len.
    """
    # Whatever can be refused is refused before the text is read, which may take a while.
    if demo:
        if text:
            raise ValueError("The demo trains on Python's own source; give text files or --demo, not both.")
        text, minutes = standard_library_sources(), DEMO_MINUTES if steps is None and minutes is None else minutes
    if steps is not None or minutes is not None:
        Budget(steps, minutes)
    if out is not None:
        folder.check_destination(Path(out), overwrite, replace_model=False)
    chosen = presets.preset(preset)
    config = chosen.config if seq_len is None else replace(chosen.config, max_seq_len=whole_number("seq_len", seq_len))
    if vocab_size is not None:
        config = replace(config, vocab_size=vocab_size)
    optimizer = None if lr is None else AdamW(lr)
    device, reason = choose_backend(backend, threads)
    choose_dtype(device, precision)

    corpus = Corpus.read(text, tokenizer, config.vocab_size, val_fraction, encoding)
    if vocab_size is None or corpus.tokenizer.vocab_size < vocab_size:
        config = replace(config, vocab_size=corpus.tokenizer.vocab_size)
    lm = TransformerLm(config, device, precision, seed)
    lm.backend_reason = reason
    history = lm.fit(
        corpus,
        steps,
        minutes=minutes,
        batch_size=chosen.batch_size if batch_size is None else batch_size,
        micro_batch_size=micro_batch_size,
        optimizer=optimizer,
        progress=progress,
    )
    if out is not None:
        out = folder.still_free(Path(out), overwrite)
        lm.save(out, overwrite=overwrite)
    prompt = _opening(corpus, DEMO_PROMPT if demo else None, config.max_seq_len)
    return Trained(lm, history, prompt + lm.generate(prompt, SAMPLE_TOKENS, temperature=0.7, top_k=40, seed=seed), out)


def _opening(corpus: Corpus, wanted: str | None, most_tokens: int) -> str:
    """By default the text's first characters, which the tokenizer surely knows. Each takes at most 4 tokens."""
    start = wanted or corpus.tokenizer.decode(corpus.training[:16]).rstrip("\ufffd")
    return start[: max(1, min(16, most_tokens // 4))]

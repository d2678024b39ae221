"""From files and folders of text to a tokenizer and token streams, which are prepared once and then cached."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from ...checks import number, whole_number
from ...progress import progress_bar, say
from ..examples.spellings import Conversation, read_example
from ..records import format_of, records, suffix
from ..text import Paths, StrPath, as_paths
from ..tokenizer import SPLIT, Tokenizer
from ..tokenizer.bpe_sample import bpe_sample
from . import cache, given, sources, token_files
from .documents import check_text_field, documents_in, needs_rendering
from .holdout import HoldOut, Part

LARGE = 1 << 23
"""From this many bytes on there is a progress bar, and files whose sizes and times are unchanged are not read again."""
SETTLED_SECONDS = 3
"""A file that changed more recently could change again within one tick of its file system's clock."""


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer | None
    """None for ids that came without one."""
    training: np.ndarray
    """Memory-mapped and read-only, as `validation` is, in the narrowest unsigned type that holds the vocabulary."""
    validation: np.ndarray
    fingerprint: str
    """Equal exactly when the tokenizer and both streams are."""
    bytes_per_token: float | None
    """Of the validation text, or of the training text if there is none."""

    @classmethod
    def of_ids(cls, ids: Any, val: Any, tokenizer: Tokenizer | None, vocab_size: int, val_fraction: float) -> "Corpus":
        """From an array, or from .npy and .bin files. Without `val`, the end is held out."""
        training = given.token_stream(ids, vocab_size)
        if val is None:
            training, validation = np.split(training, [round(len(training) * (1 - val_fraction))])
        else:
            validation = given.token_stream(val, vocab_size)
        return cls(tokenizer, training, validation, given.fingerprint(training, validation), None)

    @classmethod
    def read(
        cls,
        paths: Paths,
        tokenizer: Tokenizer | StrPath,
        vocab_size: int,
        val_fraction: float,
        encoding: str = "utf-8",
        *,
        val: Paths | None = None,
        text_field: str | None = None,
        progress: bool = False,
        exclude: Path | None = None,
    ) -> "Corpus":
        """`vocab_size` bounds a BPE tokenizer that is learnt here, from the training part alone.

        `val` replaces `val_fraction`. `exclude` is a folder not to read from, such as the run's own.
        """
        val_fraction = number("val_fraction", val_fraction, zero=True, below=1)
        if tokenizer == "bpe":
            Tokenizer.bpe([], vocab_size)  # refuses a bad size before anything is read
        elif tokenizer == "byte":
            tokenizer = Tokenizer.byte()
        elif tokenizer != "char" and not isinstance(tokenizer, Tokenizer):
            tokenizer = Tokenizer.load(tokenizer)
        files, val_files = _find(as_paths(paths), val, encoding, exclude)
        check_text_field(files + val_files, text_field)
        if progress and len(files) > 1:
            kinds = Counter(suffix(file) or "without a suffix" for file in files).most_common()
            say(f"Text from {len(files):,} files: {', '.join(f'{n:,} {kind}' for kind, n in kinds)}")
        with ExitStack() as stack:
            # A tokenizer that is yet to be learnt will close an answer as an untrained one of its kind does.
            writer = tokenizer if isinstance(tokenizer, Tokenizer) else Tokenizer.byte()
            if tokenizer == "bpe":
                writer = Tokenizer.bpe([], vocab_size)
            examples = [file for file in files + val_files if needs_rendering(file, encoding, text_field)]
            fraction = 0.0 if val_files else val_fraction
            text = _Text(files, val_files, fraction, encoding, text_field, writer if examples else None)
            if progress and text.n_bytes >= LARGE:
                text.show, text.say = stack.enter_context(progress_bar(True)), say
            if not isinstance(tokenizer, Tokenizer):
                tokenizer = text.tokenizer(whole_number("vocab_size", vocab_size) if tokenizer == "bpe" else None)
            tokens = text.tokens(tokenizer)
            if examples and isinstance(read_example(next(records(examples[0], encoding))[1]), Conversation):
                with suppress(ValueError):  # the char tokenizer cannot chat
                    tokenizer = tokenizer.for_chat()
            return cls(tokenizer, *tokens)


def _find(paths: list[Path], val: Paths | None, encoding: str, exclude: Path | None) -> tuple[list[Path], list[Path]]:
    """Files to train on and to validate on. Validation files may lie in a training folder, and the other way round."""
    avoided = [cache.cache_folder(), *([] if exclude is None else [Path(exclude)])]
    val_paths = [] if val is None or val in ((), []) else as_paths(val)
    held = {path.resolve() for path in val_paths}
    if held and (both := next((path for path in paths if path.resolve() in held), None)):
        raise ValueError(f"{both} is given both for training and for validation (--val); it can serve only one.")
    val_files = sources.find_files(val_paths, encoding, [*avoided, *paths]) if val_paths else []
    files = sources.find_files(paths, encoding, [*avoided, *val_files])
    for file in files + val_files:
        if not file.is_file():
            raise ValueError(f"{file} is a pipe or a device, but a corpus is read more than once. Save it as a file.")
    return files, val_files


class _Text:
    """The passes over a corpus. Each is made only if what it yields is not in the cache."""

    def __init__(
        self,
        files: list[Path],
        val_files: list[Path],
        val_fraction: float,
        encoding: str,
        text_field: str | None,
        writer: Tokenizer | None,
    ) -> None:
        """`writer` has the chat template for any examples among the files."""
        self._sides = [(files, val_fraction), *([(val_files, 0.0)] if val_files else [])]
        self._files, self._reading = files + val_files, (encoding, text_field, writer)
        formats = [format_of(file) for file in self._files]
        written = writer and (writer.config.fields, writer.end_ids)
        versions = token_files.FORMAT_VERSION, tokenizers.__version__
        self._settings = versions, len(files), val_fraction, encoding, text_field, formats, written
        self._stamps = sources.stamps(self._files)
        self.n_bytes = sum(stamp.size for stamp in self._stamps)
        self.show: Callable[[float, str], None] = lambda done, status: None
        self.say: Callable[[str], None] = lambda line: None

    def tokenizer(self, bpe_size: int | None) -> Tokenizer:
        """BPE, or without a size one token a character."""

        def learn(folder: Path) -> None:
            if bpe_size is None:
                alphabet = {"\n"} if sum(survey.n_documents for survey in self._surveys) > 1 else set()
                for part in self._parts("listing characters"):
                    alphabet.update(part.text)
                Tokenizer.char(alphabet).save(folder)
            else:
                first = self._surveys[0]
                texts = (part.text for part in self._parts("sampling") if not part.held)
                sample = bpe_sample(texts, round(first.n_characters * (1 - first.fraction)))
                self.show(1.0, "learning the tokenizer")
                Tokenizer.bpe(sample, bpe_size).save(folder)

        return self._cached("tokenizer", (self._key, bpe_size, SPLIT), Tokenizer.load, learn)

    def tokens(self, tokenizer: Tokenizer) -> token_files.TokenFiles:
        def read(folder: Path) -> token_files.TokenFiles:
            found = token_files.read(folder, tokenizer)
            cache.keep_while_alive(folder, found.training)
            cache.keep_while_alive(folder, found.validation)
            self.show(1.0, f"tokens are in {folder.parent}")
            return found

        key = self._key, token_files.tokenizer_digest(tokenizer)
        return self._cached("tokens", key, read, lambda to: token_files.write(to, self._parts("tokenising"), tokenizer))

    def _cached[T](self, kind: str, key: object, read: Callable[[Path], T], write: Callable[[Path], object]) -> T:
        def write_if_unchanged(folder: Path) -> None:
            write(folder)
            for before, after in zip(self._stamps, sources.stamps(self._files), strict=True):
                if before != after:
                    raise ValueError(f"{before.path} changed while it was being read. Start again once it is whole.")

        def on_wait() -> None:
            self.say("Waiting for another process that is preparing this text.")

        return cache.cached(kind, sources.digest_of(key), read, write_if_unchanged, on_wait)

    @cached_property
    def _key(self) -> str:
        def digest() -> str:
            return sources.content_digest(self._files, self._meter("checking the files", self.n_bytes))

        def read(folder: Path) -> str:
            if len(found := (folder / "sha256").read_text("ascii")) != 64:
                raise ValueError(f"{folder} is damaged.")
            return found

        newest = max(max(stamp.modified, stamp.changed) for stamp in self._stamps) / 1e9
        if self.n_bytes < LARGE or abs(time.time() - newest) < SETTLED_SECONDS:
            return sources.digest_of(digest(), self._settings)
        known = self._cached("files", self._stamps, read, lambda to: (to / "sha256").write_text(digest(), "ascii"))
        return sources.digest_of(known, self._settings)

    @cached_property
    def _surveys(self) -> list[HoldOut]:
        """This first pass also finds any fault in the files, before the slow ones start."""
        advance = self._meter("reading", self.n_bytes)
        whole = self._reading[2] is not None
        return [
            HoldOut.survey(documents_in(files, *self._reading, advance), share, whole) for files, share in self._sides
        ]

    def _parts(self, doing: str) -> Iterator[Part]:
        advance = self._meter(doing, sum(survey.n_characters for survey in self._surveys))
        for given_as_val, ((files, _), survey) in enumerate(zip(self._sides, self._surveys, strict=True)):
            for part in survey.divide(documents_in(files, *self._reading)):
                advance(len(part.text))
                yield part._replace(held=True, document=~part.document) if given_as_val else part

    def _meter(self, doing: str, total: int) -> Callable[[int], None]:
        """Returns advance(amount), which is cheap enough to call for every record."""
        done, due, start = 0, 0, time.monotonic()

        def advance(amount: int) -> None:
            nonlocal done, due
            done += amount
            if done >= due:
                due, seconds = done + (1 << 20), time.monotonic() - start
                left = (
                    f"  {timedelta(seconds=round(seconds * (total / done - 1)))} left" if done and seconds > 1 else ""
                )
                self.show(done / max(total, 1), doing + left)

        advance(0)
        return advance

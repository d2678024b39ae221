"""Reads the documents of a corpus."""

from collections.abc import Iterator

from .text import Paths, read_texts


def documents(paths: Paths, encoding: str = "utf-8", text_field: str | None = None) -> Iterator[Iterator[str]]:
    """Each document as an iterator of consecutive parts of its text."""
    return (iter([text]) for text in read_texts(paths, encoding))

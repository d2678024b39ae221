"""Finds a model's files: in a folder, or on the Hugging Face Hub and then in its cache."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.text import StrPath
from ..data.tokenizer.config import MORE_TEMPLATES
from .folder import ADAPTER_CONFIG, CONFIG, INDEX, TOKENIZER_FILES

PREFIX = "hf://"
"""Marks a Hub name that could be taken for a path."""

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SMALL_FILES = [CONFIG, INDEX, *TOKENIZER_FILES, MORE_TEMPLATES, ADAPTER_CONFIG]
_MAX_TIMEOUT = 2_000_000
"""In seconds. httpcore2 2.19 cannot connect with a longer one, which people set to mean no limit."""


@dataclass(frozen=True)
class Source:
    folder: Path
    name: str
    """The Hub name, or the folder's absolute path."""
    on_hub: bool = False

    def fetch(self, files: Iterable[str]) -> None:
        """Weights are downloaded last, so that a model which is refused costs only its small files."""
        if not self.on_hub:
            return
        from huggingface_hub import hf_hub_download

        for file in files:
            with _reported(f"Cannot download {file} of {self.name}. Weights are read from safetensors files only"):
                hf_hub_download(self.name, file, revision=self.folder.name)  # a snapshot is named by its commit


def find(model: StrPath, revision: str | None = None) -> Source:
    """A str of the form owner/name is a Hub name, unless something here is called `owner`."""
    name = model.removeprefix(PREFIX) if isinstance(model, str) else ""
    if name and name != model:
        return _download(name, revision, f"{name} cannot be downloaded from the Hugging Face Hub")
    if _NAME.fullmatch(name) and not os.path.exists(name):
        owner = name.partition("/")[0]
        if os.path.lexists(owner):
            raise FileNotFoundError(
                f"{name} is not a model folder: it does not exist in {Path(owner).absolute()}. "
                f"For a model on the Hugging Face Hub, write {PREFIX}{name}."
            )
        return _download(
            name, revision, f"{name} does not exist here, and cannot be downloaded from the Hugging Face Hub"
        )
    if revision is not None and os.path.exists(model):
        raise ValueError(f"revision is for a name on the Hugging Face Hub, but {model} is a folder here.")
    return Source(Path(model), os.path.abspath(model))


def _download(name: str, revision: str | None, failure: str) -> Source:
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        """The client shows a bar even for files that it has."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT)
    with _reported(failure):
        snapshot = snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES, tqdm_class=Silent)
    return Source(Path(snapshot), name, on_hub=True)


@contextmanager
def _reported(failure: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise PermissionError(f"{failure}: it is gated. Accept its terms there, and run `hf auth login`.") from None
    except errors.RepositoryNotFoundError:
        raise FileNotFoundError(f"{failure}: there is no such model, or it needs `hf auth login`.") from None
    except Exception as error:  # the client lets through the errors of whichever HTTP library it uses
        kind = FileNotFoundError if isinstance(error, errors.EntryNotFoundError) else OSError
        raise kind(f"{failure}: {' '.join(str(error).split())}") from None

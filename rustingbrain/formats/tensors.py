"""safetensors files, read and written one tensor at a time."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

# safetensors reads bfloat16 only once ml_dtypes is imported, which this does.
from ..backends.operands import DType

CODES = {"float64": "F64", "float32": "F32", "bfloat16": "BF16", "float16": "F16"}

Layout = Mapping[str, tuple[tuple[int, ...], DType]]
"""Each tensor's shape and type, by name."""


def write(path: Path, layout: Layout, arrays: Iterable[np.ndarray], metadata: Mapping[str, str] | None = None) -> None:
    """Streams `arrays` to the file one at a time. Flattened and concatenated, they are the tensors of `layout`.

    The library's writer takes all tensors at once, which for a model on a GPU is a second copy of it.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    size = 0
    for name, (shape, dtype) in layout.items():
        start, size = size, size + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": CODES[dtype.name], "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header, separators=(",", ":"), default=int).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        written = sum(file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data) for array in arrays)
    assert written == size, "the arrays do not match the layout"


def write_several(files: Mapping[Path, Layout], arrays: Iterable[np.ndarray]) -> None:
    """`write`, of one stream into one file after another."""
    stream, left = iter(arrays), np.empty(0, np.uint8)

    def next_bytes(n: int) -> Iterator[np.ndarray]:
        nonlocal left
        while n:
            if not left.size:
                left = np.ascontiguousarray(next(stream)).reshape(-1).view(np.uint8)
            piece, left = left[:n], left[n:]
            n -= piece.size
            yield piece

    for path, layout in files.items():
        write(path, layout, next_bytes(n_bytes(layout)))


def n_bytes(layout: Layout) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())


def layout_of(arrays: Mapping[str, Any]) -> Layout:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}


class Stored:
    """The tensors of one or more files. Called with a name and a shape, it gives that tensor in its stored type."""

    def __init__(self, files: Mapping[Path, Any], described_by: str) -> None:
        self.described_by = described_by
        self.path = next(iter(files)).parent if len(files) > 1 else next(iter(files))
        self.metadata: dict[str, str] = next(iter(files.values())).metadata() or {}
        self.homes: dict[str, tuple[Path, Any]] = {}
        for path, file in files.items():
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if name in self.homes:
                    raise ValueError(f"{path} and {self.homes[name][0].name} both hold the tensor {name}.")
                self.homes[name] = path, file
        self.unread = set(self.homes)

    def __contains__(self, name: str) -> bool:
        return name in self.homes

    def __call__(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self:
            raise ValueError(f"{self.path} lacks the tensor {name}, which {self.described_by} calls for.")
        self.unread.discard(name)
        path, file = self.homes[name]
        stored = file.get_slice(name)
        if tuple(stored.get_shape()) != shape or stored.get_dtype() not in CODES.values():
            found = f"{stored.get_dtype()} {tuple(stored.get_shape())}"
            raise ValueError(f"{path}: {name} is {found}, but {self.described_by} calls for floats of shape {shape}.")
        return file.get_tensor(name)


@contextmanager
def opened(paths: Sequence[Path], described_by: str) -> Iterator[Stored]:
    """In the end every tensor must have been read. `described_by` names the file that says which there should be."""
    with ExitStack() as stack:
        files = {}
        for path in paths:
            if not path.is_file():
                raise FileNotFoundError(f"{path.parent} is incomplete: it has no {path.name}.")
            try:
                # A mapped file would keep every tensor that has been read in the process's memory.
                files[path] = stack.enter_context(safetensors.safe_open(path, "numpy", backend="pread"))
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from None
        yield (stored := Stored(files, described_by))
    if stored.unread:
        name = min(stored.unread)
        raise ValueError(
            f"{stored.homes[name][0]} holds the tensor {name}, which the model in {described_by} has no place for."
        )

"""A view of a weight matrix that refuses writes, and says how to make them.

Backends multiply by rounded or packed copies of a matrix, which a write to the master alone would leave behind.
"""

from typing import Any

import numpy as np

REFUSAL = (
    "A weight matrix cannot be edited in place. Take weights = model.state_dict(), edit those, and call "
    "model.load_state_dict(weights)."
)


class ReadOnlyMatrix(np.ndarray):
    """Copies of it are writable, as those of any read-only array are."""

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self.flags.writeable:
            raise ValueError(REFUSAL)
        super().__setitem__(index, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            if any(isinstance(x, ReadOnlyMatrix) and not x.flags.writeable for x in options["out"]):
                raise ValueError(REFUSAL)
            options["out"] = tuple(map(_plain, options["out"]))
        return getattr(ufunc, method)(*map(_plain, inputs), **options)


def _plain(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, ReadOnlyMatrix) else x


def read_only(matrix: np.ndarray) -> np.ndarray:
    view = matrix.view(ReadOnlyMatrix)
    view.flags.writeable = False
    return view

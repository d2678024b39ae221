"""A training or decoding step as one CUDA graph."""

import warnings
from collections.abc import Callable
from itertools import accumulate

import numpy as np

from ..operands import Array
from .device import Device, NotWarmError, first_line
from .graph import Graph

ALIGNMENT = 256
MAX_CAPTURES = 3
"""Attempts, for a step that keeps asking for kernels which it has not run before."""


class Replay:
    """The first call runs `step`, which compiles and tunes its kernels. The second captures it; all later ones replay.

    The inputs lie end to end in one device buffer, so that a step costs the host one copy and one launch.
    """

    def __init__(self, device: Device, step: Callable[..., None], capture: bool) -> None:
        self._device = device
        self._step = step
        self._attempts_left = MAX_CAPTURES if capture else 0
        self._warm = False
        self._inputs: list[Array] = []
        self._graph: Graph | None = None

    def __call__(self, *host: np.ndarray) -> None:
        with self._device.active():
            self._upload(host)
            if self._warm and self._attempts_left and not self._graph:
                self._capture()
            if self._graph:
                self._graph.launch()
            else:
                self._step(*self._inputs)
            self._warm = True

    def _upload(self, host: tuple[np.ndarray, ...]) -> None:
        *offsets, size = accumulate((-(-x.nbytes // ALIGNMENT) * ALIGNMENT for x in host), initial=0)
        pieces = list(zip(offsets, host, strict=True))
        if not self._inputs:
            self._packed = self._device.xp.empty((size,), np.uint8)
            self._inputs = [self._packed[at : at + x.nbytes].view(x.dtype).reshape(x.shape) for at, x in pieces]
        assert [(x.shape, x.dtype) for x in host] == [(x.shape, x.dtype) for x in self._inputs]
        self._device.upload(self._packed, pieces)

    def _capture(self) -> None:
        self._attempts_left -= 1
        try:
            self._graph = self._device.capture(lambda: self._step(*self._inputs))
        except Exception as error:  # the step has run before, so it is the capture that it cannot bear
            if isinstance(error, NotWarmError) and self._attempts_left:  # the model has changed since
                return
            self._attempts_left = 0
            reason = first_line(error)
            warnings.warn(f"The step runs kernel by kernel, not as one CUDA graph: {reason}.", stacklevel=2)

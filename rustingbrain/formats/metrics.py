"""A run's measurements: one JSON object a step in metrics.jsonl, and TensorBoard events beside them."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .events import EventFile

FILE, EVENTS = "metrics.jsonl", "tensorboard"

Line = dict[str, Any]
"""What was measured at one step."""


def _whole_lines(run: Path) -> Iterator[tuple[Line, int]]:
    """Each with the offset of its end. A kill or a full disk may have cut one short, and that one is passed over."""
    with (run / FILE).open("rb") as stream:
        end = 0
        for text in stream:
            end += len(text)
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                continue
            if text.endswith(b"\n") and isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line, end


def read(run: Path) -> Iterator[Line]:
    return (line for line, _ in _whole_lines(run))


class MetricsLog:
    """Goes on after `step`, and drops what a run logged past its last checkpoint."""

    def __init__(self, run: Path, step: int) -> None:
        self._path = run / FILE
        self._path.touch()
        with self._path.open("r+b") as stream:
            stream.truncate(max((end for line, end in _whole_lines(run) if line["step"] <= step), default=0))
        self._events = EventFile(run / EVENTS, step)

    def write(self, lines: list[Line]) -> None:
        finite = [{key: x for key, x in line.items() if not isinstance(x, float) or math.isfinite(x)} for line in lines]
        with self._path.open("a", encoding="utf-8", newline="\n") as stream:
            stream.writelines(json.dumps(line) + "\n" for line in finite)
        scalars = {key: value for key, value in finite[-1].items() if key not in ("step", "expert_load")}
        for layer, load in enumerate(finite[-1].get("expert_load", ())):
            scalars |= {f"least_expert_load/{layer}": min(load), f"most_expert_load/{layer}": max(load)}
        self._events.write(finite[-1]["step"], scalars)

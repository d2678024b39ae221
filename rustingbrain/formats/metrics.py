"""A run's measurements: one JSON object a step in metrics.jsonl, and TensorBoard events beside them."""

import json
import math
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FILE, EVENTS = "metrics.jsonl", "tensorboard"

Line = dict[str, Any]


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
        try:
            self._events: _Events | None = _Events(run / EVENTS, step)
        except ImportError:
            self._events = None

    def write(self, lines: list[Line]) -> None:
        finite = [{key: x for key, x in line.items() if not isinstance(x, float) or math.isfinite(x)} for line in lines]
        with self._path.open("a", encoding="utf-8", newline="\n") as stream:
            stream.writelines(json.dumps(line) + "\n" for line in finite)
        if self._events:
            self._events.write(finite[-1])


class _Events:
    """tensorboardX's own writer has a thread, which on a full disk dies and leaves training to wait for it."""

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.{secrets.token_hex(2)}"
        self._append(Event(file_version="brain.Event:2"))
        self._append(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))  # hides later steps

    def write(self, line: Line) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        scalars = {key: value for key, value in line.items() if key not in ("step", "expert_load")}
        for layer, load in enumerate(line.get("expert_load", ())):
            scalars |= {f"least_expert_load/{layer}": min(load), f"most_expert_load/{layer}": max(load)}
        values = [Summary.Value(tag=key, simple_value=value) for key, value in scalars.items()]
        self._append(Event(step=line["step"], summary=Summary(value=values)))

    def _append(self, event: Any) -> None:
        from tensorboardX.record_writer import masked_crc32c

        event.wall_time = time.time()
        data = event.SerializeToString()
        with self._path.open("ab") as stream:
            for part in (len(data).to_bytes(8, "little"), data):
                stream.write(part + masked_crc32c(part).to_bytes(4, "little"))

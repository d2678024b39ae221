"""The curves of language-model runs, from their metrics."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..data.text import StrPath
from ..formats import metrics
from ..formats.run import RECORD, read_record
from .canvas import axes_for, panels

MAX_POINTS = 400
CURVES = {"learning_rate": "Learning rate", "gradient_norm": "Gradient norm", "tokens_per_second": "Tokens a second"}
MAX_DIFFERENCES = 6


def is_run(folder: StrPath) -> bool:
    """Whether `train` or `finetune` wrote there."""
    return Path(folder, RECORD).is_file()


def runs(folders: StrPath | Sequence[StrPath]) -> Any:
    """Loss, learning rate, gradient norm, speed and expert load, of a finished or a running run.

    Several runs are overlaid in bits per byte, which compares across tokenizers, with the settings that differ.
    """
    paths = [Path(folder) for folder in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
    logs = [_series(path) for path in paths]
    in_bits = len(paths) > 1 and all("bits_per_byte" in log for log in logs)
    measure, unit = ("bits_per_byte", "bits per byte") if in_bits else ("loss", "nats a token")
    with_experts = any("expert_load" in log for log in logs)
    n_panels = 1 + len(CURVES)
    loss, *others = panels(n_panels + 2, columns=3) if with_experts else panels(n_panels, columns=2)
    axes_for(loss, "Loss: training, and validation as dots", xlabel="tokens", ylabel=unit)
    for number, (log, label) in enumerate(zip(logs, _labels(paths), strict=True)):
        colour = f"C{number}"
        loss.plot(*_thinned(log.get(measure, [])), color=colour, linewidth=1, label=label)
        loss.plot(*_thinned(log.get(f"val_{measure}", [])), "o", color=colour, markersize=4, markeredgecolor="black")
        for ax, (key, title) in zip(others, CURVES.items(), strict=False):
            axes_for(ax, title, xlabel="tokens").plot(*_thinned(log.get(key, [])), color=colour, linewidth=1)
        if "expert_load" in log:
            ax = axes_for(others[-2], "Least and most loaded expert", xlabel="tokens", ylabel="times its fair share")
            for extreme in (np.min, np.max):
                curve = [(tokens, extreme(load)) for tokens, load in log["expert_load"]]
                ax.plot(*_thinned(curve), color=colour, linewidth=1)
    for ax in others[: len(CURVES)]:
        ax.set_ylim(bottom=0)
    if with_experts:
        others[-2].set_ylim(bottom=0)
        path, log = next((path, log) for path, log in zip(paths, logs, strict=True) if "expert_load" in log)
        ax = axes_for(others[-1], "", xlabel="expert", ylabel="layer with experts")
        ax.set_title(f"Last load in {path.resolve().name}", parse_math=False)
        image = ax.imshow(log["expert_load"][-1][1], cmap="RdBu_r", vmin=0, vmax=2, aspect="auto")
        ax.figure.colorbar(image, ax=ax, label="times its fair share")
    if len(paths) > 1:
        for text in loss.figure.legend(loc="outside lower center", frameon=False).get_texts():
            text.set_parse_math(False)
    return loss.figure


def _series(run: Path) -> dict[str, list[tuple[int, Any]]]:
    if not is_run(run):
        raise ValueError(f"{run} is not the --out of a language model's run: it has no {RECORD}.")
    series: dict[str, list[tuple[int, Any]]] = {}
    for line in metrics.read(run):
        for key, value in line.items():
            series.setdefault(key, []).append((line.get("tokens", 0), value))
    if not series:
        raise ValueError(f"{run} has not logged a step yet.")
    return series


def _thinned(points: list[tuple[int, Any]]) -> np.ndarray:
    """The means of neighbouring points, as [x, y]."""
    array = np.array(points, float).reshape(-1, 2)
    return np.transpose([part.mean(axis=0) for part in np.array_split(array, MAX_POINTS) if len(part)] or array)


def _labels(paths: list[Path]) -> list[str]:
    records = [read_record(path) for path in paths]
    settings = [(record.given, record.settings) for record in records]
    differing = [name for name, value in settings[0][1].items() if any(s.get(name) != value for _, s in settings)]
    # What somebody chose explains more than what followed from it.
    differing.sort(key=lambda name: not any(name in given for given, _ in settings))
    labels = []
    for path, (_, chosen) in zip(paths, settings, strict=True):
        words = [f"{name}={_brief(chosen.get(name))}" for name in differing[:MAX_DIFFERENCES]]
        if len(differing) > MAX_DIFFERENCES:
            words.append("...")
        label = f"{path}: {', '.join(words)}" if words else str(path)
        labels.append(f" {label}")  # Matplotlib leaves out a label that starts with an underscore
    return labels


def _brief(value: Any) -> str:
    if isinstance(value, list):
        value = " ".join(Path(str(item)).name for item in value)
    return f"{value:.3g}" if isinstance(value, float) else str(value)[:40]

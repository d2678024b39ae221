"""Benchmark results side by side."""

from collections.abc import Mapping
from typing import Any

from .canvas import new_figure


def benchmarks(comparison: Mapping[str, Mapping[str, float]]) -> Any:
    """A Matplotlib figure of what `rb.compare_benchmarks` returns, with each workload's fastest bar at full length."""
    labels = list(dict.fromkeys(label for speeds in comparison.values() for label in speeds))
    figure = new_figure(8, 1.2 + 0.2 * (len(labels) + sum(len(speeds) + 1 for speeds in comparison.values())))
    axes, place, middles, keys = figure.subplots(), 0, [], {}
    for speeds in comparison.values():
        middles.append(place + (len(speeds) - 1) / 2)
        for label, speed in speeds.items():
            keys[label] = axes.barh(place, speed / max(speeds.values()), 0.9, color=f"C{labels.index(label)}")
            axes.bar_label(keys[label], [f"{speed:,.0f}"], padding=3, fontsize="small")
            place += 1
        place += 1
    axes.set_yticks(middles, list(comparison), parse_math=False)
    axes.set(xticks=[], xlim=(0, 1.12), ylim=(place - 1, -1), xlabel="tokens/s, scaled to each workload's fastest")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    legend = figure.legend(list(keys.values()), list(keys), loc="outside upper center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure

"""Lines up saved benchmark results."""

import json
from collections.abc import Sequence
from pathlib import Path

from ..checks import number
from ..data.text import StrPath

Comparison = dict[str, dict[str, float]]
"""Tokens a second, by workload and precision, then by file, backend and hardware."""


def compare_benchmarks(files: Sequence[StrPath]) -> Comparison:
    """Each workload's speed in every file that `rustingbrain bench --json` wrote."""
    if not files:
        raise ValueError("Give the files to compare, each written by rustingbrain bench --json.")
    paths, versions = [Path(file) for file in files], {}
    stems_differ = len({path.stem for path in paths}) == len(paths)
    table: Comparison = {}
    for path in paths:
        try:
            report = json.loads(path.read_bytes())
            versions[report["suite_version"]] = path
            for result in report["results"]:
                hardware = report["hardware"]["processor"]
                if result["backend"] in ("cuda", "cupy"):
                    hardware = result["kernel_path"].partition(" (")[0]
                label = f"{path.stem if stems_differ else path}: {result['backend']}, {hardware}"
                for row in result["rows"]:
                    if "error" not in row:
                        speeds = table.setdefault(f"{row['task']} {row['workload']}, {result['precision']}", {})
                        speeds[label] = number("tokens_per_second", row["tokens_per_second"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not the output of rustingbrain bench --json ({error!r}).") from None
    if len(versions) > 1:
        which = " and ".join(f"{path} has version {version}" for version, path in versions.items())
        raise ValueError(f"The files timed different work: {which} of the suite. Run the older again.")
    return table

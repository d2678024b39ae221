"""The limits that Linux control groups set, as containers, Slurm and systemd do. Those of a parent group bind too."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def _folders(controller: str) -> Iterator[Path]:
    """Of the process's group and all its parents, in version 2's one tree and in version 1's tree of the controller."""
    try:
        lines = MEMBERSHIP.read_text().splitlines()
    except OSError:  # not Linux
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            tree = MOUNT
        elif controller in controllers.split(","):
            tree = MOUNT / controller
        else:
            continue
        path = Path(group.lstrip("/"))
        for place in (path, *path.parents):
            yield tree / place


def _numbers(folder: Path, *names: str) -> list[int]:
    """Those in the files, or none if a file is missing or sets no limit, which is written "max" or -1."""
    with suppress(OSError, ValueError):
        numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
        if min(numbers) > 0:
            return numbers
    return []


def memory_limits() -> list[int]:
    """In bytes."""
    limits = []
    for folder in _folders("memory"):
        limits += _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
    return limits


def cpu_limits() -> list[float]:
    """In cores."""
    limits = []
    for folder in _folders("cpu"):
        if numbers := _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            quota, period = numbers
            limits.append(quota / period)
    return limits

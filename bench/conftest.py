"""Collects the benchmarks' own rows, and prints them as Markdown tables after pytest-benchmark's."""

import math
from collections import defaultdict

import pytest

TABLES = defaultdict(list)


def pytest_addoption(parser):
    parser.addoption("--draw", type=int, default=2027, help="the seed of the six random shapes")
    parser.addoption("--shakespeare", help="the path of tinyshakespeare.txt")


@pytest.fixture
def record(benchmark):
    def add(table, **row):
        benchmark.extra_info.update(row)
        TABLES[table].append(row)

    return add


def _cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 30 else f"{value:.2f}"


def pytest_terminal_summary(terminalreporter):
    for title, rows in TABLES.items():
        terminalreporter.section(title)
        for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
            terminalreporter.write_line(f"| {' | '.join(map(_cell, cells))} |")
        if ratios := [row["ratio"] for row in rows if "ratio" in row]:
            mean = math.prod(ratios) ** (1 / len(ratios))
            terminalreporter.write_line(f"ratio: geometric mean {mean:.2f}, least {min(ratios):.2f}")

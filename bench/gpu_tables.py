"""The GPU report's figures as Markdown tables."""

import math
import re
from collections import Counter

from . import writers
from .worker import CAPTURED, OURS, OURS_FLOAT8
from .workloads import GPU_ROWS

PYTORCH_MODES = ("eager", "compiled", "reduce-overhead")
WRITERS = (writers.BFLOAT16, writers.INT8, writers.EAGER, writers.COMPILED)
KERNELS_SHOWN = 14


def lines(data):
    title = "A REHEARSAL at toy sizes, not a GPU result: " * data["rehearsal"] + data["device"]
    tests = data.get("tests", {"output": ["not run"]})["output"][-1]
    tables = _steps(data) + _kernels(data["rows"]) + _race(data["race"]) + _generation(data["generation"])
    return [title, f"GPU tests: {tests}", *tables, *failures(data)]


def failures(data):
    return [
        f"{name}, {mode}: {result['error'].splitlines()[-1]}"
        for name, row in (data["rows"] | {"race": data["race"]} | data["generation"]).items()
        for mode, result in row.items()
        if "error" in result
    ]


def _table(header, rows):
    """A figure that is missing was computed as NaN."""
    cells = [header, ["---"] * len(header), *rows]
    return ["", *(f"| {' | '.join('-' if cell == 'nan' else cell for cell in row)} |" for row in cells)] if rows else []


def _figure(row, mode, name="tokens_per_second"):
    return row.get(mode, {}).get(name, math.nan)


def _fastest(row, modes):
    return max(modes, key=lambda mode: row.get(mode, {}).get("tokens_per_second", 0))


def _steps(data):
    modes, rows = (OURS, OURS_FLOAT8, *PYTORCH_MODES, CAPTURED), []
    for name, row in data["rows"].items():
        ours, best = _figure(row, OURS), _fastest(row, (*PYTORCH_MODES, CAPTURED))
        ratios = [
            ours / _figure(row, best),
            _figure(row, OURS_FLOAT8) / _figure(row, best),
            ours / _figure(row, _fastest(row, PYTORCH_MODES)),
            _figure(row, OURS, "peak_mib") / _figure(row, best, "peak_mib"),
            ours * GPU_ROWS[name].flops_per_token / (data["datasheet_flops"] or math.nan),
        ]
        rows.append([name, *(f"{_figure(row, mode):,.0f}" for mode in modes), *(f"{ratio:.2f}" for ratio in ratios)])
    ratio_names = "x fastest", "float8 x fastest", "x fastest but captured", "x its memory", "of datasheet"
    return _table(["tokens/s", *modes, *ratio_names], rows)


def _family(kernel):
    if "cudnn" in kernel:
        return "cuDNN"
    if kernel.startswith("triton_"):
        return "Inductor"
    return "cuBLAS" if re.search("nvjet|gemm|cutlass|splitK|cublas", kernel) else kernel.lstrip("_")[:26]


def _kernels(rows):
    found = []
    for name, row in rows.items():
        for mode in (OURS, OURS_FLOAT8):
            families = Counter()
            for kernel, ms in row.get(mode, {}).get("kernel_ms", {}).items():
                families[_family(kernel)] += ms
            if families:
                largest = ", ".join(f"{family} {ms:.2f}" for family, ms in families.most_common(KERNELS_SHOWN))
                found.append([f"{name}, {mode}", f"{families.total():.2f}", largest])
    return _table(["ms a step", "all kernels", "by kernel"], found)


def _race(results):
    rows = [
        [mode, str(result["steps"]), f"{result['loss']:.3f}", f"{result['seconds']:.2f}"]
        for mode, result in results.items()
        if "error" not in result
    ]
    return _table(["race on Tiny Shakespeare", "steps", "validation loss", "seconds"], rows)


def _generation(tasks):
    rows = []
    for name, row in tasks.items():
        ratio = _figure(row, writers.BFLOAT16) / _figure(row, _fastest(row, WRITERS[2:]))
        rows.append([name, *(f"{_figure(row, mode):,.0f}" for mode in WRITERS), f"{ratio:.2f}"])
    return _table(["tokens/s", *WRITERS, "bfloat16 x fastest"], rows)

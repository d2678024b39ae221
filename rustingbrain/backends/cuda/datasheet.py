"""NVIDIA's published peaks: float32 without tensor cores, and dense bfloat16 with float32 accumulation."""

import re

from ..operands import BFLOAT16, FLOAT32, DType

TERAFLOPS = {
    r"H100 80GB HBM3|H200": (67.0, 989.0),
    r"H100 PCIe": (51.0, 756.0),
    r"H100 NVL|H200 NVL": (60.0, 835.0),
    r"A100[- ](SXM4-|PCIE-)?[48]0GB( PCIe)?": (19.5, 312.0),
    r"L40S": (91.6, 362.0),
    r"L4": (30.3, 121.0),
    r"GeForce RTX 3090": (35.6, 71.0),
    r"GeForce RTX 4090": (82.6, 165.2),
    r"GeForce RTX 5090": (104.8, 209.5),
}
"""By the whole name that the driver gives, since a laptop part or a MIG slice shares the start of it."""


def peak_flops(card_name: str, dtype: DType) -> float | None:
    for pattern, peaks in TERAFLOPS.items():
        if re.fullmatch(pattern, card_name.removeprefix("NVIDIA ")) and dtype in (FLOAT32, BFLOAT16):
            return peaks[dtype == BFLOAT16] * 1e12
    return None

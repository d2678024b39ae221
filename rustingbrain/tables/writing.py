"""CSV in which text stays text when a spreadsheet opens it."""

from collections.abc import Iterator

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .table import as_text, cast_all, matches

CHUNK_ROWS = 1 << 16

_FORMULA = r"^\s*[-+=@]|^[\t\r]"
_SIGNED_NUMBER = r"^ *[-+]( ?\p{Sc}?[\d.,'\pZ]+([eE][-+]?\d+)?[%°\p{Sc}\pL]{0,4})? *$"
_NEED_QUOTES = '",;\t\n\r'
"""Semicolons and tabs too, since some spreadsheets split on them and would start a cell there."""


def csv_chunks(frame: pd.DataFrame) -> Iterator[str]:
    """The header, then many lines at a time."""
    yield ",".join(_guarded(pa.array(map(str, frame.columns), pa.large_string())).to_pylist()) + "\n"
    comma, newline, nothing = (pa.scalar(text, pa.large_string()) for text in (",", "\n", ""))
    for start in range(0, len(frame), CHUNK_ROWS):
        columns = [
            as_text(column) if column.dtype.kind in "iuf" else _guarded(as_text(column))
            for _, column in frame.iloc[start : start + CHUNK_ROWS].items()
        ]
        columns[-1] = pc.binary_join_element_wise(columns[-1], newline, nothing)
        yield _all_bytes(pc.binary_join_element_wise(*columns, comma)).decode()


def _all_bytes(cells: pa.Array) -> bytes:
    _, offsets, data = cells.buffers()
    ends = memoryview(offsets).cast("q")
    return data[ends[cells.offset] : ends[cells.offset + len(cells)]].to_pybytes()


def _guarded(cells: pa.Array) -> pa.Array:
    """With an apostrophe before what would run as a formula, and quotes where they are needed."""
    everything = _all_bytes(cells)
    suspect = any(byte in everything for byte in b"-+=@\t\r") and cast_all(cells, pa.float64()) is None
    if suspect and (formulas := matches(cells, _FORMULA)).any():
        cells = pc.if_else(formulas & ~matches(cells, _SIGNED_NUMBER), pc.binary_replace_slice(cells, 0, 0, "'"), cells)
    if any(byte in everything for byte in _NEED_QUOTES.encode()):
        awkward = matches(cells, f"[{_NEED_QUOTES}]")
        quote, nothing = pa.scalar('"', cells.type), pa.scalar("", cells.type)
        wrapped = pc.binary_join_element_wise(quote, pc.replace_substring(cells, '"', '""'), quote, nothing)
        cells = pc.if_else(awkward, wrapped, cells)
    return cells

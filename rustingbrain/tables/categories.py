"""Which spellings in a column mean the same category."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from .table import NO_VALUE, Table

EMPTY = ""
"""The key of an empty cell."""
COMMON_ROWS, COMMON_SHARE = 5, 0.1


def key(text: str, exact_case: bool = False) -> str:
    """The same for "New York", " new  york." and its full-width form, and for 7, 07 and 7.0."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    text = text.strip('"').removesuffix(".") or text
    if whole := re.fullmatch(r"(-?)0*(\d+)(\.0+|,00?)?", text):
        return whole[1] + whole[2]
    return text if exact_case else text.casefold()


@dataclass(frozen=True)
class Groups:
    keys: list[str]
    """In order. EMPTY is among them if a cell is empty."""
    labels: list[Any]
    """Each group's commonest spelling, as a number or a boolean if it is one."""
    codes: np.ndarray
    """Each row's group."""
    exact_case: bool
    merged: list[tuple[str, str]]
    """Other spellings, each with the one that it was taken for."""


def _case_matters(texts: list[str], counts: np.ndarray) -> bool:
    """It does in short codes such as AA, Aa and aa, when more than one spelling is common."""
    spellings: dict[str, dict[str, int]] = {}
    for text, count in zip(texts, counts, strict=True):
        if len(text) <= 2 and key(text) not in ("no", *NO_VALUE):
            group = spellings.setdefault(key(text), {})
            group[key(text, True)] = group.get(key(text, True), 0) + count
    tallies = [sorted(group.values()) for group in spellings.values() if len(group) > 1]
    return any(tally[-2] >= max(COMMON_ROWS, COMMON_SHARE * sum(tally)) for tally in tallies)


def _na_is_a_code(texts: list[str]) -> bool:
    """As it is among EU and APAC, or DE and FR."""
    others = {text for text in texts if text.lower() not in NO_VALUE}
    return len(others) > 1 and "YES" not in others and all(re.fullmatch("[A-Z]{2,5}", text) for text in others)


def _order(key: str) -> tuple[float, str]:
    return float(key) if re.fullmatch(r"-?\d+(\.\d+)?", key) else np.inf, key


def _typed(labels: list[str], boolean: bool) -> list[Any]:
    filled = [label for label in labels if label]
    if boolean:
        return [label and label == "True" for label in labels]
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", label) for label in filled):
        return [label and int(label) for label in labels]
    if all(re.fullmatch(r"-?(0|[1-9]\d{0,8})(\.\d{0,5}[1-9]|\.0)?", label) for label in filled):
        return [label and float(label) for label in labels]
    return labels


def group(table: Table, position: int) -> Groups:
    distinct, column = table.distinct(position), table.column(position)
    texts = distinct.texts.to_pylist()
    exact_case, kept = _case_matters(texts, distinct.counts), "NA" if _na_is_a_code(texts) else None
    keys = [EMPTY if text.lower() in NO_VALUE and text != kept else key(text, exact_case) for text in texts]
    spelling = {keys[i]: texts[i] for i in np.argsort(distinct.counts, kind="stable")}  # the commonest comes last
    ordered = sorted(spelling, key=_order)
    place = {name: i for i, name in enumerate(ordered)}
    labels: list[Any] = [name and spelling[name] for name in ordered]
    stored = column.dropna().iloc[:1].tolist()
    if table.separator or not all(isinstance(cell, str) for cell in stored):
        labels = _typed(labels, not table.separator and set(labels) <= {"True", "False", EMPTY})
    merged = [(text, spelling[name]) for text, name in zip(texts, keys, strict=True) if name and text != spelling[name]]
    return Groups(ordered, labels, np.array([place[name] for name in keys])[distinct.codes], exact_case, merged)

"""Checks of the values that users pass, with messages that name the parameter and what it allows."""

import math
import re
from collections.abc import Collection, Iterable
from numbers import Integral, Real


def whole_number(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, not {value!r}.")
    return int(value)


def number(name: str, value: object, *, zero: bool = False, below: float = math.inf) -> float:
    """A finite number above zero (or at it, with `zero`) and under `below`."""
    if not isinstance(value, bool) and isinstance(value, (float, Real)):
        result = float(value)
        if 0 < result < below or (zero and result == 0):
            return result
    upper = "" if below == math.inf else f" and below {below:g}"
    raise ValueError(f"{name} must be a number {'of at least' if zero else 'above'} 0{upper}, not {value!r}.")


def byte_count(name: str, value: object) -> int:
    """From bytes, or text such as "24G", "80 GB" or "512MiB". The units are powers of 1,024, as a card's are."""
    found = re.fullmatch(r"(\d{1,6}(?:\.\d*)?) *([MGT])(?:I?B)?", str(value).strip().upper())
    n_bytes = float(found[1]) * 1024 ** (2 + "MGT".index(found[2])) if found else value
    if not isinstance(n_bytes, Real) or not 1 << 20 <= float(n_bytes) < math.inf:
        raise ValueError(f"{name} must be a size with its unit, such as 24G, not {value!r}.")
    return int(float(n_bytes))


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return value


def known_names(kind: str, names: Iterable[str], choices: Collection[str]) -> None:
    for name in names:
        if name not in choices:
            from difflib import get_close_matches

            nearest = get_close_matches(str(name)[:100], choices, n=1, cutoff=0.5)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else f"There are {', '.join(choices)}."
            raise ValueError(f"{name!r} is not a known {kind}. {advice}")

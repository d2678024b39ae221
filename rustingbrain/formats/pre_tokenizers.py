"""Names a tokenizer's pre-tokenizer, because llama.cpp and transformers take a name for it and not its regex."""

import json
from typing import Any

from ..data.tokenizer import SPLIT, Tokenizer

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"


def _by_letters(digits: str) -> str:
    return "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _by_case(suffix: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return "|".join([words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


PATTERNS = {
    "qwen35": SPLIT,
    "qwen2": _by_letters(r"\p{N}"),
    "llama-bpe": _by_letters(r"\p{N}{1,3}"),
    "tekken": _by_case("", r"\p{N}"),
    "gpt-4o": _by_case(f"{_CONTRACTIONS}?", r"\p{N}{1,3}"),
}
"""By llama.cpp's names."""


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
_GPT_2 = _BYTES | {"use_regex": True}
_STEPS = {name: [_split(pattern), _BYTES] for name, pattern in PATTERNS.items()} | {
    "gpt-2": [_GPT_2],
    "smollm": [{"type": "Digits", "individual_digits": True}, _GPT_2],
    "bytes": [_BYTES],
}


def steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer or pre-tokenizer of tokenizer.json as a flat list, less what only affects offsets."""
    if part is None:
        return []
    if part["type"] == "Sequence":
        return [step for inner in part.get("pretokenizers", part.get("normalizers", [])) for step in steps(inner)]
    return [{key: value for key, value in part.items() if key != "trim_offsets"}]


def name(tokenizer: Tokenizer) -> str | None:
    """None unless it is byte-level BPE with a known split."""
    spec = json.loads(tokenizer.inner.to_str())
    found = next((name for name, known in _STEPS.items() if steps(spec["pre_tokenizer"]) == known), None)
    normalizer = [{"type": "NFC"}] if found == "qwen2" else []
    return found if spec["model"]["type"] == "BPE" and steps(spec["normalizer"]) == normalizer else None

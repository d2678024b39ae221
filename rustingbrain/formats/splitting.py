"""Recognises how a tokenizer splits text before BPE, for programs that take a name for that and not the rule."""

import json
from typing import Any

from ..data.tokenizer import SPLIT, Tokenizer

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LLAMA_3 = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_ONE_DIGIT = r"\p{N}{1,3}", r"\p{N}"
PATTERNS = {
    "gpt-4o": SPLIT,
    "llama-bpe": _LLAMA_3,
    "qwen2": _LLAMA_3.replace(*_ONE_DIGIT),
    "tekken": SPLIT.replace(f"{_CONTRACTIONS}?", "").replace(*_ONE_DIGIT),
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

"""A tokenizer in GGUF's terms: byte-level BPE with a split that llama.cpp has a name for, or SentencePiece's BPE."""

import json
import re
import warnings
from enum import IntEnum
from typing import Any, NoReturn

from ..data.tokenizer import Tokenizer
from ..data.tokenizer.chat import END_OF_TRANSMISSION
from . import pre_tokenizers

_SPACE = "\u2581"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER_APPLIES = "<no> <merges>"
"""llama.cpp insists on at least one merge."""

_NAMES = {
    ("gpt-4o", False): "gpt-4o",
    ("qwen35", False): "qwen35",
    ("bytes", False): "smollm",  # without merges, any split gives the same
    ("gpt-2", False): "gpt-2",
    ("smollm", False): "smollm",
    ("qwen2", False): "qwen2",
    ("llama-bpe", True): "llama-bpe",
    ("llama-bpe", False): "dbrx",
    ("tekken", True): "tekken",
}
"""By split and by ignore_merges, which llama.cpp takes from the name too."""


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"llama.cpp would split text in another way than this tokenizer, because of its {what}. "
        "The bpe and byte tokenizers export, and those of Llama, Mistral, Qwen and SmolLM."
    )


def add(writer: Any, tokenizer: Tokenizer, vocab_size: int) -> None:
    spec = json.loads(tokenizer.inner.to_str())
    model = spec["model"]
    if model["type"] != "BPE":
        _refuse(f"model type, {model['type']}")
    for field in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[field]:
            _refuse(field)
    # llama.cpp takes the size of the vocabulary from this list.
    tokens, kinds = [f"[PAD{i}]" for i in range(vocab_size)], [Kind.UNUSED] * vocab_size
    for text, i in model["vocab"].items():
        if i < vocab_size:
            tokens[i], kinds[i] = text, Kind.BYTE if model["byte_fallback"] and _BYTE.fullmatch(text) else Kind.NORMAL
    for token in spec["added_tokens"]:
        if token["id"] >= vocab_size:
            continue
        for field in ("lstrip", "rstrip", "single_word"):
            if token[field]:
                _refuse(f"{field} on the token {token['content']!r}")
        if kinds[token["id"]] != Kind.BYTE:
            tokens[token["id"]] = token["content"]
            kinds[token["id"]] = Kind.CONTROL if token["special"] else Kind.USER_DEFINED
    if model["byte_fallback"]:
        _add_sentencepiece(writer, spec, tokens, kinds)
    else:
        _add_byte_level(writer, model, pre_tokenizers.name(tokenizer))
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in kinds])
    _add_special_tokens(writer, tokenizer)
    if len(named := tokenizer.config.chat_templates) > 1:
        writer.add_chat_template([{"name": name, "template": source} for name, source in named.items()])
    elif tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _add_byte_level(writer: Any, model: dict[str, Any], split: str | None) -> None:
    if split is None or (split == "bytes" and model["merges"]):
        _refuse("pre_tokenizer or normalizer (the char tokenizer has neither)")
    if (split, model["ignore_merges"]) not in _NAMES:
        _refuse("ignore_merges")
    if split in ("gpt-4o", "tekken"):
        warnings.warn(
            f"llama.cpp approximates this tokenizer's split ({split}): words with combining marks, as in Hindi, or "
            "with capitals outside ASCII may get other tokens.",
            stacklevel=2,
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_NAMES[split, model["ignore_merges"]])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or [_NEVER_APPLIES])


def _add_sentencepiece(writer: Any, spec: dict[str, Any], tokens: list[str], kinds: list[Kind]) -> None:
    """llama.cpp joins any two neighbours that make a token, highest score first. Scores follow from the merges."""
    model = spec["model"]
    steps = pre_tokenizers.steps(spec["normalizer"]) + pre_tokenizers.steps(spec["pre_tokenizer"])
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    metaspace = {"type": "Metaspace", "replacement": _SPACE, "split": False}
    prefixed = [[{"type": "Prepend", "prepend": _SPACE}, spaces]]
    prefixed += [[metaspace | {"prepend_scheme": scheme}] for scheme in ("first", "always")]
    if steps not in (*prefixed, [spaces], [metaspace | {"prepend_scheme": "never"}]):
        _refuse("pre_tokenizer or normalizer")
    ordinary = {text for text, kind in zip(tokens, kinds, strict=True) if kind == Kind.NORMAL}
    merges = {tuple(pair) for pair in model["merges"]}
    for text in ordinary:
        pairs = ((text[:cut], text[cut:]) for cut in range(1, len(text)))
        if any(ordinary.issuperset(pair) and pair not in merges for pair in pairs):
            _refuse(f"merges, which are not all the ways to make {text!r}")
    if kinds.count(Kind.BYTE) != 256:
        _refuse("byte_fallback, which lacks the tokens of some bytes")
    scores: dict[str, float] = {}
    for rank, pair in enumerate(model["merges"]):
        scores.setdefault("".join(pair), -float(rank))
    if (unknown := model["vocab"].get(model["unk_token"])) is not None:
        kinds[unknown] = Kind.UNKNOWN
        writer.add_unk_token_id(unknown)
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([scores.get(text, -float(len(merges))) for text in tokens])
    writer.add_add_space_prefix(steps in prefixed)


def _add_special_tokens(writer: Any, tokenizer: Tokenizer) -> None:
    """llama.cpp gives a start or end token that is left out an id of its own choice, so both are always written."""
    if len(tokenizer.start_ids) > 1:
        _refuse("post_processor, which adds several start tokens")
    ends = sorted(tokenizer.end_ids, key=lambda token: token != tokenizer.end_id)
    if not ends:
        ends = tokenizer.encode(END_OF_TRANSMISSION).tolist()[-1:]
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add_id, token in zip(adders, ends, strict=False):
        add_id(token)
    if len(ends) > len(adders):
        left = [tokenizer.decode([token]) for token in ends[len(adders) :]]
        warnings.warn(f"GGUF holds three end tokens, so llama.cpp may not stop at {left}.", stacklevel=2)
    named = tokenizer.inner.token_to_id(tokenizer.config.tokens.get("bos_token", ""))
    starts = [token for token in (*tokenizer.start_ids, named, *ends) if token is not None]
    if starts:
        writer.add_bos_token_id(starts[0])
    # As in llama.cpp's converter, what tokenizer_config.json says overrules tokenizer.json.
    add_start, add_end = (tokenizer.config.fields.get(f"add_{name}_token") for name in ("bos", "eos"))
    writer.add_add_bos_token(add_start if isinstance(add_start, bool) else bool(tokenizer.start_ids))
    writer.add_add_eos_token(add_end is True)

"""Tokenizers built as those of published models are, and chat templates with the habits of theirs."""

import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from rustingbrain.formats.pre_tokenizers import PATTERNS

TEXT = "The cat sat on a mat in 2024, and then the 12345 cats didn't sit there.\n" * 3 + "user assistant system\n\n" * 3
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", "</s>"]

_TURN = "{{ '<|im_start|>' + m.role + '\\n' + text + '<|im_end|>\\n' }}"
_ASK = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
CHATML = "{% for m in messages %}{% set text = m.content %}" + _TURN + "{% endfor %}" + _ASK
WITH_START = "{{ bos_token }}" + CHATML.replace("m.content", "m.content | trim")
THINKING = CHATML.replace(
    "{% set text = m.content %}",
    "{% set text = m.content.split('</think>')[-1] %}"
    "{% if loop.last and m.role == 'assistant' %}{% set text = '<think>' + m.reasoning_content | default('') "
    "+ '</think>' + text %}{% endif %}",
)
"""Like Qwen3's, it keeps the reasoning of the last answer only."""
INSTRUCTIONS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content + eos_token }}"
    "{% else %}{{ raise_exception('Only user and assistant') }}{% endif %}{% endfor %}"
)
OPENS_THOUGHT = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "assistant\\n'", "assistant\\n<think>\\n'"
)
"""Like R1-Distill's, its prompt opens a thought, and it drops the reasoning of every answer."""
SYSTEM_LAST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' else '' }}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
)
"""Like Mistral 0.3's, it puts the system message into the user's, if that is the last message."""


def _with_start(inner):
    start = [("<s>", inner.token_to_id("<s>"))]
    inner.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", special_tokens=start)


def byte_level(split="qwen2", start=False):
    inner = tokenizers.Tokenizer(models.BPE(ignore_merges=split in ("llama-bpe", "tekken")))
    inner.normalizer = normalizers.NFC() if split == "qwen2" else None
    steps = [pre_tokenizers.Split(tokenizers.Regex(PATTERNS[split]), "isolated")] if split in PATTERNS else []
    steps += [pre_tokenizers.Digits(True)] if split == "smollm" else []
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(False, use_regex=split not in PATTERNS)]
    )
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator([TEXT], trainer)
    inner.add_special_tokens(SPECIAL)
    if start:
        _with_start(inner)
    return inner


def sentencepiece(legacy=True, normalized=False):
    """As transformers converts Llama 2's: a merge for every way to make each piece, in the order of the pieces."""
    words = dict.fromkeys(f"▁{word}" for word in TEXT.split())
    parts = {word[i:j]: None for word in words for i in range(len(word)) for j in range(i + 1, len(word) + 1)}
    pieces = sorted(parts, key=lambda piece: (len(piece) + sum(map(ord, piece)) % 3, piece))
    vocab = {text: i for i, text in enumerate(["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *pieces])}
    merges = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    inner = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if legacy:
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    inner.decoder = decoders.Sequence(steps)
    inner.add_special_tokens([tokenizers.AddedToken(text, normalized=normalized) for text in ("<unk>", "<s>", "</s>")])
    _with_start(inner)
    return inner


def written(folder, inner, **settings):
    folder.mkdir(exist_ok=True)
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | settings))
    return folder

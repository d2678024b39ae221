"""Text to ids and back, on the `tokenizers` library, so that every tokenizer here is also a Hugging Face one."""

import copy
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from ...checks import whole_number
from ..text import StrPath
from . import chat, templates
from .config import TokenizerConfig
from .encoder import Encoder, cut_at_words
from .messages import Messages, checked

KINDS = ("bpe", "byte", "char")
END_OF_TEXT = "<|endoftext|>"
N_BYTES = 256
BROKEN = "\N{REPLACEMENT CHARACTER}"
"""What the first bytes of a character decode to."""

# The split of Qwen3.5. It keeps combining marks with their letters, which scripts such as Devanagari need, and
# llama.cpp computes it exactly. That of o200k_base keeps them too, but llama.cpp only approximates it.
_WORDS = r"'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+"
SPLIT = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _byte_symbols() -> list[str]:
    """Byte-level tokenizers write a visible byte as itself, and the others as the characters from 256 on."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) >= N_BYTES))
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(N_BYTES)]


def _with_exact_markers(inner: tokenizers.Tokenizer, config: TokenizerConfig) -> tokenizers.Tokenizer:
    """Marked as normalized, Llama 2's "</s>" would be sought as "▁</s>", and so be found only after a space."""
    used = " ".join([*config.tokens.values(), *config.chat_templates.values()])
    changed = {
        token.content
        for token in inner.get_added_tokens_decoder().values()
        if token.normalized and (token.special or token.content in used)
        if inner.normalizer and inner.normalizer.normalize_str(token.content) != token.content
    }
    if not changed:
        return inner
    spec = json.loads(inner.to_str())
    for token in spec["added_tokens"]:
        token["normalized"] &= token["content"] not in changed
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


class Tokenizer(Encoder):
    """Make one with `bpe`, `byte`, `char` or `load`."""

    def __init__(self, inner: tokenizers.Tokenizer, config: TokenizerConfig | None = None) -> None:
        inner.no_truncation()
        inner.no_padding()
        self.config = config or TokenizerConfig()
        for content, options in self.config.added_tokens:
            if inner.token_to_id(content) is None:
                inner.add_tokens([tokenizers.AddedToken(content, **options)])
        self.inner = inner = _with_exact_markers(inner, self.config)
        self.ids = np.array(sorted(set(inner.get_vocab().values())), np.int64)
        if not self.ids.size:
            raise ValueError("The tokenizer has no tokens.")
        listed = [token for token in self.config.end_ids if token in self.ids]
        named = inner.token_to_id(self.config.tokens.get("eos_token", END_OF_TEXT))
        if named is None:
            named = next((token for token in listed if token in inner.get_added_tokens_decoder()), None)
        self.end_id: int | None = named
        """Follows each text in training when there are several."""
        self.end_ids: tuple[int, ...] = tuple(dict.fromkeys(listed + ([] if named is None else [named])))
        """Each ends generation: those of the model's config and generation config, and `end_id`."""

    def limited_to(self, vocab_size: int) -> "Tokenizer":
        """For a model of that size. Added tokens may lie past it, and a text that needs one is then refused."""
        if self.vocab_size <= vocab_size:
            return self
        if not set(self.ids[self.ids >= vocab_size].tolist()) <= self.inner.get_added_tokens_decoder().keys():
            raise ValueError(f"The tokenizer has {self.vocab_size} tokens, more than vocab_size ({vocab_size}).")
        other = copy.copy(self)
        other.limit, other.ids = vocab_size, self.ids[self.ids < vocab_size]
        other.end_ids = tuple(token for token in self.end_ids if token < vocab_size)
        other.end_id = self.end_id if self.end_id in other.end_ids else None
        return other

    @classmethod
    def bpe(cls, texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        """Byte-level BPE learnt from texts, with at most vocab_size tokens. It can encode any text."""
        if whole_number("vocab_size", vocab_size) < N_BYTES:
            raise ValueError(
                f"BPE needs a vocab_size of at least {N_BYTES}, not {vocab_size}; or use the char tokenizer."
            )
        if vocab_size == N_BYTES:
            return cls.byte()
        inner, texts = tokenizers.Tokenizer(models.BPE()), [texts] if isinstance(texts, str) else list(texts)
        bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(tokenizers.Regex(SPLIT), "isolated"), bytes_only]
        )
        inner.decoder = decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=min(vocab_size, N_BYTES + 1 + sum(map(len, texts))),  # the library reserves room for all
            min_frequency=2,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=_byte_symbols(),
            show_progress=False,
        )
        inner.train_from_iterator((piece for text in texts for piece in cut_at_words(text)), trainer)
        return cls(inner)

    @classmethod
    def byte(cls) -> "Tokenizer":
        """One token a UTF-8 byte, whose value is its id."""
        inner = tokenizers.Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(_byte_symbols())}, []))
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder = decoders.ByteLevel()
        return cls(inner)

    @classmethod
    def char(cls, texts: Iterable[str]) -> "Tokenizer":
        """One token for each character in texts. Any other character is an error."""
        alphabet = sorted(set().union(*texts))
        # The library drops unknown characters, unless it has an unknown token that is not in the vocabulary.
        inner = tokenizers.Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, [], unk_token="<unk>"))
        inner.decoder = decoders.Fuse()
        return cls(inner)

    @classmethod
    def load(cls, path: StrPath) -> "Tokenizer":
        """From a tokenizer.json, or a folder that holds one, with the config files beside it."""
        file = Path(path, "tokenizer.json") if Path(path).is_dir() else Path(path)
        if not file.is_file():
            raise FileNotFoundError(f"{file} does not exist. A tokenizer is {', '.join(KINDS)} or a tokenizer.json.")
        config = TokenizerConfig.read(file.parent)
        try:
            return cls(tokenizers.Tokenizer.from_file(str(file)), config)
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"{file} is damaged or no tokenizer: {error}") from None

    def save(self, folder: Path) -> None:
        """Write tokenizer.json and its config files into a folder that exists."""
        (folder / "tokenizer.json").write_text(self.inner.to_str(), "utf-8")
        self.config.write(folder, self._named_tokens, self.special_ids)

    @property
    def _named_tokens(self) -> dict[str, str]:
        end = {} if self.end_id is None else {"eos_token": self.inner.id_to_token(self.end_id)}
        return self.config.tokens | end

    @property
    def special_ids(self) -> dict[str, Any]:
        """The start, end and padding tokens as a model's config lists them."""
        ids: dict[str, Any] = {}
        for name in ("bos_token", "pad_token"):
            token = self.config.tokens.get(name)
            ids[f"{name}_id"] = self.config.generation.get(f"{name}_id", token and self.inner.token_to_id(token))
        ids["eos_token_id"] = list(self.end_ids) if len(self.end_ids) > 1 else next(iter(self.end_ids), None)
        if self.limit is not None and (ids["pad_token_id"] or 0) >= self.limit:
            ids["pad_token_id"] = None  # transformers cannot build an embedding that lacks its padding token
        return {name: value for name, value in ids.items() if value is not None}

    @cached_property
    def start_ids(self) -> tuple[int, ...]:
        """What the tokenizer puts before a text: a start token, or nothing."""
        if self.inner.post_processor is None:
            return ()
        probe = self.inner.encode(self.decode(self.ids[-1:]) or "a")
        return tuple(probe.ids[: probe.sequence_ids.index(0)])

    def encode_prompt(self, text: str) -> np.ndarray:
        """`encode`, after the start token if the tokenizer adds one and the text does not begin with it."""
        ids, start = self.encode(text), np.array(self.start_ids, np.int32)
        return ids if np.array_equal(ids[: len(start)], start) else np.concatenate([start, ids])

    @property
    def chat_template(self) -> str | None:
        """The Jinja source that `encode_chat` renders."""
        return self.config.chat_templates.get("default")

    def for_chat(self, template: str | None = None) -> "Tokenizer":
        """A copy whose chat template is `template`, else its own, else the default. What closes an answer is an end.

        `template` is Jinja source, or the name of one of ours: "default" or "chatml".
        """
        if template is None and (self.chat_template is None or templates.FIRST_DEFAULT_MARK in self.chat_template):
            template = "default"
        if template == "chatml":
            template = templates.chatml(self.decode(self.start_ids))
        elif template == "default":
            template = templates.default(self.decode(self.start_ids), self._default_closing())
        other = copy.copy(self)
        if template is not None:
            other.config = self.config.with_chat_template(template)
        if closing := other.template().closing:
            other.end_ids = tuple(dict.fromkeys([*self.end_ids, int(self.encode(closing)[-1])]))
        return other

    @property
    def complete_template(self) -> str:
        """The name of the template of ours that suits its tokens."""
        return "default" if self.inner.token_to_id("<|im_end|>") is None else "chatml"

    def _default_closing(self) -> str:
        if self.end_ids:
            return self.decode([self.end_ids[0] if self.end_id is None else self.end_id])
        if isinstance(self.inner.decoder, decoders.ByteLevel):
            return chat.END_OF_TRANSMISSION
        raise ValueError("The tokenizer has no end token, so an answer could never end. Use a bpe or byte tokenizer.")

    @cached_property
    def _markers(self) -> tuple[list[str], list[str]]:
        """The text of the special tokens, and of the other added ones."""
        added = [token for token in self.inner.get_added_tokens_decoder().values() if token.content.strip()]
        return [token.content for token in added if token.special], [t.content for t in added if not t.special]

    def template(self, **variables: Any) -> chat.Template:
        """The chat template, with the variables that it will be given."""
        named = self.config.chat_templates
        if not (source := (variables.get("tools") and named.get("tool_use")) or named.get("default")):
            raise ValueError(
                "The model has no chat template: it continues plain text. Use an instruct model, or fine-tune this one "
                "on conversations."
            )
        ends = [self.decode([token]) for token in sorted(self.end_ids, key=lambda token: token != self.end_id)]
        special, others = self._markers
        return chat.Template(source, self._named_tokens | variables, [special + ends, others], ends)

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True, **variables: Any) -> np.ndarray:
        """int32 ids of messages such as {"role": "user", "content": "Hi"}, by default with the header of an answer.

        The template alone writes start tokens. `variables` go to it, such as `tools` or `enable_thinking`.
        """
        return self.encode(self.template(**variables).render(checked(messages), add_generation_prompt))

    def chat_examples(self, messages: Messages, **variables: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The sequences that teach a conversation: ids, and for each whether it is learnt.

        There is one, unless the template rewrites earlier turns. Then each answer follows its own prompt.
        """
        return map(self.encode_passage, self.template(**variables).passages(checked(messages)))

    def chat_example(self, messages: Messages, **variables: Any) -> tuple[np.ndarray, np.ndarray]:
        """The ids of `encode_chat(messages, False)`, and for each whether it is part of an answer or its end marker."""
        template, messages = self.template(**variables), checked(messages)
        whole, passages = template.render(messages, False), list(template.passages(messages))
        if len(passages) != 1 or not whole.startswith(passages[0].text):
            raise ValueError(
                "With this chat template the answers are not in one text as generated; call chat_examples."
            )
        return self.encode_passage(chat.Passage(whole, passages[0].learnt))

    def encode_passage(self, passage: chat.Passage) -> tuple[np.ndarray, np.ndarray]:
        """No token spans the start of what is learnt, since generation could not produce one that does."""
        text, cuts = passage.text, [0, *(cut for span in passage.learnt for cut in span), len(passage.text)]
        parts = [self.encode_after(text[:start], text[start:stop]) for start, stop in pairwise(cuts)]
        return np.concatenate(parts), np.repeat(np.arange(len(parts)) % 2 == 1, [len(part) for part in parts])

    @property
    def vocab_size(self) -> int:
        """One more than the largest id."""
        return int(self.ids[-1]) + 1

    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ids, special tokens included."""
        ids = [int(i) for i in ids]
        text = self.inner.decode(ids, skip_special_tokens=False)
        if BROKEN not in text or not self._fallback_bytes:
            return text
        # One broken character would make the library replace every byte token around it.
        tokens, mended = list(self._fallback_bytes), []
        for are_bytes, run in groupby(ids, self._fallback_bytes.__contains__):
            if are_bytes:
                valid = bytes(self._fallback_bytes[token] for token in run).decode(errors="replace").encode()
                mended += [tokens[byte] for byte in valid]
            else:
                mended += run
        return self.inner.decode(mended, skip_special_tokens=False)

    @cached_property
    def _fallback_bytes(self) -> dict[int, int]:
        """The value of each of SentencePiece's byte tokens, in order."""
        found = {self.inner.token_to_id(f"<0x{byte:02X}>"): byte for byte in range(N_BYTES)}
        return {} if None in found else found

    def n_bytes(self, token: int) -> int:
        """How many bytes of UTF-8 text a token stands for."""
        byte_level = isinstance(self.inner.decoder, decoders.ByteLevel)
        return len(self.inner.id_to_token(token) if byte_level else self.decode([token]).encode())

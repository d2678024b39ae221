"""Text to ids and back, on the `tokenizers` library, so that every tokenizer here is also a Hugging Face one."""

import copy
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from ...checks import whole_number
from ..text import StrPath
from . import chat
from .config import TokenizerConfig
from .encoder import Encoder, cut_at_words

KINDS = ("bpe", "byte", "char")
END_OF_TEXT = "<|endoftext|>"
N_BYTES = 256

# The split of Qwen3.5. It keeps combining marks with their letters, which scripts such as Devanagari need, and
# llama.cpp computes it exactly. That of o200k_base keeps them too, but llama.cpp only approximates it.
_WORDS = r"'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+"
SPLIT = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _byte_symbols() -> list[str]:
    """Byte-level tokenizers write a visible byte as itself, and the others as the characters from 256 on."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) >= N_BYTES))
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(N_BYTES)]


class Tokenizer(Encoder):
    """Make one with `bpe`, `byte`, `char` or `load`."""

    def __init__(self, inner: tokenizers.Tokenizer, config: TokenizerConfig | None = None) -> None:
        inner.no_truncation()
        inner.no_padding()
        self.inner, self.config = inner, config or TokenizerConfig()
        for content, options in self.config.added_tokens:
            if inner.token_to_id(content) is None:
                inner.add_tokens([tokenizers.AddedToken(content, **options)])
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
        return self.config.chat_template

    def for_chat(self, template: str | None = None) -> "Tokenizer":
        """A copy whose chat template is `template`, else its own, else the default. What closes an answer is an end."""
        if template is None and (template := self.chat_template) is None:
            template = chat.default_template(self.decode(self.start_ids), self._default_closing())
        other = copy.copy(self)
        other.config = self.config.with_chat_template(template)
        closing = other._chat().closing
        if closing in self._markers:
            other.end_ids = tuple(dict.fromkeys([*self.end_ids, self._markers[closing]]))
        elif closing == chat.END_OF_TRANSMISSION:
            other.end_ids = tuple(dict.fromkeys([*self.end_ids, int(self.encode(closing)[-1])]))
        return other

    def _default_closing(self) -> str:
        if self.end_ids:
            return self.decode([self.end_ids[0] if self.end_id is None else self.end_id])
        if isinstance(self.inner.decoder, decoders.ByteLevel):
            return chat.END_OF_TRANSMISSION
        raise ValueError("The tokenizer has no end token, so an answer could never end. Use a bpe or byte tokenizer.")

    @cached_property
    def _markers(self) -> dict[str, int]:
        """The tokens that can close a turn, by their text."""
        special = [i for i, token in self.inner.get_added_tokens_decoder().items() if token.special]
        return {text: i for i in (*special, *self.end_ids) if (text := self.decode([i]))}

    def _chat(self, **variables: Any) -> chat.Template:
        if self.chat_template is None:
            raise ValueError(
                "The model has no chat template: it continues plain text. Use an instruct model, or fine-tune this one "
                "on conversations."
            )
        ends = [self.decode([token]) for token in self.end_ids]
        return chat.Template(self.chat_template, self._named_tokens | variables, self._markers.keys(), ends)

    def encode_chat(self, messages: chat.Messages, add_generation_prompt: bool = True, **variables: Any) -> np.ndarray:
        """int32 ids of messages such as {"role": "user", "content": "Hi"}, by default with the header of an answer.

        The template alone writes start tokens. `variables` go to it, such as `tools` or `enable_thinking`.
        """
        return self.encode(self._chat(**variables).render(chat.checked(messages), add_generation_prompt))

    def chat_example(self, messages: chat.Messages, **variables: Any) -> tuple[np.ndarray, np.ndarray]:
        """The ids of `encode_chat(messages, False)`, and for each whether it is part of an answer or its end marker."""
        text, spans = self._chat(**variables).answers(chat.checked(messages))
        try:
            encoding = self.inner.encode(text, add_special_tokens=False)
        except Exception:
            self.encode(text)  # which names the character at fault
            raise
        starts, stops = np.array(encoding.offsets).T
        is_assistant = np.any([(stops > start) & (starts < stop) for start, stop in spans], axis=0)
        return np.array(encoding.ids, np.int32), is_assistant

    @property
    def vocab_size(self) -> int:
        """One more than the largest id."""
        return int(self.ids[-1]) + 1

    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ids, special tokens included."""
        return self.inner.decode([int(i) for i in ids], skip_special_tokens=False)

    def n_bytes(self, token: int) -> int:
        """How many bytes of UTF-8 text a token stands for."""
        byte_level = isinstance(self.inner.decoder, decoders.ByteLevel)
        return len(self.inner.id_to_token(token) if byte_level else self.decode([token]).encode())

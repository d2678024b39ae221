"""Text to ids and back, on the `tokenizers` library, so that every tokenizer here is also a Hugging Face one."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from ..checks import whole_number
from .encoding import Encoder, cut_at_words
from .text import StrPath

KINDS = ("bpe", "byte", "char")
END_OF_TEXT = "<|endoftext|>"
N_BYTES = 256

# The split of OpenAI's o200k_base. It keeps combining marks with their letters, which scripts such as Devanagari need.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
SPLIT = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _byte_symbols() -> list[str]:
    """Byte-level tokenizers write a visible byte as itself, and the others as the characters from 256 on."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) >= N_BYTES))
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(N_BYTES)]


class Tokenizer(Encoder):
    """Make one with `bpe`, `byte`, `char` or `load`."""

    def __init__(self, inner: tokenizers.Tokenizer, end_token: str | None = None) -> None:
        inner.no_truncation()
        inner.no_padding()
        self.inner = inner
        self.end_id: int | None = inner.token_to_id(end_token or END_OF_TEXT)
        """Follows each text in training when there are several, and ends generation."""
        self.ids = np.array(sorted(set(inner.get_vocab().values())), np.int64)
        if not self.ids.size:
            raise ValueError("The tokenizer has no tokens.")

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
        """From a tokenizer.json, or a folder that holds one."""
        file = Path(path, "tokenizer.json") if Path(path).is_dir() else Path(path)
        if not file.is_file():
            raise FileNotFoundError(f"{file} does not exist. A tokenizer is {', '.join(KINDS)} or a tokenizer.json.")
        settings = file.with_name("tokenizer_config.json")
        try:
            end = json.loads(settings.read_bytes()).get("eos_token") if settings.exists() else None
            return cls(tokenizers.Tokenizer.from_file(str(file)), end["content"] if isinstance(end, dict) else end)
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"{file} or its tokenizer_config.json is damaged or no tokenizer: {error}") from None

    def save(self, folder: Path) -> None:
        settings: dict[str, object] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
        }
        if self.end_id is not None:
            settings["eos_token"] = self.inner.id_to_token(self.end_id)
        (folder / "tokenizer.json").write_text(self.inner.to_str(), "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n", "utf-8")

    @property
    def vocab_size(self) -> int:
        return int(self.ids[-1]) + 1

    def decode(self, ids: Iterable[int]) -> str:
        return self.inner.decode([int(i) for i in ids], skip_special_tokens=False)

    def n_bytes(self, token: int) -> int:
        """How many bytes of UTF-8 text a token stands for."""
        byte_level = isinstance(self.inner.decoder, decoders.ByteLevel)
        return len(self.inner.id_to_token(token) if byte_level else self.decode([token]).encode())

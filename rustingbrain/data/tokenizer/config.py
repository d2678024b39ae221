"""What a Hugging Face folder says about its tokenizer outside tokenizer.json."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..text import read_json

MORE_TEMPLATES = "additional_chat_templates/*.jinja"
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NOT_CARRIED_OVER = ("auto_map", "backend", "name_or_path", "is_local", "tokenizer_file", "_from_model_config")
_ID_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def _optional(file: Path) -> dict[str, Any]:
    fields = read_json(file) if file.exists() else {}
    return {key: value for key, value in fields.items() if key not in _NOT_CARRIED_OVER}


def read_template(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: {error}") from None


@dataclass(frozen=True)
class TokenizerConfig:
    """Fields that we have no use for are kept too, so that transformers finds them again in a folder that we save."""

    fields: dict[str, Any] = field(default_factory=dict)
    """Those of tokenizer_config.json."""
    generation: dict[str, Any] = field(default_factory=dict)
    """Those of generation_config.json, over the token ids in config.json."""
    end_ids: tuple[int, ...] = ()
    """Those of both."""

    @classmethod
    def read(cls, folder: Path) -> "TokenizerConfig":
        fields = _optional(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in fields:  # the older form
            fields |= _optional(folder / "special_tokens_map.json")
        if (file := folder / "chat_template.jinja").exists():
            files = {"default": file} | {other.stem: other for other in sorted(folder.glob(MORE_TEMPLATES))}
            named = [{"name": name, "template": read_template(path)} for name, path in files.items()]
            fields["chat_template"] = named if len(named) > 1 else named[0]["template"]
        config, generation = {}, _optional(folder / "generation_config.json")
        with suppress(ValueError):  # beside a lone tokenizer it may be anything, and a model's is checked by its loader
            config = _optional(folder / "config.json")
        ends = [source.get("eos_token_id") for source in (generation, config)]
        end_ids = [token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])]
        if not all(isinstance(token, int) for token in end_ids):
            raise ValueError(
                f"{folder}: eos_token_id in config.json or generation_config.json holds {end_ids}, not ids."
            )
        ids = {name: config[name] for name in _ID_FIELDS if config.get(name) is not None}
        result = cls(fields, ids | generation, tuple(end_ids))
        try:
            texts = [*result.tokens.values(), *dict(result.added_tokens), *result.chat_templates.values()]
            if not all(isinstance(text, str) for text in texts):
                raise TypeError("a token or the chat template is not text")
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise ValueError(f"{folder / 'tokenizer_config.json'} is damaged: {error!r}") from None
        return result

    def write(self, folder: Path, tokens: dict[str, str], ids: dict[str, Any]) -> None:
        # With any other class, transformers would build a pipeline of its own in place of that in tokenizer.json.
        fields = self.fields | tokens | {"tokenizer_class": "PreTrainedTokenizerFast"}
        fields.setdefault("clean_up_tokenization_spaces", False)
        for name, content in ("tokenizer_config.json", fields), ("generation_config.json", self.generation | ids):
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", "utf-8")

    @property
    def tokens(self) -> dict[str, str]:
        """The text of bos_token, eos_token and the like."""
        named = {key: value for key, value in self.fields.items() if key.endswith("_token") and value}
        named = {key: value["content"] if isinstance(value, dict) else value for key, value in named.items()}
        return {key: value for key, value in named.items() if not key.startswith("add_")}

    @property
    def added_tokens(self) -> list[tuple[str, dict[str, bool]]]:
        """In the order of their ids. Some folders list tokens here that tokenizer.json lacks."""
        tokens = sorted((self.fields.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
        return [(t["content"], {name: bool(t[name]) for name in _TOKEN_OPTIONS if name in t}) for _, t in tokens]

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name. transformers takes "tool_use" when there are tools, and otherwise "default"."""
        template = self.fields.get("chat_template") or {}
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}
        return template if isinstance(template, dict) else {"default": template}

    def with_chat_template(self, template: str) -> "TokenizerConfig":
        return replace(self, fields=self.fields | {"chat_template": template})

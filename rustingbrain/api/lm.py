"""The public language model. Its methods check their arguments and call the packages that do the work."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, overload

from ..checks import known_names, number, whole_number
from ..data.text import Paths, StrPath
from ..data.tokenizer import N_BYTES, Tokenizer
from ..data.tokenizer.messages import Messages
from ..formats import adapter as adapter_format
from ..formats import lm as lm_format
from ..formats.adapter import AdapterConfig
from ..inference import completion
from ..inference.completion import NEW_TOKENS, Completion, Options, Stream
from ..models.transformer import Transformer
from ..nn import Parameter
from ..runs import schema
from ..runs.pretrain import fit_corpus, read_corpus
from ..runs.run import Settings, open_run
from ..runs.step_loop import History
from ..training import adapters
from ..training.adapters import RANK
from ..training.perplexity import measure_text
from ..training.settings import RunSettings, TextSettings


class TransformerLm(Transformer):
    """A transformer language model with its tokenizer.

    `TransformerLm(config, backend="auto", precision="auto", seed=0)` starts from random weights. `block=` replaces
    the decoder layer, and `threads=` limits the CPU backend.
    """

    source: str | None = None
    """The Hub name or the absolute path that it was loaded from."""
    adapter_config: AdapterConfig | None = None
    """Of the model's LoRA adapter, if it has one."""
    frozen_by_adapter: frozenset[Parameter] = frozenset()
    """The parameters that were trainable until the adapter was added."""
    steps_fitted = 0
    _tokenizer: Tokenizer | None = None

    def __repr__(self) -> str:
        return f"TransformerLm({self.n_parameters:,} parameters, {self.backend.name}, {self.precision})"

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Set by `fit` and `rb.load`. You may assign one that fits the vocabulary."""
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer and tokenizer.limited_to(self.config.vocab_size)

    def need_tokenizer(self) -> Tokenizer:
        """The tokenizer, or a ValueError if there is none."""
        if self.tokenizer is None:
            raise ValueError("The model has no tokenizer. Call fit first, or set lm.tokenizer.")
        return self.tokenizer

    def fit(
        self,
        text: Paths,
        steps: int | None = None,
        *,
        out: StrPath | None = None,
        resume: bool = False,
        overwrite: bool = False,
        progress: bool = True,
        **settings: Any,
    ) -> History:
        """Train on text files or folders, for `steps` (2,000 by default), `tokens` or `minutes`.

        `settings` are those of `rb.train` that do not make the model, such as batch_size, seq_len, optimizer and
        val_fraction. A model without a tokenizer gets `tokenizer`: "bpe" (the default; "char" for a vocabulary under
        256), "byte", "char", a path or a Tokenizer. With `out`, checkpoints, metrics and the trained model go there,
        and `resume` takes up the latest checkpoint. Ctrl-C stops after the current step.
        """
        known_names("setting of fit", settings, schema.values(RunSettings(), TextSettings()))
        if out is not None and self.adapter_config:
            raise ValueError("A run with checkpoints of an adapter is rb.finetune(lm, text, out); or leave out `out`.")
        given = schema.given(settings | {"steps": steps, "text": text})
        tokenizer = given.get("tokenizer")
        if isinstance(tokenizer, Tokenizer):  # a record holds only names and paths
            del given["tokenizer"]
        if self.tokenizer and tokenizer not in (None, self.tokenizer) and not resume:
            raise ValueError("The model already has a tokenizer, and its weights mean nothing with another.")
        usual = "bpe" if self.config.vocab_size >= N_BYTES else "char"

        def completed(given: Settings) -> Settings:
            how = schema.pick(RunSettings, {"optimizer": None} | given)
            groups = how.completed(self.config), schema.pick(TextSettings, given)
            return given | schema.values(*groups) | {"first_step": self.steps_fitted}

        with open_run(out, resume, overwrite) as run:
            how = schema.pick(
                RunSettings, run.settle(given | schema.values(self.config) | {"seed": self.seed}, completed)
            )
            tokenizer = self.tokenizer or tokenizer or run.given.get("tokenizer", usual)
            if run.checkpoint:
                from .loading import find_model, open_model

                stored = open_model(find_model(run.checkpoint), "numpy", "float32", block=self.block)
                tokenizer = stored.tokenizer
            corpus = read_corpus(run, tokenizer, self.config.vocab_size, progress)
            if run.checkpoint:
                self.load_state_dict({name: parameter.value for name, parameter in stored.parameters().items()})
                del stored
            return fit_corpus(self, corpus, how.completed(self.config), run, progress)

    def evaluate(
        self, text: Paths, *, seq_len: int | None = None, encoding: str = "utf-8", text_field: str | None = None
    ) -> dict[str, float]:
        """Loss, perplexity and bits per byte on text, in windows of seq_len: by default max_seq_len, up to 2,048.

        Each document begins with the start token if the tokenizer has one, and all later tokens are predicted once.
        In files of examples, as `finetune` takes them, the answers alone are predicted.
        """
        return measure_text(self, self.need_tokenizer(), text, seq_len, encoding, text_field)

    @overload
    def generate(self, prompt: str, max_new_tokens: int = ..., **options: Unpack[Options]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[str], max_new_tokens: int = ..., **options: Unpack[Options]
    ) -> list[Completion]: ...

    def generate(
        self, prompt: str | Sequence[str], max_new_tokens: int = NEW_TOKENS, **options: Unpack[Options]
    ) -> Completion | list[Completion]:
        """The text that follows a prompt, or each of a list, up to an end token or a `stop` string.

        The options are temperature=0.8 (0 is greedy), top_k=None, top_p=1, min_p=0, repetition_penalty=1, stop=None
        (one string or several) and seed=None, which makes sampling repeat. Each text is a str that also has
        `finish_reason` ("stop" or "length"), `prompt_tokens` and `completion_tokens`.
        """
        if isinstance(prompt, str | bytes | Mapping):  # the last two are refused by name
            return completion.complete(self, self.need_tokenizer(), [prompt], max_new_tokens, options)[0]
        return completion.complete(self, self.need_tokenizer(), list(prompt), max_new_tokens, options)

    @overload
    def chat(self, messages: Messages, max_new_tokens: int = ..., **options: Any) -> Completion: ...
    @overload
    def chat(self, messages: Sequence[Messages], max_new_tokens: int = ..., **options: Any) -> list[Completion]: ...

    def chat(
        self, messages: Messages | Sequence[Messages], max_new_tokens: int = NEW_TOKENS, **options: Any
    ) -> Completion | list[Completion]:
        """The assistant's answer to messages such as [{"role": "user", "content": "Hello"}], or to each of a list.

        `options` are those of `generate`, and the chat template's variables, such as `tools` and `enable_thinking`.
        """
        if isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple):
            return completion.answer(self, self.need_tokenizer(), messages, max_new_tokens, options)
        return completion.answer(self, self.need_tokenizer(), [messages], max_new_tokens, options)[0]

    def stream(self, prompt: str | Messages, max_new_tokens: int = NEW_TOKENS, **options: Any) -> Stream:
        """What `generate` gives for a prompt, or `chat` for messages, in pieces as it is written."""
        return completion.stream(self, self.need_tokenizer(), prompt, max_new_tokens, options)

    def save(self, path: StrPath, *, dtype: str = "float32", overwrite: bool = False) -> None:
        """Write a Hugging Face model folder, with weights in "float32" or "bfloat16".

        It replaces a model saved earlier, and anything else only if asked.
        """
        lm_format.save(Path(path), self, self.tokenizer, overwrite, dtype)

    def export(
        self, path: StrPath, type: str = "q8_0", *, context_length: int | None = None, overwrite: bool = False
    ) -> None:
        """Write a GGUF file for llama.cpp, in "q8_0" or "f16", with the tokenizer and its chat template.

        It replaces a file exported earlier, and anything else only if asked. `context_length` declares a shorter
        context than max_seq_len, which a model with a sliding window needs.
        """
        from ..formats import gguf

        gguf.write(Path(path), self, self.need_tokenizer(), type, context_length, overwrite)

    def add_adapter(
        self, rank: int = RANK, alpha: float | None = None, targets: str | Iterable[str] | None = None
    ) -> None:
        """Freeze the model, and add an adapter that starts by changing nothing and is scaled by alpha / rank.

        alpha is twice the rank by default. `targets` names projections, such as "q_proj,v_proj". By default they are
        all those of attention and, in a model without experts, those of the feed-forward layers.
        """
        rank = whole_number("rank", rank, most=adapter_format.MAX_RANK)
        alpha = 2 * rank if alpha is None else number("alpha", alpha)
        adapters.attach(self, AdapterConfig(rank, alpha, adapters.target_modules(self, targets)))

    def load_adapter(self, path: StrPath) -> None:
        """Freeze the model, and add the adapter that `save_adapter`, `finetune` or the peft library saved there."""
        adapters.attach(self, *adapter_format.read(Path(path), self))

    def save_adapter(self, path: StrPath, *, base: StrPath | None = None, overwrite: bool = False) -> None:
        """Write the adapter alone, as a PEFT folder. `base` is where `rb.load` will find the model that it adapts."""
        if base is None and self.source is None and self.adapter_config:
            raise ValueError(
                "The base weights were not loaded as they are now, so the adapter alone would not be enough. "
                "Call save for the whole model, or say with base= where they are stored."
            )
        if base is not None and Path(base).is_dir():
            base = Path(base).absolute()
        config = self._need_adapter()
        write_tokenizer = self.tokenizer.save if self.tokenizer else None
        adapter_format.save(
            Path(path), self, config, self.source if base is None else str(base), overwrite, write_tokenizer
        )

    def merge_adapter(self) -> None:
        """Add the adapter to the weights that it adapts, and remove it. All that it froze trains again."""
        self._need_adapter()
        adapters.merge(self)

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        super().load_state_dict(weights)
        if self.adapter_config is None:
            self.source = None

    def _need_adapter(self) -> AdapterConfig:
        if self.adapter_config is None:
            raise ValueError("The model has no adapter. Call add_adapter or load_adapter first.")
        return self.adapter_config

"""The public language model. Its methods check their arguments and call the packages that do the work."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, overload

from ..checks import number, whole_number
from ..data.corpus.given import sorted_out
from ..data.text import Paths, StrPath
from ..data.tokenizer import Tokenizer
from ..data.tokenizer.messages import Messages
from ..formats import adapter as adapter_format
from ..formats import adapter_base
from ..formats import lm as lm_format
from ..formats.adapter import AdapterConfig
from ..inference import completion, scoring
from ..inference.completion import NEW_TOKENS, Completion, Options, Stream
from ..models.transformer import Transformer
from ..nn import Parameter, Tensor
from ..runs import pretrain
from ..runs.config import LORA_RANK
from ..runs.history import History
from ..runs.run import open_run
from ..runs.settings import collect
from ..training import adapters
from ..training.perplexity import measure_text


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
    training_record: tuple[int, str] | None = None
    """The tokens that our runs have trained it on, and the `norm_digest` that the last of them left."""
    merged_digest: str | None = None
    """The `norm_digest` that it had when an adapter was last merged in."""
    stored_digest: str | None = None
    """Of a quantized model's weights as they were stored."""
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

    @property
    def tokens_trained(self) -> int | None:
        """How many tokens these weights have been trained on: 0 if they are random, and None if it is not known."""
        if self.training_record and self.training_record[1] == adapter_base.norm_digest(self):
            return self.training_record[0]
        with self.backend.active():
            untrained = (self.backend.to_numpy(self.norm.weight.value) == 1).all()  # gains start at 1
        return 0 if untrained else None

    @tokens_trained.setter
    def tokens_trained(self, n_tokens: int) -> None:
        self.training_record = n_tokens, adapter_base.norm_digest(self)

    def need_tokenizer(self) -> Tokenizer:
        """The tokenizer, or a ValueError if there is none."""
        if self.tokenizer is None:
            raise ValueError("The model has no tokenizer. Call fit first, or set lm.tokenizer.")
        return self.tokenizer

    def fit(
        self,
        text: Any,
        steps: int | None = None,
        *,
        loss: Callable[..., Tensor] | None = None,
        callbacks: Sequence[Callable[[History], object]] = (),
        out: StrPath | None = None,
        config: StrPath | None = None,
        resume: bool = False,
        overwrite: bool = False,
        progress: bool = True,
        **settings: Any,
    ) -> History:
        """Train for `steps`, `tokens`, `minutes` or `epochs`: by default up to 2,000 steps.

        `text` is files or folders of text, an iterable of texts, token ids in an array or in .npy or .bin files, or a
        function from the step to a batch. `val=` is of the same kind, and with a function it is one batch. `loss` is
        as in `Trainer`. Each of `callbacks` gets the history after every step, and ends the run by returning True.

        `settings`, and those in the TOML file `config`, are the ones of `rb.train` that do not make the model, such as
        batch_size, seq_len, optimizer and schedule. Pretrained weights and adapters get the defaults of `finetune`.
        A model without a tokenizer gets `tokenizer`: "bpe" (the default; "char" for a vocabulary under 256), "byte",
        "char", a path or a Tokenizer. With `out`, checkpoints, metrics and the result go there, and `resume` takes up
        the latest checkpoint. Ctrl-C stops after the current step.
        """
        self.check_trainable()
        paths, data = ([], text) if callable(text) else sorted_out(text)
        val = settings.get("val")
        if val is not None:
            settings["val"], val = (None, val) if callable(text) else sorted_out(val)
        given = collect("fit", settings | {"steps": steps}, config, paths) | ({} if loss is None else {"loss": loss})
        tokenizer = given.get("tokenizer")
        if isinstance(tokenizer, Tokenizer):  # run.json holds only names and paths
            del given["tokenizer"]
        if self.tokenizer and tokenizer not in (None, self.tokenizer) and not resume:
            raise ValueError("The model already has a tokenizer, and its weights mean nothing with another.")
        given |= vars(self.config) | {"seed": self.seed}  # a resumed run must have had the same
        with open_run("fit", given, out, resume, overwrite, progress, callbacks=callbacks) as run:
            if callable(data):
                return pretrain.fit(self, data, run, val)
            corpus = pretrain.read_text(run, self.config, self.tokenizer or tokenizer, data, val)
            return pretrain.fit(self, corpus, run)

    def evaluate(
        self, text: Paths, *, seq_len: int | None = None, encoding: str = "utf-8", text_field: str | None = None
    ) -> dict[str, float]:
        """Loss, perplexity and bits per byte on text, in windows of seq_len: by default max_seq_len, up to 2,048.

        Each document begins with the start token if the tokenizer has one, and all later tokens are predicted once.
        In files of examples, as `finetune` takes them, the answers alone are predicted.
        """
        return measure_text(self, self.need_tokenizer(), text, seq_len, encoding, text_field)

    def score(self, prompt: str | Messages, completions: str | Iterable[str]) -> Any:
        """The summed log-probability of each completion after the prompt, or as the answer to messages.

        The result is a NumPy array, or for one string a float. No end token is counted.
        """
        if isinstance(completions, str):
            return float(self.score(prompt, [completions])[0])
        return scoring.score(self, self.need_tokenizer(), prompt, list(completions))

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

        It replaces a model saved earlier, and anything else only if asked. Every process of a sharded model calls it,
        and the first one writes.
        """
        with self.read_by_first_process() as writes:
            if writes:
                lm_format.save(Path(path), self, self.tokenizer, overwrite, dtype)

    def export(
        self, path: StrPath, type: str = "q8_0", *, context_length: int | None = None, overwrite: bool = False
    ) -> None:
        """Write a GGUF file for llama.cpp, in "q8_0" or "f16", with the tokenizer and its chat template.

        It replaces a file exported earlier, and anything else only if asked. `context_length` declares a shorter
        context than max_seq_len, which a model with a sliding window needs.
        """
        from ..formats import gguf

        with self.read_by_first_process() as writes:
            if writes:
                gguf.write(Path(path), self, self.need_tokenizer(), type, context_length, overwrite)

    def add_adapter(
        self,
        rank: int = LORA_RANK,
        alpha: float | None = None,
        targets: str | Iterable[str] | None = None,
        tokens: Iterable[int] = (),
    ) -> None:
        """Freeze the model, and add an adapter that starts by changing nothing and is scaled by alpha / rank.

        alpha is twice the rank by default. `targets` names projections, such as "q_proj,v_proj", or "experts". By
        default they are all those of attention and, in a model without experts, those of the feed-forward layers. The
        embedding's and the head's rows for the ids in `tokens` train as well.
        """
        rank = whole_number("rank", rank, most=adapter_format.MAX_RANK)
        alpha = 2 * rank if alpha is None else number("alpha", alpha)
        ids = sorted({whole_number("Each of tokens", i, least=0, most=self.config.vocab_size - 1) for i in tokens})
        tables = ["embedding"] if self.config.tie_embeddings else ["embedding", "head"]
        rows = dict.fromkeys(tables, ids) if ids else {}
        adapters.attach(self, AdapterConfig(rank, alpha, adapters.target_modules(self, targets), tokens=rows))

    def load_adapter(self, path: StrPath) -> None:
        """Freeze the model, and add the adapter that `save_adapter`, `finetune` or the peft library saved there."""
        adapters.attach(self, *adapter_format.read(Path(path), self))

    def save_adapter(self, path: StrPath, *, base: StrPath | None = None, overwrite: bool = False) -> None:
        """Write the adapter alone, as a PEFT folder. `base` is where `rb.load` will find the model that it adapts."""
        with self.read_by_first_process() as writes:
            if writes:
                self._save_adapter(path, base, overwrite)

    def _save_adapter(self, path: StrPath, base: StrPath | None, overwrite: bool) -> None:
        config = self._need_adapter()
        if base is None and self.source is None:
            raise ValueError(
                "The base weights were not loaded as they are now, so the adapter alone would not be enough. "
                "Call save for the whole model, or say with base= where they are stored."
            )
        named = str(self.source if base is None else Path(base).absolute() if Path(base).is_dir() else base)
        adapter_format.check_destination(Path(path), named, overwrite)
        digest = adapter_base.digest(self)
        if not adapter_format.claim_base(named, self, digest) and (base is None or Path(base).is_dir()):
            raise ValueError(
                f"{named} does not hold this model's base weights now, so the adapter alone would not be enough. "
                "Call save for the whole model, or say with base= where they are stored."
            )
        adapter_format.save(Path(path), self, config, named, overwrite, self.tokenizer, digest)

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

"""The public language model."""

from pathlib import Path
from typing import Any

from ..checks import known_names
from ..data.text import Paths, StrPath
from ..data.tokenizer import N_BYTES, Tokenizer
from ..formats import lm as lm_format
from ..training.settings import RunSettings, TextSettings
from ..training.step_loop import History
from . import schema
from .adapters import Adapting
from .evaluating import Evaluating
from .fitting import fit_corpus, read_corpus
from .generating import Generating
from .run import Settings, open_run


class TransformerLm(Adapting, Evaluating, Generating):
    """A transformer language model with its tokenizer.

    `TransformerLm(config, backend="auto", precision="auto", seed=0)` starts from random weights. `block=` replaces
    the decoder layer, and `threads=` limits the CPU backend.
    """

    steps_fitted = 0

    def __repr__(self) -> str:
        return f"TransformerLm({self.n_parameters:,} parameters, {self.backend.name}, {self.precision})"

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

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write a Hugging Face model folder. It replaces a model saved earlier, and anything else only if asked."""
        lm_format.save(Path(path), self, self.tokenizer, overwrite)

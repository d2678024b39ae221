"""Runs on a corpus of text: `train`, which also makes the model, `lm.fit`, and the dry run."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backends import Backend, choose_backend, choose_dtype
from ..backends.planned import PlannedGpu
from ..data.corpus.given import are_token_files
from ..data.corpus.prepare import Corpus
from ..data.tokenizer import N_BYTES, Tokenizer
from ..formats import lm as lm_format
from ..models.config import LmConfig
from ..models.transformer import Layers
from ..training.distributed import PlannedWorld
from ..training.memory_plan import MemoryPlan, plan_memory
from .config import RunConfig, resolve
from .execute import execute
from .history import History
from .run import Run
from .settings import flattened
from .training_data import corpus_data, function_data, read_corpus

if TYPE_CHECKING:
    from ..api.lm import TransformerLm

SAMPLE_TOKENS = 200


def build_model(run: Run, model_class: "type[TransformerLm]") -> tuple["TransformerLm", Corpus]:
    """The model that the run's config describes, with the vocabulary of the text's tokenizer, and that text."""
    config, shape = run.config, run.config.model_config()
    if not config.text:
        raise ValueError("Give text files to train on; or --resume with the --out of a run; or try --demo.")
    backend, reason = choose_backend(*run.world.placement(config.backend, config.threads))
    # Reading the text may take a while, so a model that cannot fit with any vocabulary is refused first.
    _plan(run, replace(shape, vocab_size=min(shape.vocab_size, N_BYTES)), backend)
    if are_token_files(config.text) and not run.checkpoint:
        if config.tokenizer in (None, "bpe", "char"):
            raise ValueError("Files of token ids need --tokenizer, the tokenizer.json that they were made with.")
        shape = replace(shape, vocab_size=run.record.given.get("vocab_size", _tokenizer_size(config.tokenizer)))
    corpus = read_text(run, shape)
    if not run.checkpoint and corpus.tokenizer:
        shape = _with_vocabulary(shape, corpus.tokenizer.vocab_size, run)
    memory = _plan(run, shape, backend)[1]
    unused_weights = (lambda name, size: np.zeros(size, np.float32)) if run.checkpoint else None
    lazy = memory.shard or memory.state == "bfloat16"
    lm = model_class(shape, backend, config.precision, config.seed, weights=unused_weights, lazy=lazy)
    lm.backend_reason = reason
    return lm, corpus


def read_text(run: Run, shape: LmConfig, tokenizer: Any = None, data: Any = None, val: Any = None) -> Corpus:
    """With the checkpoint's tokenizer, or else with `tokenizer`, or else with the one that the config names."""
    if run.checkpoint:
        tokenizer = lm_format.read_tokenizer(run.checkpoint)
    default = "char" if run.config.kind == "fit" and shape.vocab_size < N_BYTES else "bpe"
    return read_corpus(run, tokenizer or run.config.tokenizer or default, shape.vocab_size, data, val)


def fit(lm: "TransformerLm", source: Corpus | Callable[[int], Any], run: Run, val: Any = None) -> History:
    """`val` goes with a function from the step to a batch."""
    run.config = replace(run.config, architecture=vars(lm.config))
    if not run.checkpoint:
        run.config = replace(run.config, first_step=lm.steps_fitted)
    if isinstance(source, Corpus):
        with corpus_data(source, run.config, lm.config) as data:
            history = execute(lm, data, run)
    else:
        history = execute(lm, function_data(lm, source, val, run.config), run)
    lm.steps_fitted = run.config.first_step + history.steps
    return history


def sample(lm: "TransformerLm", corpus: Corpus, prompt: str | None) -> str:
    """A prompt and its continuation. The default is the text's first characters, which the tokenizer surely knows."""
    if corpus.tokenizer is None:
        return ""
    prompt = prompt or corpus.tokenizer.decode(corpus.training[:16]).rstrip("\ufffd")
    prompt = prompt[: max(1, min(16, lm.config.max_seq_len // 4))]  # a character takes at most 4 tokens
    return prompt + lm.generate(prompt, SAMPLE_TOKENS, temperature=0.7, top_k=40, seed=lm.seed)


def dry_run(run: Run, gpu_memory: int | None, processes: int | None) -> dict[str, Any]:
    """What `rb.plan` returns: for this machine and launch, or for others."""
    shape, tokenizer = run.config.model_config(), run.config.tokenizer
    if not run.checkpoint and tokenizer not in (None, "bpe"):
        shape = _with_vocabulary(shape, _tokenizer_size(tokenizer), run)
    backend: Backend
    if gpu_memory is None:
        backend = choose_backend(*run.world.placement(run.config.backend, run.config.threads))[0]
    else:
        backend = PlannedGpu(gpu_memory)
    if processes is not None:
        run = replace(run, world=PlannedWorld(processes))
    config, memory = _plan(run, shape, backend)
    layers = Layers(shape)
    return {
        "parameters": layers.n_parameters,
        "active_parameters": layers.n_active_parameters,
        "embedding_parameters": sum(table.size for table in {layers.embedding.weight, layers.head.weight}),
        "backend": backend.name,
        "precision": choose_dtype(backend, "auto").name if config.precision == "auto" else config.precision,
        "processes": run.world.size,
        "tokens_per_step": config.batch_size * config.text_seq_len(shape),
        "micro_batch_size": memory.micro_batch_size,
        "recompute": memory.recompute,
        "state": memory.state,
        "shard": memory.shard,
        "memory": memory.parts,
        "peak_bytes": memory.peak,
        "available_bytes": memory.available,
        "settings": flattened(replace(config, architecture=vars(shape), tokenizer=config.tokenizer or "bpe")),
    }


def _plan(run: Run, shape: LmConfig, backend: Backend) -> tuple[RunConfig, MemoryPlan]:
    """For a model that is not built yet. It raises MemoryError if the model does not fit."""
    config = resolve(run.config if run.checkpoint else replace(run.config, tokens_before=0), shape)
    step = config.step_settings((config.batch_size, config.text_seq_len(shape)))
    return config, plan_memory(Layers(shape), backend, choose_dtype(backend, config.precision), step, run.world)


def _tokenizer_size(tokenizer: Any) -> int:
    if tokenizer in ("byte", "char"):
        return N_BYTES
    return (tokenizer if isinstance(tokenizer, Tokenizer) else Tokenizer.load(tokenizer)).vocab_size


def _with_vocabulary(shape: LmConfig, n_tokens: int, run: Run) -> LmConfig:
    """The tokenizer's size. A smaller one that the user gave stays, and is refused with the model."""
    return replace(shape, vocab_size=min(n_tokens, run.record.given.get("vocab_size", n_tokens)))

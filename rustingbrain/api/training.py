"""From text files to a saved model in one call: what `rustingbrain train` does."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..backends import choose_backend, choose_dtype
from ..checks import known_names, whole_number
from ..data.corpus.prepare import Corpus
from ..data.text import Paths, StrPath, standard_library_sources
from ..data.tokenizer import N_BYTES, Tokenizer
from ..models import presets
from ..models.config import LmConfig, RopeScaling
from ..models.transformer import Layers
from ..runs import schema
from ..runs.pretrain import fit_corpus, read_corpus
from ..runs.run import Settings, open_run, overridden
from ..runs.step_loop import History
from ..training.memory_plan import plan_memory
from ..training.settings import BUDGETS, ModelSettings, RunSettings, TextSettings
from .lm import TransformerLm
from .loading import find_model, open_model

DEMO_MINUTES = 1.0
DEMO_PROMPT = "def parse("
SAMPLE_TOKENS = 200


@dataclass(frozen=True)
class Trained:
    model: TransformerLm
    history: History
    sample: str
    """A prompt and how the model continues it. Empty after an interruption, and in all processes but the first."""
    out: Path | None
    """Where it was saved."""
    rank: int = 0
    """Which of the run's processes this is."""


def train(
    text: Paths = (),
    out: StrPath | None = None,
    *,
    demo: bool = False,
    config: StrPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Trained:
    """Train a preset on text, or with `demo` for a minute on Python's own source, and save it to `out`.

    `settings` are the command's flags, such as preset, steps, lr or any field of LmConfig. They override those in the
    TOML file `config`, which override the preset's. With `resume`, the run in `out` goes on as it was set up.
    The model's vocabulary is the tokenizer's, and its max_seq_len is by default seq_len.
    """
    given = _given(text, demo, config, settings)
    with open_run(out, resume, overwrite) as run:
        if "first_step" in run.settings and not run.checkpoint:
            raise ValueError(f"lm.fit began the run in {out}, and has saved no weights yet. Resume it with lm.fit.")
        # Whatever can be refused is refused before the text is read, which may take a while.
        chosen = run.settle(given, _completed)
        if not chosen.get("text"):
            raise ValueError("Give text files to train on; or --resume with the --out of a run; or try --demo.")
        shape, how, where = _groups(chosen)
        device, reason = choose_backend(*run.world.placement(where.backend, where.threads))
        dtype = choose_dtype(device, where.precision)
        if run.checkpoint:
            lm = open_model(find_model(run.checkpoint), device, where.precision, seed=where.seed)
            corpus = read_corpus(run, lm.tokenizer, shape.vocab_size, progress)
        else:
            plan_memory(Layers(replace(shape, vocab_size=min(shape.vocab_size, 256))), device, dtype, how, run.world)
            corpus = read_corpus(run, chosen["tokenizer"], shape.vocab_size, progress)
            shape = _with_vocabulary(shape, corpus.tokenizer.vocab_size, run.given)
            plan_memory(Layers(shape), device, dtype, how, run.world)
            lm = TransformerLm(shape, device, where.precision, where.seed)
        lm.backend_reason, chosen["vocab_size"] = reason, lm.config.vocab_size
        history = fit_corpus(lm, corpus, how, run, progress)
    if history.interrupted or run.world.rank:
        return Trained(lm, history, "", run.out, run.world.rank)
    prompt = _opening(corpus, DEMO_PROMPT if demo else None, shape.max_seq_len)
    sample = lm.generate(prompt, SAMPLE_TOKENS, temperature=0.7, top_k=40, seed=where.seed)
    return Trained(lm, history, prompt + sample, run.out)


def plan(
    out: StrPath | None = None, *, config: StrPath | None = None, resume: bool = False, **settings: Any
) -> Settings:
    """What `train` would do with these settings: parameter counts and the memory plan, in bytes for each process.

    It reads no text and builds no model, so a vocabulary that is yet to be learnt counts as the largest allowed.
    """
    with open_run(out, resume, look=True) as run:
        chosen = run.settle(_given((), False, config, settings), _completed)
        shape, how, where = _groups(chosen)
        if not run.checkpoint and (tokenizer := chosen["tokenizer"]) != "bpe":
            if tokenizer not in ("byte", "char") and not isinstance(tokenizer, Tokenizer):
                tokenizer = Tokenizer.load(tokenizer)
            shape = _with_vocabulary(shape, getattr(tokenizer, "vocab_size", N_BYTES), run.given)
        device = choose_backend(*run.world.placement(where.backend, where.threads))[0]
        dtype, layers = choose_dtype(device, where.precision), Layers(shape)
        memory = plan_memory(layers, device, dtype, how, run.world)
    return {
        "parameters": layers.n_parameters,
        "active_parameters": layers.n_active_parameters,
        "embedding_parameters": sum(table.size for table in {layers.embedding.weight, layers.head.weight}),
        "backend": device.name,
        "precision": dtype.name,
        "processes": run.world.size,
        "tokens_per_step": how.batch_size * (how.seq_len or 0),
        "micro_batch_size": memory.micro_batch_size,
        "recompute": memory.recompute,
        "memory": memory.parts,
        "peak_bytes": memory.peak,
        "available_bytes": memory.available,
        "settings": chosen,
    }


def _given(text: Paths, demo: bool, config: StrPath | None, settings: Settings) -> Settings:
    known_names("setting", settings, schema.SCHEMA)
    stored = {} if config is None else schema.given(schema.read_toml(Path(config)))
    given = overridden(stored, schema.given(settings | {"text": schema.absolute(text) or None}))
    if demo:
        if "text" in given:
            raise ValueError("The demo trains on Python's own source; give text files or --demo, not both.")
        given["text"] = standard_library_sources()
        if not given.keys() & set(BUDGETS):
            given["minutes"] = DEMO_MINUTES
    if isinstance(given.get("rope_scaling"), int | float):
        given["rope_scaling"] = RopeScaling(given["rope_scaling"])
    return given


def _completed(given: Settings) -> Settings:
    chosen = presets.preset(schema.pick(ModelSettings, given).preset)
    defaults = schema.values(chosen.config) | {name: x for name, x in vars(chosen).items() if name != "config"}
    if "seq_len" in given:
        defaults["max_seq_len"] = whole_number("seq_len", given["seq_len"])
    defaults["seq_len"] = given.get("max_seq_len", defaults["max_seq_len"])
    if "n_heads" in given and whole_number("n_heads", given["n_heads"]) % defaults["n_kv_heads"]:
        defaults["n_kv_heads"] = None
    if given.get("n_experts") == 0:
        defaults["expert_d_ff"] = None
    settings = defaults | given
    return settings | schema.values(*_groups(settings), schema.pick(TextSettings, settings))


def _groups(settings: Settings) -> tuple[LmConfig, RunSettings, ModelSettings]:
    shape = schema.pick(LmConfig, settings)
    return shape, schema.pick(RunSettings, settings).completed(shape), schema.pick(ModelSettings, settings)


def _with_vocabulary(shape: LmConfig, n_tokens: int, given: Settings) -> LmConfig:
    """The tokenizer's size. A smaller one that the user gave stays, and is refused with the model."""
    return replace(shape, vocab_size=min(n_tokens, given.get("vocab_size", n_tokens)))


def _opening(corpus: Corpus, wanted: str | None, most_tokens: int) -> str:
    """By default the text's first characters, which the tokenizer surely knows. Each takes at most 4 tokens."""
    start = wanted or corpus.tokenizer.decode(corpus.training[:16]).rstrip("\ufffd")
    return start[: max(1, min(16, most_tokens // 4))]

"""Nothing that we do makes a user lose a model: the rules of docs/formats.md, one by one and in random sequences."""

import os
import shutil
import tempfile
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import rustingbrain as rb
from rustingbrain.formats import checkpoints
from rustingbrain.formats.run import read_record

pytestmark = pytest.mark.filterwarnings("ignore:The run in")

EXACT = dict(backend="numpy", precision="float32")
QUIET = EXACT | dict(progress=False, batch_size=2, val_fraction=0.1)
SHAPE = QUIET | dict(d_model=8, n_layers=1, n_heads=1, n_kv_heads=1, d_ff=8, seq_len=8, tokenizer="char")
TEXT = "".join(f"{n} cats sat on {n * 7 % 10} mats.\n" for n in range(12))
IDS = [[3, 1, 4, 1, 5]]


def logits(path, **options):
    return rb.load(path, **EXACT, **options).logits(IDS)


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("home").mkdir()
    Path("home/a.txt").write_text(TEXT)
    return rb.train("home/a.txt", "home/base", steps=5, **SHAPE).out


@pytest.fixture
def adapter(base):
    return rb.finetune(base, "home/a.txt", "home/adapter", steps=3, lr=0.05, **QUIET).out


def test_a_resume_leaves_a_newer_model_alone(base):
    lm = rb.load(base, **EXACT)
    lm.fit("home/a.txt", 3, progress=False)
    lm.save(base)
    with pytest.raises(FileExistsError, match="not the one that its run wrote"):
        rb.train(out=base, resume=True, progress=False)
    np.testing.assert_array_equal(logits(base), lm.logits(IDS))


def test_an_adapter_merged_over_its_base_is_not_applied_twice(base, adapter):
    wanted = logits(adapter)
    rb.load(adapter, **EXACT).save(base)
    np.testing.assert_array_equal(logits(adapter), wanted)
    with pytest.raises(ValueError, match="other base weights"):
        logits(adapter, base=base)


def test_pruning_spares_an_adapters_base(base, adapter):
    wanted = logits(adapter)
    rb.train(out=base, resume=True, steps=12, save_every=1, keep=1, progress=False)
    np.testing.assert_array_equal(logits(adapter), wanted)


def test_an_adapter_on_a_checkpoint_outlives_the_runs_checkpoints(base):
    lm = rb.load(checkpoints.latest(base), **EXACT)
    lm.add_adapter(2)
    lm.save_adapter("adapter")
    shutil.rmtree(base / checkpoints.FOLDER)
    np.testing.assert_array_equal(logits("adapter"), lm.logits(IDS))


@pytest.mark.parametrize("model", [None, "moved/base"])
def test_a_base_and_its_adapter_move_together(adapter, model):
    wanted = logits(adapter)
    os.rename("home", "moved")
    np.testing.assert_array_equal(logits("moved/adapter"), wanted)
    assert rb.finetune(model, out="moved/adapter", resume=True, steps=5, progress=False).history.steps == 5


def test_a_base_that_moved_alone_is_named_anew(base, adapter):
    wanted = logits(adapter)
    os.rename(base, "elsewhere")
    with pytest.raises(OSError, match="base="):
        logits(adapter)
    np.testing.assert_array_equal(logits(adapter, base="elsewhere"), wanted)
    rb.finetune("elsewhere", out=adapter, resume=True, steps=5, progress=False)
    assert not np.array_equal(logits(adapter), wanted)


class Killed(BaseException):
    pass


@contextmanager
def killed_at(n_changes):
    """Just before that change of a name. From then on no name changes, as if the process had gone."""
    left = [n_changes]

    def guarded(function):
        def call(*arguments, **options):
            if not str(arguments[0]).startswith(os.environ["RUSTINGBRAIN_TOKEN_CACHE"]):
                left[0] -= 1
                if left[0] < 0:
                    raise Killed
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("rename", "replace", "unlink", "rmdir", "link"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        yield


NAMES = st.sampled_from("aabbc")
KILLS = st.sampled_from([None] * 60 + list(range(30)))


class Folders(RuleBasedStateMachine):
    """`given` has the logits of each folder that a user was given, until they ask to replace it."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.home = self.root / "0"
        self.home.mkdir()
        (self.home / "text.txt").write_text(TEXT)
        self.given = {}
        self.own = set()
        """The folders whose model their run wrote, and which a resume therefore asks to replace."""
        self.n_calls = 0

    def teardown(self):
        shutil.rmtree(self.root)

    def attempt(self, name, call, asked_to_replace, kill, by_run):
        """call(folder) returns the model that the folder then holds."""
        self.n_calls += 1
        lm = None
        try:
            with warnings.catch_warnings(), killed_at(10**9 if kill is None else kill):
                warnings.simplefilter("ignore")
                lm = call(self.home / name)
        except (OSError, ValueError):
            return  # a refusal must change nothing
        if asked_to_replace:
            self.given.pop(name, None)
        if name not in self.given:
            (self.own.add if by_run else self.own.discard)(name)
            if lm:
                self.given[name] = lm.logits(IDS)

    @initialize()
    def first_model(self):
        self.train("a", False, None)

    @rule(name=NAMES, overwrite=st.booleans(), kill=KILLS)
    def train(self, name, overwrite, kill):
        options = SHAPE | dict(steps=3, save_every=1, keep=1, seed=self.n_calls, overwrite=overwrite)
        self.attempt(name, lambda out: rb.train(self.home / "text.txt", out, **options).model, overwrite, kill, True)

    @rule(
        start=NAMES,
        name=NAMES,
        how=st.sampled_from([{}, {}, {"merge": True}, {"lora": False}]),
        from_checkpoint=st.booleans(),
        overwrite=st.booleans(),
        kill=KILLS,
    )
    def finetune(self, start, name, how, from_checkpoint, overwrite, kill):
        model = (from_checkpoint and checkpoints.latest(self.home / start)) or self.home / start
        options = QUIET | how | dict(steps=2, save_every=1, keep=1, lr=0.01, seed=self.n_calls, overwrite=overwrite)
        call = lambda out: rb.finetune(model, self.home / "text.txt", out, **options).model  # noqa: E731
        self.attempt(name, call, overwrite, kill, True)

    @rule(name=NAMES, kill=KILLS)
    def resume_and_prune(self, name, kill):
        def call(out):
            latest = checkpoints.latest(out)
            steps = 2 + (int(latest.name.removeprefix("step-")) if latest else 0)
            command = rb.finetune if read_record(out).settings["kind"] == "finetune" else rb.train
            return command(out=out, resume=True, steps=steps, progress=False).model

        self.attempt(name, call, name in self.own, kill, True)

    @rule(start=NAMES, name=NAMES, how=st.sampled_from(["save", "fit", "merge", "adapter"]), kill=KILLS)
    def save(self, start, name, how, kill):
        def call(out):
            lm = rb.load(self.home / start, **EXACT)
            if how == "merge":
                lm.merge_adapter()
            if how == "adapter" and not lm.adapter_config:
                lm.add_adapter(2)
            if how in ("fit", "adapter"):
                lm.fit(self.home / "text.txt", 1, batch_size=2, lr=0.01, progress=False)
            (lm.save_adapter if how == "adapter" else lm.save)(out)
            return lm

        own = name in self.own
        self.attempt(name, call, True, kill, False)
        if own and (kill is not None or (how == "save" and start == name)):  # it may still be the run's very model
            self.own.add(name)

    @rule(name=NAMES)
    def delete_checkpoints(self, name):
        if not (self.home / name / checkpoints.UNFINISHED).exists():
            shutil.rmtree(self.home / name / checkpoints.FOLDER, ignore_errors=True)

    @rule()
    def move(self):
        self.home = self.home.rename(self.root / str(int(self.home.name) + 1))

    @invariant()
    def every_model_still_gives_its_logits(self):
        for name, wanted in self.given.items():
            np.testing.assert_allclose(logits(self.home / name), wanted, atol=1e-6, rtol=0, err_msg=name)


TestFolders = seed(0)(Folders).TestCase
TestFolders.settings = settings(
    max_examples=int(os.environ.get("N_SEQUENCES", 25)),
    stateful_step_count=12,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

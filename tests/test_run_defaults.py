"""A run's defaults suit its weights and its text, and it ends as its user would expect."""

import json
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.data.examples.batches import PackedBatches
from rustingbrain.formats import checkpoints
from rustingbrain.runs.config import default_learning_rate
from tests.test_finetune import CHATS
from tests.test_runs import SMALL, logged, train
from tests.toys import DENSE


def settings_of(out):
    return json.loads((out / "run.json").read_text())["settings"]


@pytest.fixture
def random_words(tmp_path):
    """Too short and too random to be learnt for long."""
    rng, path = np.random.default_rng(0), tmp_path / "words.txt"
    path.write_text(" ".join("".join(rng.choice(list("abcdefgh"), 4)) for _ in range(500)))
    return path


def test_the_default_budget_suits_a_small_corpus(random_words, tmp_path):
    history = train(random_words, tmp_path / "run", **SMALL).history
    assert history.epochs < 12.1 and history.val_loss < 1.02 * min(history.val_losses.values())


@pytest.mark.parametrize("out", ["run", None])
def test_clearly_better_weights_are_kept_and_the_last_lines_say_so(random_words, tmp_path, capsys, out):
    shape = SMALL | dict(d_model=64, d_ff=128, tokenizer="char", val_fraction=0.2, batch_size=16, precision="float32")
    result = rb.train(random_words, out and tmp_path / out, steps=600, **shape)
    history, said = result.history, capsys.readouterr().err
    assert history.val_losses[600] > 1.1 * history.val_loss == 1.1 * min(history.val_losses.values())
    assert "epochs" in said and f"{history.val_loss:.3f}" in said and f"weights of step {history.kept_step}" in said
    held_out = tmp_path / "held_out.txt"
    held_out.write_text(random_words.read_text()[-400:])
    for lm in [result.model, *([rb.load(tmp_path / out, "cpu", "float32")] if out else [])]:
        assert lm.evaluate(held_out)["loss"] == pytest.approx(history.val_loss, rel=0.05)


def test_divergence_is_an_error_also_when_it_stays_finite(run, corpus, tmp_path):
    printed = run("train", corpus, "--out", "run", "--lr", 10, "--optimizer", "adamw", "--steps", 20, code=1)
    assert "diverged" in printed.err and "Saved" not in printed.err
    assert not (tmp_path / "run" / "model.safetensors").exists()


def test_trained_weights_get_the_same_gentle_defaults_by_every_way_in(corpus, tmp_path):
    train(corpus, tmp_path / "base", steps=60, **SMALL)
    config = tmp_path / "base" / "config.json"
    for published in (False, True):
        if published:
            config.write_text(
                json.dumps({k: v for k, v in json.loads(config.read_text()).items() if k != "rustingbrain"})
            )
        options = dict(steps=12, batch_size=4, progress=False, overwrite=True)
        lm = rb.load(tmp_path / "base", "cpu")
        before = lm.evaluate(corpus)["loss"]
        lm.fit(corpus, out=tmp_path / "fit", **options)
        assert lm.evaluate(corpus)["loss"] < before
        rb.finetune(tmp_path / "base", corpus, tmp_path / "tuned", lora=False, **options)
        for out in ("fit", "tuned"):
            found = settings_of(tmp_path / out)
            assert (found["optimizer"], found["lr"]) == ("adamw", pytest.approx(default_learning_rate(32) / 10))
    assert settings_of(tmp_path / "base")["lr"] >= default_learning_rate(32)


LOOP_OF_FITS = """
import os, sys
import rustingbrain as rb

step = rb.Trainer.step
def signalled(trainer, *batch):
    if trainer.steps == 2:
        os.kill(os.getpid(), int(sys.argv[2]))
    return step(trainer, *batch)
rb.Trainer.step = signalled

for out in ("first", "second"):
    lm = rb.TransformerLm(rb.LmConfig(300, 16, 1, 2, max_seq_len=8), "numpy")
    lm.fit(sys.argv[1], 9, out=out, progress=False)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has neither signal")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_saves_a_checkpoint_and_then_ends_the_script(corpus, tmp_path, name):
    number = getattr(signal, name)
    done = subprocess.run([sys.executable, "-c", LOOP_OF_FITS, corpus, str(int(number))], cwd=tmp_path)
    assert done.returncode == -number
    assert checkpoints.latest(tmp_path / "first").name == "step-0000003"
    assert not (tmp_path / "second").exists()


def test_work_grows_with_the_steps_taken_and_not_with_the_epochs(story, monkeypatch):
    lm = rb.TransformerLm(replace(DENSE, vocab_size=300, max_seq_len=96), "cpu")
    lm.tokenizer = rb.Tokenizer.bpe([story], 300)
    made, init = [], PackedBatches.__init__
    monkeypatch.setattr(PackedBatches, "__init__", lambda self, *a, **k: (made.append(self), init(self, *a, **k))[1])
    assert rb.finetune(lm, CHATS, epochs=10_000, steps=1, progress=False).history.steps == 1
    assert len(made[0]._first_steps) < 5


def test_every_setting_works_by_every_way_in(run, corpus, tmp_path):
    train(corpus, "base", steps=3, **SMALL)
    (tmp_path / "tune.toml").write_text('model = "base"\ndata = "story.txt"\nrank = 2\nbatch_size = 2\n')
    assert (
        json.loads(run("finetune", "--config", "tune.toml", "--tokens", 96, "--out", "tuned", "--json").out)["steps"]
        == 3
    )
    assert rb.load("tuned", "cpu").adapter_config.rank == 2

    def fit(steps, **options):
        lm = rb.load("base", "cpu")
        lm.add_adapter(2)
        lm.fit(corpus, steps, out="fitted", lr=0.5e-2, schedule=lambda step: 1 / (1 + step), progress=False, **options)
        return lm

    fit(2)
    lm = fit(4, resume=True)
    assert logged(tmp_path / "fitted", "learning_rate") == pytest.approx([0.5e-2 / n for n in (1, 2, 3, 4)])
    assert (tmp_path / "fitted" / "adapter_config.json").exists()
    np.testing.assert_array_equal(rb.load("fitted", "cpu").logits([[1, 2]]), lm.logits([[1, 2]]))

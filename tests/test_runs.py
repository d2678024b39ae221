"""Runs that are killed, interrupted, short of disk, and resumed."""

import errno
import json
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.formats import checkpoints, metrics, tensors
from rustingbrain.staging import STAGING_PREFIX
from tests.test_fit import TanhBlock
from tests.toys import DENSE

pytestmark = pytest.mark.filterwarnings("ignore:The run in .* has not finished")

SMALL = dict(d_model=32, n_layers=2, n_heads=2, d_ff=48, seq_len=16, batch_size=4, vocab_size=300, backend="cpu")
EVERY_STATE = SMALL | dict(n_experts=4, dropout=0.1, optimizer="muon", moments="bfloat16", micro_batch_size=3)


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def train(*arguments, **settings):
    return rb.train(*arguments, progress=False, **settings)


def launch(*arguments):
    command = [sys.executable, "-m", "rustingbrain", "train", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_until(process, condition):
    while process.poll() is None and not condition():
        time.sleep(0.0002)


def steps_saved(out):
    return [int(path.name.removeprefix("step-")) for path in checkpoints.listed(out)]


def logged(out, key):
    return [line[key] for line in metrics.read(out) if key in line]


@pytest.fixture
def at_step(monkeypatch):
    """Calls a function once, in the middle of a step."""

    def arrange(number, action):
        step, waiting = rb.Trainer.step, [action]

        def watched(trainer, *batch):
            if trainer.steps + 1 == number and waiting:
                waiting.pop()()
            return step(trainer, *batch)

        monkeypatch.setattr(rb.Trainer, "step", watched)

    return arrange


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def crash():
    raise ZeroDivisionError


def test_twenty_kills_change_no_bit(corpus, tmp_path):
    settings, rng, out = EVERY_STATE | dict(steps=300, save_every=2, keep=1), random.Random(0), tmp_path / "killed"
    whole = train(corpus, tmp_path / "whole", **settings)
    in_a_save = 0

    def saving():
        return any((out / checkpoints.FOLDER).glob(f"{STAGING_PREFIX}*"))

    for kill, step in enumerate([0, *sorted(rng.sample(range(250), 19))]):
        with launch(corpus, "--out", out, "--resume", *flags(settings)) as process:
            assert process.stderr.readline().startswith("Backend")
            wait_until(process, lambda step=step: max(steps_saved(out), default=0) >= step)
            if kill % 2:
                wait_until(process, saving)
            time.sleep(rng.uniform(0, 0.002 if kill % 2 else 0.02))
            process.kill()
        in_a_save += saving()
    assert in_a_save
    resumed = train((), out, resume=True)
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
    assert resumed.history.losses == whole.history.losses == logged(out, "loss")
    assert resumed.history.val_losses == whole.history.val_losses
    assert not saving()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops_the_command(corpus, tmp_path, number):
    out = tmp_path / "run"
    with launch(corpus, "--out", out, "--steps", 10**6, "--json", *flags(SMALL)) as process:
        wait_until(process, lambda: (out / metrics.FILE).exists() and logged(out, "loss"))
        with pytest.raises(FileExistsError, match="Another run is training"):
            train((), out, resume=True)
        process.send_signal(number)
        printed, errors = process.communicate()
    assert (process.returncode, "--resume" in errors, "Traceback" in errors) == (128 + number, True, False)
    assert steps_saved(out) == [json.loads(printed)["steps"]]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send it")
def test_ctrl_c_saves_though_nobody_listens_any_more(corpus, tmp_path):
    out = tmp_path / "run"
    with launch(corpus, "--out", out, "--steps", 10**6, *flags(SMALL)) as process:
        wait_until(process, lambda: (out / metrics.FILE).exists() and logged(out, "loss"))
        process.stderr.close()
        process.send_signal(signal.SIGINT)
    assert steps_saved(out) == logged(out, "step")[-1:]


def test_ctrl_c_returns_and_the_unfinished_run_opens_and_resumes(corpus, tmp_path, at_step, monkeypatch):
    whole, handler, out = train(corpus, **SMALL, steps=30), signal.getsignal(signal.SIGINT), tmp_path / "run"
    at_step(13, ctrl_c)
    monkeypatch.chdir(tmp_path)
    stopped = train(corpus.name, out, **SMALL, steps=30)
    assert (stopped.history.steps, stopped.history.interrupted) == (13, signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is handler
    np.testing.assert_equal(rb.load(out, "cpu").state_dict(), stopped.model.state_dict())
    monkeypatch.chdir(out)
    np.testing.assert_equal(train((), out, resume=True).model.state_dict(), whole.model.state_dict())
    np.testing.assert_equal(rb.load(out, "cpu").state_dict(), whole.model.state_dict())


def test_a_users_own_block_resumes_through_fit(corpus, tmp_path, at_step):
    def fresh():
        return rb.TransformerLm(replace(DENSE, dropout=0.1), "cpu", block=TanhBlock)

    whole, resumed, optimizer = fresh(), fresh(), rb.AdamW(3e-3, betas=(0.8, 0.9))
    whole.fit(corpus, 20, optimizer=optimizer, progress=False)
    at_step(7, ctrl_c)
    fresh().fit(corpus, 20, optimizer=optimizer, out=tmp_path / "run", progress=False)
    assert resumed.fit(corpus, out=tmp_path / "run", resume=True, progress=False).steps == 20
    np.testing.assert_equal(resumed.state_dict(), whole.state_dict())


def test_a_full_disk_loses_no_checkpoint(corpus, tmp_path, at_step, monkeypatch):
    whole, out, write, full = train(corpus, **SMALL, steps=20), tmp_path / "run", tensors.write, []

    def write_half(path, *arguments):
        write(path, *arguments)
        if full:
            path.write_bytes(path.read_bytes()[:1000])
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tensors, "write", write_half)
    at_step(7, lambda: full.append(True))
    with (
        pytest.warns(UserWarning, match="(No checkpoint at|The weights of) step .* No space"),
        pytest.raises(OSError, match="No space"),
    ):
        train(corpus, out, **SMALL, steps=20, save_every=5, keep=1)
    assert {path.name for path in (out / checkpoints.FOLDER).iterdir()} == {"step-0000005", "best"}
    full.clear()
    np.testing.assert_equal(train((), out, resume=True).model.state_dict(), whole.model.state_dict())


def test_the_last_few_and_the_best_are_kept(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(rb.Trainer, "evaluate", lambda trainer, *_: abs(trainer.steps - 6.0))
    train(corpus, tmp_path / "run", **SMALL, steps=20, save_every=2, keep=2)
    assert steps_saved(tmp_path / "run") == [6, 18, 20]


def test_extending_a_run_keeps_its_old_end_if_that_was_best(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(rb.Trainer, "evaluate", lambda trainer, *_: abs(trainer.steps - 6.0))
    train(corpus, tmp_path / "run", **SMALL, steps=6, save_every=2, keep=1)
    train((), tmp_path / "run", resume=True, steps=12)
    assert steps_saved(tmp_path / "run") == [6, 12]


def test_a_resumed_run_can_go_over_to_the_clock(corpus, tmp_path):
    train(corpus, tmp_path / "run", **SMALL, steps=2, save_every=1, keep=9)
    train((), tmp_path / "run", resume=True, steps=6, save_minutes=60)
    assert steps_saved(tmp_path / "run") == [1, 2, 6]


def test_checkpoints_follow_the_clock_by_default(corpus, tmp_path, monkeypatch, at_step):
    clock, ahead = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(ahead))
    at_step(7, lambda: ahead.append(15 * 60))
    train(corpus, tmp_path / "run", **SMALL, steps=20)
    assert steps_saved(tmp_path / "run") == [7, 20]


def test_resume_names_a_conflict_and_takes_a_larger_budget(run, corpus, tmp_path):
    out = tmp_path / "run"
    run("train", corpus, "--out", out, "--steps", 20, "--optimizer", "adamw", *flags(SMALL))
    assert "--resume" in run("train", corpus, "--out", out, code=1).err
    assert "--lr is 0.5" in run("train", "--out", out, "--resume", "--lr", 0.5, code=1).err
    assert "--d-model is 64" in run("train", "--out", out, "--resume", "--d-model", 64, code=1).err
    assert "--steps" in run("train", "--out", out, "--resume", "--steps", 10, code=1).err
    before = (out / "model.safetensors").read_bytes()
    assert json.loads(run("train", "--out", out, "--resume", "--json").out)["steps"] == 20
    assert (out / "model.safetensors").read_bytes() == before

    moved = corpus.rename(tmp_path / "moved.txt")
    report = json.loads(run("train", moved, "--out", out, "--resume", "--tokens", "6.4K", "--json").out)
    assert (report["steps"], report["tokens"], logged(out, "step")) == (100, 6400, list(range(1, 101)))
    rates = np.array(logged(out, "learning_rate"))
    assert rates[19] < rates[20] < 0.1 * rates.max() and rates[35] > 0.7 * rates.max()

    moved.write_text(moved.read_text().replace("cat", "cow", 1))
    assert "not what" in run("train", "--out", out, "--resume", "--steps", 200, code=1).err


def test_resume_starts_afresh_without_a_checkpoint(corpus, tmp_path, at_step):
    whole = train(corpus, tmp_path / "new", resume=True, **SMALL, steps=12)
    at_step(9, crash)
    with pytest.raises(ZeroDivisionError):
        train(corpus, tmp_path / "run", **SMALL, steps=12)
    with pytest.raises(FileNotFoundError):
        rb.load(tmp_path / "run")
    assert train((), tmp_path / "run", resume=True).history.losses == whole.history.losses
    assert logged(tmp_path / "run", "step") == list(range(1, 13))


def test_a_stop_while_the_text_is_read_can_be_resumed(corpus, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rustingbrain.data.corpus.prepare.Corpus.read", lambda *_, **__: ctrl_c())
        for steps in (2, 3):  # starting again needs no --overwrite
            with pytest.raises(KeyboardInterrupt):
                train(corpus, tmp_path / "run", **SMALL, steps=steps)
    assert train((), tmp_path / "run", resume=True).history.steps == 3


def test_fit_resumes_its_own_run_before_a_checkpoint_with_the_same_tokenizer(corpus, tmp_path, at_step):
    out, lm = tmp_path / "run", rb.TransformerLm(replace(DENSE, vocab_size=300), "cpu")
    at_step(2, crash)
    with pytest.raises(ZeroDivisionError):
        rb.TransformerLm(lm.config, "cpu").fit(corpus, 3, out=out, tokenizer="byte", progress=False)
    with pytest.raises(ValueError, match="Resume it with lm"):
        train((), out, resume=True)
    lm.fit(corpus, out=out, resume=True, progress=False)
    assert lm.tokenizer.vocab_size == 256


def test_finetune_resumes_with_any_budget(corpus, tmp_path, monkeypatch):
    train(corpus, base := tmp_path / "base", **SMALL, steps=1)
    tune = partial(rb.finetune, base, corpus, batch_size=64, progress=False)
    steps = tune(epochs=2).history.steps
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("rustingbrain.api.jobs.open_model", lambda *_, **__: ctrl_c())
        tune(tmp_path / "run", epochs=2)
    assert tune(tmp_path / "run", resume=True).history.steps == steps
    assert tune(tmp_path / "run", resume=True, tokens=(steps + 1) * 64 * 16).history.steps == steps + 1
    assert tune(tmp_path / "run", resume=True, epochs=4).history.steps == tune(epochs=4).history.steps


def test_a_refused_run_leaves_nothing(corpus, tmp_path):
    with pytest.raises(FileNotFoundError):
        train(tmp_path / "missing.txt", tmp_path / "run", **SMALL)
    for places in (dict(text=tmp_path), dict(text=corpus, val=tmp_path)):
        with pytest.raises(ValueError, match="holds the text"):
            train(out=tmp_path, overwrite=True, **SMALL, **places)
    assert list(tmp_path.iterdir()) == [corpus]


def test_resume_refuses_what_would_spoil_a_run(run, corpus, at_step):
    at_step(5, ctrl_c)
    train(corpus, "run", **SMALL, steps=9)
    assert "whole run's time" in run("train", "--out", "run", "--resume", "--minutes", 1e-9, code=1).err
    assert "rustingbrain train" in run("finetune", "--out", "run", "--resume", code=1).err
    run("train", "--out", "run", "--resume")
    run("finetune", "run", corpus, "--out", "tuned", "--steps", 1)
    assert "rustingbrain finetune" in run("train", "--out", "tuned", "--resume", code=1).err

    before = Path("run/model.safetensors").read_bytes()
    shutil.rmtree("run/checkpoints")
    assert "checkpoints are gone" in run("train", "--out", "run", "--resume", code=1).err
    assert Path("run/model.safetensors").read_bytes() == before


def test_fit_goes_on_with_a_run_whose_vocabulary_came_out_smaller(corpus, tmp_path):
    out = tmp_path / "run"
    assert train(corpus, out, **SMALL | dict(vocab_size=900), steps=2).model.config.vocab_size < 900
    assert rb.load(out).fit(corpus, 4, out=out, resume=True, progress=False).steps == 4
    assert train((), out, resume=True, vocab_size=900, steps=5).history.steps == 5
    assert rb.plan(out, resume=True, vocab_size=900)["parameters"] == rb.load(out).n_parameters


def test_overwrite_spares_what_is_not_ours(corpus, tmp_path):
    out = tmp_path / "run"
    train(corpus, out, **SMALL, steps=3)
    (theirs := out / "checkpoints/theirs.pt").write_text("weights")
    train(corpus, out, overwrite=True, **SMALL, steps=2)
    (out / "run.json").write_text('{"job": 7}')
    with pytest.raises(FileExistsError, match="no run of ours"):
        train(corpus, out, overwrite=True, **SMALL, steps=1)
    assert (theirs.read_text(), steps_saved(out)) == ("weights", [2])


def test_the_model_that_a_run_has_yet_to_replace_opens_with_a_warning(corpus, tmp_path, at_step):
    train(corpus, tmp_path / "run", **SMALL, steps=3)
    at_step(2, crash)
    with pytest.raises(ZeroDivisionError):
        train(corpus, tmp_path / "run", overwrite=True, **SMALL | dict(n_layers=1))
    with pytest.warns(UserWarning, match="model from before it"):
        assert rb.load(tmp_path / "run").config.n_layers == 2


def test_overwrite_leaves_nothing_of_the_old_run(corpus, tmp_path, at_step):
    out = tmp_path / "run"
    train(corpus, out, **SMALL, steps=30)
    at_step(5, ctrl_c)
    train(corpus, out, overwrite=True, **SMALL | dict(n_layers=1), steps=30)
    assert (steps_saved(out), len(logged(out, "loss")), rb.load(out).config.n_layers) == ([5], 5, 1)
    rb.TransformerLm(replace(DENSE, n_layers=3), "numpy").save(out)
    assert rb.load(out).config.n_layers == 3


def test_a_checkpoint_moves_between_backends(corpus, tmp_path, at_step):
    settings = SMALL | dict(steps=12, precision="float32", optimizer="muon")
    whole = train(corpus, **settings)
    at_step(6, ctrl_c)
    train(corpus, tmp_path / "run", **settings)
    moved = train((), tmp_path / "run", resume=True, backend="numpy")
    assert moved.model.backend.name == "numpy"
    np.testing.assert_allclose(moved.history.losses, whole.history.losses, atol=1e-4)


@pytest.mark.parametrize("name", ["run.json", "checkpoint.json", "history.json", "optimizer.state"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"[]"], ids=["truncated", "other"])
def test_a_damaged_run_is_named_and_left_alone(run, corpus, name, damage):
    train(corpus, "run", **SMALL, steps=2)
    (path,) = Path("run").rglob(name)
    path.write_bytes(damage(path.read_bytes()))
    assert name in run("train", "--out", "run", "--resume", "--steps", 4, code=1).err.splitlines()[-1]
    assert steps_saved(Path("run")) == [2]


def test_a_newer_run_is_refused(corpus, tmp_path):
    train(corpus, tmp_path / "run", **SMALL, steps=2)
    record = tmp_path / "run/run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match="needs a newer rustingbrain"):
        train((), tmp_path / "run", resume=True)


def test_metrics_and_their_plot(run, corpus):
    history = train(corpus, "moe", **SMALL, n_experts=4, steps=20).history
    train(corpus, "dense", **SMALL, steps=20, tokenizer="byte", lr=0.002)
    assert logged(Path("moe"), "val_loss") == list(history.val_losses.values())
    load = np.array(logged(Path("moe"), "expert_load")[-1])
    assert load.shape == (2, 4) and np.allclose(load.mean(axis=1), 1, atol=1e-2) and load.std() > 0
    last = list(metrics.read(Path("dense")))[-1]
    assert last["val_bits_per_byte"] == pytest.approx(last["val_loss"] / np.log(2))
    assert last["gradient_norm"] > 0 and last["tokens_per_second"] > 0
    assert any(Path("moe/tensorboard").glob("events.out.tfevents.*"))

    figure = rb.plots.runs(["moe", "dense"])
    assert figure.axes[0].get_ylabel() == "bits per byte"
    assert all(word in figure.legends[0].get_texts()[1].get_text() for word in ("n_experts=0", "lr=0.002", "=byte"))
    run("plot", "moe")
    assert Path("moe/plot.png").read_bytes().startswith(b"\x89PNG")
    shutil.copytree("dense", "$a^$")
    run("plot", "$a^$", "moe", "--out", "both.svg")
    assert "run.json" in run("plot", "moe", ".", code=1).err

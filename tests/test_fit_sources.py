"""What `fit` takes besides files of text, and its hooks."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rustingbrain as rb
from tests.test_own_loss import mean_loss
from tests.toys import DENSE, batch

IDS = np.arange(4000) * 7 % 61


def model(**changes):
    return rb.TransformerLm(replace(DENSE, **changes), "cpu", "float32")


def fit(data, steps=5, lm=None, **options):
    return (lm or model()).fit(data, steps, progress=False, **options)


def test_token_ids_train_alike_however_they_are_stored(tmp_path):
    np.save(tmp_path / "ids.npy", IDS.astype(">i2"))
    header = np.array([20240520, 1, len(IDS), *[0] * 253], "<i4").tobytes()
    (tmp_path / "llmc.bin").write_bytes(header + IDS.astype("<u2").tobytes())
    for name in ("uint16", "int32", "int64"):
        IDS.astype(name).tofile(tmp_path / f"{name}.BIN")
    sources = [
        *tmp_path.iterdir(),
        IDS.tolist(),
        np.split(IDS, [7]),
        IDS.reshape(40, 100),
        [tmp_path / "0.npy", tmp_path / "1.npy"],
    ]
    for i, part in enumerate(np.split(IDS, [1001])):
        np.save(tmp_path / f"{i}.npy", part)
    wanted = fit(IDS)
    for source in sources:
        history = fit(source)
        assert (history.losses, history.val_losses) == (wanted.losses, wanted.val_losses), source


def test_a_wrong_id_does_not_make_a_file_read_as_narrower_ids(tmp_path):
    np.array([5, 17, 70001, 9] * 50, "<u4").tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="the id 70001"):
        fit(tmp_path / "a.bin", lm=model(vocab_size=70000, d_model=8))


def test_a_run_on_ids_needs_no_tokenizer_and_resumes(tmp_path):
    wanted = fit(IDS, 8, val=IDS[::-1], schedule=lambda step: 1)
    options = dict(out=tmp_path, val=IDS[::-1], schedule=lambda step: 1)
    fit(IDS, 4, **options)
    with pytest.raises(ValueError, match="not what"):
        fit(IDS[1:], 8, resume=True, **options)
    assert fit(IDS, 8, resume=True, **options).losses == wanted.losses
    assert rb.load(tmp_path).tokenizer is None


def test_the_command_line_takes_ids_with_their_tokenizer(run):
    np.save("ids.npy", IDS + 60)
    assert "--tokenizer" in run("train", "ids.npy", "--out", "a", code=1).err
    printed = run("train", "ids.npy", "--out", "a", "--tokenizer", "byte", "--steps", 3, "--n-layers", 1, "--json")
    assert json.loads(printed.out)["steps"] == 3
    report = json.loads(run("finetune", "a", "ids.npy", "--out", "b", "--steps", 3, "--json").out)
    assert report["val_loss_before"] == pytest.approx(json.loads(printed.out)["val_loss"], rel=0.05)
    assert report["val_loss"] < report["val_loss_before"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (IDS + 1, "the id 61"),
        (IDS - 1, "the id -1"),
        (IDS * 1.0, "integers"),
        (IDS[:20], "too short"),
        (7, "not a int"),
        (["some text", 3], "not 3"),
    ],
)
def test_wrong_data(data, message):
    with pytest.raises(ValueError, match=message):
        fit(data)


def test_texts_in_memory_train_as_their_file_does(story, tmp_path):
    texts = story.splitlines()
    (file := tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    wanted = fit(file).losses
    assert fit(texts).losses == fit(iter(texts)).losses == fit(tmp_path.glob("*.jsonl")).losses == wanted
    for missing in (["a.txt", "data/b", "my notes.txt"], [str(file), "my notes"], ["books", "crawl"]):
        with pytest.raises(FileNotFoundError):
            fit(missing)


@pytest.mark.parametrize("loss", [None, mean_loss])
def test_a_function_of_the_step_keeps_checkpoints_resume_and_metrics(loss, tmp_path):
    options = dict(loss=loss, val=batch(99, 7), schedule=lambda step: 1, out=tmp_path / "run")
    wanted = fit(batch, 8, lm := model(), **options | dict(out=None))
    assert wanted.tokens == 8 * 32 and wanted.val_loss == pytest.approx(rb.Trainer(lm).evaluate(*batch(99, 7)))
    fit(batch, 4, **options)
    with pytest.raises(ValueError, match="step 0"):
        fit(lambda step: batch(step + 1), 8, resume=True, **options)
    with pytest.raises(ValueError, match="loss"):
        fit(batch, 8, resume=True, **options | dict(loss=None if loss else mean_loss))
    assert fit(batch, 8, resume=True, **options).losses == wanted.losses
    lines = [json.loads(line) for line in Path(tmp_path, "run/metrics.jsonl").read_text().splitlines()]
    assert [line["loss"] for line in lines] == pytest.approx(wanted.losses)
    np.testing.assert_equal(rb.load(tmp_path / "run", "cpu").state_dict(), lm.state_dict())


def test_a_callback_sees_every_step_and_ends_the_run_whole(tmp_path):
    seen = []

    def watch(history):
        seen.append(history.steps)
        return history.steps == 7

    history = fit(IDS, 100, callbacks=[watch, lambda history: "not True"], val_every=3, out=tmp_path)
    assert seen == [1, 2, 3, 4, 5, 6, 7] and list(history.val_losses) == [3, 6, 7]
    assert not history.interrupted and (tmp_path / "model.safetensors").exists()
    assert fit(IDS, 10, out=tmp_path, resume=True).steps == 10


@pytest.mark.parametrize("way", ["plain", "16-bit", "checkpoints"])
def test_patience_stops_and_keeps_the_best_weights(way, tmp_path):
    options = {"plain": {}, "16-bit": dict(state="bfloat16"), "checkpoints": dict(out=tmp_path, save_every=2)}[way]
    lm, unrelated = model(), np.random.default_rng(0).integers(61, size=300)
    history = fit(IDS, 500, lm, val=unrelated, val_every=5, patience=2, **options)
    assert history.steps == min(history.val_losses, key=history.val_losses.get) + 10 < 100
    windows = rb.Trainer(lm).evaluate(unrelated[:288].reshape(-1, 32), unrelated[1:289].reshape(-1, 32))
    assert (
        windows == pytest.approx(min(history.val_losses.values()), abs=0.05)
        and windows < history.val_losses[history.steps]
    )
    with pytest.raises(ValueError, match="patience"):
        fit(batch, patience=1)

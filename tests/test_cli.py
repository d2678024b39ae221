import json
import subprocess
import sys
from dataclasses import replace

import pytest

import rustingbrain as rb
from rustingbrain.cli.output import printable
from rustingbrain.diagnostics import kernels, suite
from rustingbrain.diagnostics.workloads import Workload
from tests.toys import DENSE, MOE

QUICK = "--steps", 12, "--batch-size", 2, "--seq-len", 32


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_train_generate_and_eval(run, corpus):
    printed = run("train", corpus, "--out", "model", *QUICK, "--json")
    report = json.loads(printed.out)
    assert (report["steps"], report["tokens"]) == (12, 12 * 2 * 32)
    assert report["sample"].startswith(corpus.read_text()[:5])
    assert printed.err.startswith("Backend ")
    assert all(word in printed.err for word in ("loss", "val", "tokens/s", "left"))
    lm = rb.load("model")
    assert run("generate", "model", "The", "--seed", 3).out == printable("The" + lm.generate("The", seed=3)) + "\n"
    assert json.loads(run("eval", "model", corpus, "--json").out) == lm.evaluate(corpus)
    assert "bits per byte" in run("eval", "model", corpus).out
    run("train", corpus, "--out", "second", *QUICK, "--tokenizer", "model", "--preset", "moe")
    assert rb.load("second").tokenizer.inner.get_vocab() == lm.tokenizer.inner.get_vocab()


def test_the_demo_needs_no_file(run, tmp_path):
    assert run("train", "--demo", "--minutes", 0.01).out.startswith("def ")
    assert not files(tmp_path)


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (None, [], ["bad.txt", "does not exist"]),
        (b"", [], ["bad.txt", "empty"]),
        (b" \n\n", [], ["bad.txt", "empty"]),
        (b"\x00\x01\x02" * 999, [], ["bad.txt", "binary"]),
        ("café ".encode("cp1252") * 999, [], ["bad.txt", "UTF-8", "--encoding"]),
        ("text ".encode("utf-16") * 999, [], ["bad.txt", "--encoding"]),
        (b"too short", [], ["too short"]),
        (b"text " * 999, ["--encoding", "klingon"], ["klingon"]),
        (b"text " * 999, ["--preset", "huge"], ["tiny, small, base, medium"]),
        (b"text " * 999, ["--vocab-size", "100"], ["at least 256"]),
        (b"text " * 999, ["--val-fraction", "1"], ["val_fraction"]),
        (b"text " * 999, ["--steps", "0"], ["steps"]),
        (b"text " * 999, ["--tokenizer", "words"], ["bpe, byte, char"]),
        (b"text " * 999, ["--backend", "cuda:99"], ["No usable GPU"]),
    ],
)
def test_bad_input_gets_one_line_and_touches_nothing(run, tmp_path, content, options, words):
    rb.TransformerLm(DENSE, "numpy").save("model")
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    before = files(tmp_path)
    printed = run("train", "bad.txt", "--out", "model", "--overwrite", *options, code=1)
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert all(word in printed.err for word in words), printed.err
    assert files(tmp_path) == before


def test_train_replaces_nothing_unasked(run, corpus, tmp_path):
    rb.TransformerLm(DENSE, "numpy").save("model")
    before = files(tmp_path)
    assert "holds something else" in run("train", corpus, "--out", ".", code=1).err
    assert "--overwrite" in run("train", corpus, "--out", "model", code=1).err
    assert "not a folder" in run("train", corpus, "--out", corpus / "model", code=1).err
    assert "--out" in run("train", corpus, code=1).err
    assert files(tmp_path) == before
    run("train", corpus, "--out", "model", "--overwrite", *QUICK)
    assert rb.load("model").config.d_model == 128


def test_a_truncated_model_gets_one_line(run, tmp_path):
    rb.TransformerLm(DENSE, "numpy").save("model")
    (tmp_path / "model/model.safetensors").write_bytes((tmp_path / "model/model.safetensors").read_bytes()[:-9])
    assert "model.safetensors is truncated" in run("generate", "model", "a", code=1).err
    assert "does not exist" in run("generate", "nowhere", "a", code=1).err


def test_model_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\x9b\r\tb\n") == "a\\x1b[2J\\x9b\\x0d\tb\n"


def test_info_says_why_a_backend_is_unavailable(run):
    backends = json.loads(run("info", "--json").out)["backends"]
    assert backends["cpu"]["available"]
    assert backends["cuda"]["available"] or backends["cuda"]["reason"] in run("info").out


def test_check_passes_and_notices_a_wrong_kernel(run, monkeypatch):
    report = json.loads(run("check", "--backend", "numpy", "--json").out)
    assert report["passed"] > 100 and report["failed"] == 0
    monkeypatch.setattr(type(rb.get_backend("cpu")), "rope", lambda *_, **__: None)
    assert "FAILED" in run("check", "--backend", "cpu", "--precision", "float32", code=1).out


@pytest.fixture
def toy_suite(monkeypatch):
    toys = {"tiny": Workload(DENSE, 2, 20), "moe": Workload(MOE, 2, 20)}
    monkeypatch.setattr(
        suite, "SUITE", replace(suite.SUITE, training=toys, generation=toys, network=(9, 4, 3), round_seconds=0.001)
    )
    monkeypatch.setattr(kernels, "COPY_BYTES", 1 << 20)
    monkeypatch.setattr(kernels, "CPU_MATMUL", (256, 128, 128))


@pytest.mark.parametrize("precision", ["float32", "float8"])
def test_bench_times_the_step_that_train_would_take(run, toy_suite, precision):
    flags = "--preset", "tiny", "--d-model", 64, "--n-layers", 1, "--batch-size", 3, "--seq-len", 16
    (result,) = json.loads(run("bench", *flags, "--precision", precision, "--json").out)["results"]
    (row,) = result["rows"]
    assert row["workload"] == "batch_size=3 d_model=64 n_layers=1 preset=tiny seq_len=16"
    assert row["tokens_per_second"] * row["seconds"] == pytest.approx(48) and result["precision"] == precision
    assert "\n  muon " in run("bench", *flags, "--optimizer", "muon", "--profile").out
    assert "multiple of n_heads" in run("bench", "--d-model", 7, code=1).err


def test_bench_holds_a_row_to_the_ceiling_beside_it_and_prints_what_it_has_when_stopped(run, toy_suite, monkeypatch):
    ceilings = iter([1e6, 1e15, 1e12, 1e6])  # the machine is busy at first

    def drifting(*arguments):
        if (flops := next(ceilings, None)) is None:
            raise KeyboardInterrupt
        return flops

    monkeypatch.setattr(kernels, "product_ceiling", drifting)
    printed = run("bench", "--backend", "cpu", "--json", code=130)
    (result,) = json.loads(printed.out)["results"]
    assert [row["workload"] for row in result["rows"]] == ["tiny", "moe"] and printed.err.count("tokens/s") == 2
    for row, config, flops in zip(result["rows"], (DENSE, MOE), (1e15, 1e12), strict=True):
        achieved = row["tokens_per_second"] * Workload(config, 2, 20).flops_per_token
        assert row["share_of_ceiling"] == pytest.approx(achieved / flops)


def test_bench_and_its_comparison(run, toy_suite, tmp_path):
    text = run("bench", "--json").out
    results = {(result["backend"], result["precision"]): result for result in json.loads(text)["results"]}
    assert {("cpu", "float32"), ("numpy", "float32")} <= results.keys()
    calls = {entry["kernel"]: entry["calls"] for entry in results["cpu", "float32"]["rows"][1]["kernels"]}
    assert calls.keys() == kernels.COSTS.keys() - {"muon", "sgd"}
    assert (calls["attention"], calls["rms_norm"], calls["adamw"]) == (2, 5, 1)
    assert "a step of tiny" in run("bench", "--backend", "cpu", "--precision", "float32", "--profile").out

    for name in "ab":
        (tmp_path / f"{name}.json").write_text(text)
    assert run("bench", "--compare", "a.json", "b.json", "--chart", "c.png").out.count("b: cpu") >= 4
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "b.json").write_text(json.dumps(json.loads(text) | {"suite_version": 0}))
    assert "different work" in run("bench", "--compare", "a.json", "b.json", code=1).err
    assert "shape of your own" in run("bench", "--precision", "float8", code=1).err
    assert "c.png is not the output" in run("bench", "--compare", "c.png", code=1).err


def test_import_and_help_load_nothing_heavy():
    script = "import sys, rustingbrain.cli; print(*{'numpy', 'numba', 'tokenizers', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"

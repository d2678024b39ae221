"""The one schema behind keywords, flags and TOML files; presets and schedules."""

import json

import pytest

import rustingbrain as rb
from rustingbrain.models.presets import PRESETS
from rustingbrain.models.transformer import Layers
from rustingbrain.runs.settings import SCHEMA


def test_presets_reach_a_billion_and_a_half_and_three_billion():
    counts = {name: Layers(preset.config).n_parameters for name, preset in PRESETS.items()}
    assert 1e9 < counts["large"] < 1.1e9 and 1.45e9 < counts["xl"] < 1.6e9 and 2.9e9 < counts["moe-large"] < 3.1e9
    assert all(name in SCHEMA["preset"][1] for name in PRESETS)


def test_flags_override_the_file_which_overrides_the_preset(run, corpus, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/run.toml").write_bytes(
        b'\xef\xbb\xbftext = "../story.txt"\r\nPreset = "moe"\r\nn-layers = 3\r\nd_model = 48\r\ntokens = 1e9\r\n'
        b'seq_len = 16\r\nqk_norm = true\r\n[rope_scaling]\r\nfactor = 2\r\n[optimizer]\r\nname = "adamw"\r\n'
        b"betas = [0.8, 0.9]\r\n"
    )
    flags = "--n-layers", 2, "--steps", 3, "--moe-layers", 1, "--no-tie-embeddings"
    assert json.loads(run("train", "--config", "sub/run.toml", "--out", "run", *flags, "--json").out)["steps"] == 3
    config = rb.load("run").config
    assert (config.n_layers, config.d_model, config.n_experts, config.moe_layers) == (2, 48, 8, (1,))
    assert (config.qk_norm, config.tie_embeddings, config.rope_scaling) == (True, False, rb.RopeScaling(2))
    run("train", "--config", "sub/run.toml", "--out", "run", *flags, "--steps", 5, "--resume")


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ("d_modle = 64", "Did you mean 'd_model'"),
        ("[model]\nd_model = 64", "not under [model]"),
        ("d_model = 64\nd-model = 32", "twice"),
        ('d_model = "wide"', "d_model must be a whole number"),
        ("steps = 1.5", "steps must be a whole number"),
        ("seed = -1", "seed"),
        ("val_fraction = 2", "val_fraction"),
        ("encoding = 8", "encoding"),
        ("moe_layers = 3", "moe_layers"),
        ("precision = 16", "precision"),
        ('schedule = "linear"', "cosine, wsd"),
        ('[optimizer]\nname = "adamw"\nbeta = 0.5', "Did you mean 'betas'"),
        ("[rope_scaling]\nfactr = 2", "Did you mean 'factor'"),
        ("d_model: 64", "not TOML"),
        ("d_model = 16777216\nd_ff = 16777216", "GiB"),
        ("batch_size = 1000000000000", "batch_size"),
    ],
)
def test_a_wrong_setting_is_named(run, corpus, tmp_path, toml, words):
    (tmp_path / "run.toml").write_text(toml)
    assert words in run("train", corpus, "--out", "run", "--config", "run.toml", code=1).err
    assert not (tmp_path / "run").exists()


def test_an_unknown_keyword_gets_the_nearest_name(corpus):
    with pytest.raises(ValueError, match="Did you mean 'batch_size'"):
        rb.train(corpus, batchsize=4)


def test_dry_run_counts_and_writes_nothing(run, tmp_path):
    plan = json.loads(run("train", "--preset", "moe", "--out", "run", "--dry-run", "--json").out)
    assert (plan["parameters"], plan["parameters"] - plan["active_parameters"]) == (33_840_000, 6 * 6 * 3 * 384 * 512)
    assert plan["peak_bytes"] == sum(plan["memory"].values()) and plan["memory"]["gradients"] == 4 * 33_840_000
    assert "101,671,680 parameters" in run("train", "--preset", "base", "--dry-run").out
    assert not list(tmp_path.iterdir())


def test_warmup_stable_decay():
    rates = list(map(rb.WarmupStableDecay(steps=20, warmup=2), range(22)))
    assert rates == [0.5, *[1] * 16, 0.75, 0.5, 0.25, 0, 0]


def test_an_optimizers_table_takes_the_default_rate_unless_it_has_one():
    named, table = (rb.plan(optimizer=x)["settings"]["lr"] for x in ("adamw", {"name": "adamw", "eps": 1e-6}))
    assert table == named > 0
    assert rb.plan(optimizer={"name": "adamw", "lr": 0.5})["settings"]["lr"] is None


def test_a_preset_with_experts_can_be_made_dense():
    assert rb.plan(preset="moe", n_experts=0)["parameters"] == rb.plan(preset="small")["parameters"]

"""The main job from the command line, with default settings, against the CPU."""

import json

import pytest

from .commands import logged_losses, main_job
from .simulated.gpu import INDEX

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHAPE = dict(tokenizer="char", d_model=64, n_layers=1, n_heads=2, n_kv_heads=1, d_ff=72, max_seq_len=16, batch_size=2)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("kind", ["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_train_resume_generate_and_finetune(request, run, story, tmp_path, kind, precision, tolerance):
    if kind == "real":
        name, gpu = "cuda", request.getfixturevalue("real_card")("cuda", "bfloat16")
    else:
        name, gpu = f"cuda:{INDEX}", request.getfixturevalue("simulate")().gpu
    corpus = tmp_path / "story.txt"
    corpus.write_text(story[:4000])
    found = main_job(run, corpus, tmp_path / "cuda", dict(backend=name, precision=precision), SHAPE)
    wanted = main_job(run, corpus, tmp_path / "cpu", dict(backend="cpu", precision="float32"), SHAPE)

    for command in ("train", "resume", "finetune"):
        assert "cuBLAS and Triton kernels" in found[command].err
        ours, theirs = (json.loads(printed[command].out) for printed in (found, wanted))
        assert ours["steps"] == theirs["steps"]
        for figure in ("loss", "val_loss"):
            assert ours[figure] == pytest.approx(theirs[figure], abs=tolerance), (command, figure)
    for folder in ("run", "tuned"):
        ours, theirs = (logged_losses(tmp_path / backend / folder) for backend in ("cuda", "cpu"))
        assert list(ours) == list(range(1, 21))
        request.node.user_properties.append((folder, max(abs(ours[step] - theirs[step]) for step in ours)))
        assert theirs[20] < theirs[1]
        assert ours == pytest.approx(theirs, abs=tolerance)
    if precision == "float32":
        assert found["generate"].out == wanted["generate"].out
    if kind == "simulated":
        assert gpu.counts["replay"] >= 9 + 9 + 19

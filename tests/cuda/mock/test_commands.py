import json

import pytest

from tests.cuda.commands import main_job

from . import library
from .models import SHAPE

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.mark.parametrize(("asked", "precision"), [("auto", "bfloat16"), ("float8", "float8")])
def test_train_resume_generate_and_finetune(run, corpus, tmp_path, asked, precision):
    shape = SHAPE | dict(vocab_size=512, batch_size=4, seq_len=128)
    printed = main_job(run, corpus, tmp_path / "job", dict(backend="cuda", precision=asked), shape)
    for name, steps in (("train", 10), ("resume", 20), ("finetune", 20)):
        report = json.loads(printed[name].out)
        assert (report["backend"], report["precision"], report["steps"]) == ("cuda", precision, steps)
        assert "cuBLAS and Triton kernels" in printed[name].err
    assert len(printed["generate"].out.strip()) >= len("the cat") + 8
    assert library.count("graph") >= 9 + 9 + 7 + 19
    assert not {event for event in library.cupy_kernels() if event.kind == "captured kernel"}

"""How soon a loss is reached on Tiny Shakespeare, whose path is --shakespeare: our defaults beside PyTorch's AdamW."""

from pathlib import Path

import pytest

from .race import OUR_STEPS, PEER_STEPS, TARGET, ours, theirs


@pytest.fixture
def text(request):
    if not (path := request.config.getoption("shakespeare")):
        pytest.skip("give the text's path with --shakespeare")
    return Path(path)


def test_time_to_a_loss(benchmark, record, text):
    ours(text, 3)  # our kernels compile once an installation
    mode = min(("eager", "compiled"), key=lambda mode: theirs(text, 60, mode)[1])
    loss, before = ours(text, OUR_STEPS)
    their_loss, their_seconds = theirs(text, PEER_STEPS, mode)
    seconds = (before + benchmark.pedantic(ours, (text, OUR_STEPS))[1]) / 2  # on both sides: the machine drifts
    table = f"time to a validation loss of {TARGET}"
    record(table, contender="rustingbrain", steps=OUR_STEPS, loss=f"{loss:.3f}", seconds=seconds)
    record(table, contender=f"PyTorch, {mode}", steps=PEER_STEPS, loss=f"{their_loss:.3f}", seconds=their_seconds)
    assert loss <= TARGET


def test_loss_after_2000_steps(benchmark, record, text):
    loss, seconds = benchmark.pedantic(ours, (text, 2000))
    record("2,000 steps", loss=f"{loss:.3f}", seconds=seconds)

"""Generation on the CUDA backends."""

from dataclasses import replace

import pytest

from tests.test_generation import model
from tests.toys import DENSE, OPTIONS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHALLOW = replace(DENSE, n_layers=1, max_seq_len=12)
EXPERTS = replace(OPTIONS["moe, qk norm"][0], n_layers=1, max_seq_len=12)
SAMPLED = dict(top_k=9, top_p=0.9, min_p=0.05, repetition_penalty=1.3, seed=0)


@pytest.mark.parametrize(
    ("name", "config", "quantize", "options"),
    [
        ("cuda", SHALLOW, "int8", SAMPLED),
        ("cuda", EXPERTS, None, dict(temperature=0)),
        ("cuda", EXPERTS, "int8", dict(seed=0)),
        ("cupy", SHALLOW, "int8", SAMPLED),
    ],
)
def test_the_text_is_the_cpus_also_past_max_seq_len(card, name, config, quantize, options):
    found, wanted = (
        model(config, backend, quantize=quantize).generate(["a", "once upon a"], 4, **options)
        for backend in (card(name), "cpu")
    )
    assert found == wanted


def test_sequences_that_end_leave_the_batch(card):
    prompts, options = ["a", "b"], dict(max_new_tokens=10, temperature=0)
    first, second = model(SHALLOW).generate(prompts, **options)
    assert first[0] not in second[:4]
    found = model(SHALLOW, card()).generate(prompts, stop=first[0], **options)
    assert found == ["", second.partition(first[0])[0]]


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_token_is_one_upload_one_replay_and_one_read_in_constant_memory(simulate, quantize):
    backend = simulate()
    pieces, gpu = model(SHALLOW, backend, "bfloat16", quantize).stream("abc", 9, seed=0), backend.gpu
    next(pieces), next(pieces)
    allocated, launches = gpu.allocated, len(gpu.launches)
    gpu.counts.clear()
    next(pieces), next(pieces), next(pieces)
    assert gpu.counts == {"H2D": 3, "replay": 3, "D2H": 3, "wait for an event": 3, "wait for all": 3}
    assert gpu.allocated == allocated
    assert len(gpu.launches) - launches == 3 * (9 + 4)  # a layer's; and the embedding, a norm, the head and the draw

"""What holds for every config and shape, on seeded random ones."""

import tempfile

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rustingbrain as rb
from rustingbrain.backends.operands import ACTIVATIONS
from tests.toys import with_lively_weights

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=HealthCheck)


@st.composite
def configs(draw):
    n_layers, n_kv_heads, n_experts = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(0, 5))
    experts = dict(
        experts_per_token=st.integers(1, max(n_experts, 1)),
        expert_d_ff=st.integers(1, 40),
        moe_layers=st.none() | st.sets(st.integers(0, n_layers - 1), min_size=1),
        renormalise_gates=st.none() | st.booleans(),
    )
    fields = dict(
        vocab_size=st.integers(2, 150),
        d_model=st.integers(2, 70),
        n_heads=st.sampled_from([n_kv_heads, 2 * n_kv_heads, 3 * n_kv_heads]),
        head_dim=st.integers(1, 20).map(lambda half: 2 * half),
        d_ff=st.integers(1, 90),
        sliding_window=st.none() | st.integers(1, 80),
        rope_scaling=st.none() | st.builds(rb.RopeScaling, st.floats(1, 8), st.none() | st.integers(8, 64)),
        **dict.fromkeys(["tie_embeddings", "qkv_bias", "qk_norm"], st.booleans()),
    )
    drawn = draw(st.fixed_dictionaries(fields | (experts if n_experts else {})))
    return rb.LmConfig(n_layers=n_layers, n_kv_heads=n_kv_heads, n_experts=n_experts, max_seq_len=80, **drawn)


shapes = st.tuples(st.integers(1, 4), st.integers(1, 80))


def ids(config, shape, seed=0):
    return np.random.default_rng(seed).integers(config.vocab_size, size=shape)


@seeded
@given(configs(), shapes, st.integers(1, 4), st.integers(0, 3))
def test_a_step_on_the_cpu_is_the_portable_step_however_it_is_cut(config, shape, micro_batch_size, recompute):
    targets, steps = np.where(ids(config, shape, 2) % 5 == 1, -100, ids(config, shape, 1)), []
    for backend, precision, options in [
        ("numpy", "float64", {}),
        ("cpu", "float32", dict(micro_batch_size=micro_batch_size, recompute=recompute)),
    ]:
        lm = with_lively_weights(rb.TransformerLm(config, backend, precision))
        before = lm.state_dict()
        loss = rb.Trainer(lm, rb.SGD(1.0), None, **options).step(ids(config, shape), targets)
        steps.append(np.concatenate([[float(loss)], *((w - before[k]).ravel() for k, w in lm.state_dict().items())]))
    assert np.linalg.norm(steps[1] - steps[0]) <= 1e-4 * np.linalg.norm(steps[0])


@seeded
@given(configs(), shapes, st.sampled_from(["float32", "bfloat16"]))
def test_a_language_model_comes_back_from_its_folder(config, shape, precision):
    lm = with_lively_weights(rb.TransformerLm(config, "cpu", precision))
    with tempfile.TemporaryDirectory() as folder:
        lm.save(folder)
        loaded = rb.load(folder, "cpu", precision)
    assert loaded.config == config
    np.testing.assert_equal(loaded.state_dict(), lm.state_dict())
    np.testing.assert_array_equal(loaded.logits(ids(config, shape)), lm.logits(ids(config, shape)))


@seeded
@given(st.lists(st.integers(1, 40), min_size=2, max_size=5), st.sampled_from(ACTIVATIONS[:4]), st.integers(1, 9))
def test_a_network_comes_back_from_its_folder(sizes, activation, rows):
    net, x = rb.Network(sizes, activation=activation), np.random.default_rng(0).normal(size=(rows, sizes[0]))
    with tempfile.TemporaryDirectory() as folder:
        net.save(folder)
        np.testing.assert_array_equal(rb.load(folder).predict(x), net.predict(x))


@seeded
@given(st.text(), st.text(), st.integers(256, 400))
def test_bpe_gives_back_any_text(learnt_from, text, vocab_size):
    tokenizer = rb.Tokenizer.bpe([learnt_from * 3], vocab_size)
    assert tokenizer.vocab_size <= vocab_size and tokenizer.decode(tokenizer.encode(text)) == text

"""A steady step is one upload and one graph, which holds cuBLAS and our kernels and none of CuPy's own."""

import numpy as np
import pytest

import rustingbrain as rb
from examples.extending.own_block import GeluBlock
from rustingbrain import ops
from rustingbrain.models import miniature
from tests.test_own_loss import GatedBlock

from ..choosers import Nth
from . import library
from .models import batch, model
from .test_lifetimes import FirstOfTwo

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

QWEN3 = dict(qk_norm=True, head_dim=128)
EVERY_OPTION = dict(qk_norm=True, qkv_bias=True, dropout=0.1, vocab_size=2051, sliding_window=48, tie_embeddings=False)


def steady_steps(trainer, *batch):
    """Leaves the events of the step that is captured, and of the next."""
    trainer.step(*batch)
    library.forget_work()
    trainer.step(*batch)
    if trainer.model.precision == "float8" and not library.count("graph"):
        library.forget_work()  # its first step only measures the scales, so the second has new kernels to load
        trainer.step(*batch)
    trainer.step(*batch)
    assert (library.count("capture"), library.count("graph")) == (1, 2)
    assert library.count("captured kernel") and library.count("captured gemm")
    assert not library.count("wait")


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        pytest.param({}, {}, id="plain"),
        pytest.param(dict(precision="float32"), dict(optimizer=rb.SGD(momentum=0.9)), id="float32"),
        pytest.param(QWEN3, {}, id="qwen3"),
        pytest.param(dict(precision="float8"), {}, id="float8"),
        pytest.param(EVERY_OPTION | dict(precision="float8"), dict(recompute=1), id="float8, every option"),
        pytest.param(EVERY_OPTION, {}, id="every option"),
        pytest.param(dict(n_experts=4), {}, id="experts"),
        pytest.param({}, dict(optimizer=rb.Muon()), id="muon"),
        pytest.param({}, dict(moments="bfloat16", recompute=1, micro_batch_size=3), id="saving memory"),
        pytest.param({}, dict(state="bfloat16", micro_batch_size=2), id="16-bit state"),
    ],
)
def test_a_language_model(changes, options):
    trainer = rb.Trainer(model(**changes), **options)
    steady_steps(trainer, *batch())
    assert not library.cupy_kernels()

    state = dict(trainer.state())
    if trainer.model.precision != "float8":  # there, new weights mean new scales and a new graph
        trainer.model.load_state_dict(trainer.model.state_dict())
    trainer.evaluate(*batch())
    trainer.model.backend.footprint.release()
    library.forget_work()
    trainer.step(*batch())
    assert (library.count("capture"), library.count("graph")) == (0, 1)
    trainer.load_state(lambda name, shape: state[name])
    steady_steps(trainer, *batch(3, 37))


@pytest.mark.parametrize("changes", [{}, QWEN3], ids=["plain", "qwen3"])
def test_lora_on_packed_examples(changes):
    lm = model(**changes)
    lm.add_adapter(rank=8)
    steady_steps(rb.Trainer(lm), *miniature.batch(lm.config, 4, packed=True))
    assert not library.cupy_kernels()


def test_an_adapters_token_rows_are_captured_too():
    """They are plain array code, so this step does launch CuPy's kernels."""
    lm = model()
    lm.add_adapter(rank=8, tokens=[1, 7])
    steady_steps(rb.Trainer(lm), *miniature.batch(lm.config, 4, packed=True))


@pytest.mark.parametrize("block", [GeluBlock, GatedBlock])
def test_own_blocks_and_losses_are_captured_too(block):
    lm, teacher = rb.TransformerLm(model().config, "cuda", block=block), model()

    def loss(model, inputs, targets, weights):
        theirs = ops.softmax(teacher.logits(inputs)[:, ::2])
        distilled = (theirs * ops.log_softmax(model.logits(inputs)[:, ::2])).mean(axis=(1, 2))
        hidden = ops.concatenate([ops.relu(model.hidden_states(inputs)[:, [0, 3, 3]])] * 2, axis=1)
        likeness = ops.where(hidden > 0, hidden**2, -1) @ ops.tanh(hidden).swapaxes(1, 2) * np.arange(6)
        return ops.log_sigmoid(model.logprobs(inputs, targets).sum(axis=1) * weights) - distilled + likeness[:, 0, 1]

    steady_steps(rb.Trainer(lm, loss=loss), *batch(), np.ones(4))


@pytest.mark.parametrize(("precision", "library_call"), [("bfloat16", "cuBLASLt"), ("float8", "cuBLASLt FP8")])
@pytest.mark.parametrize("winner", [1, 2, -1])
def test_any_of_cublaslts_proposals_can_win(events, precision, library_call, winner):
    lm = model(precision=precision, d_model=320, n_heads=5, n_layers=1)  # smaller matmuls are not tuned
    lm.backend.tuner = Nth(winner)
    steady_steps(rb.Trainer(lm), *batch())
    assert ("captured gemm", library_call) in {event[:2] for event in events}


@pytest.mark.parametrize("options", [{}, dict(shard=True), dict(shard=True, state="bfloat16", optimizer=rb.Muon())])
def test_one_of_two_cards(options):
    steady_steps(rb.Trainer(model(), world=FirstOfTwo(), **options), *batch())
    assert library.count("captured collective")
    assert not library.cupy_kernels()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("activation", "output", "n_out"), [("relu", "softmax", 3), ("tanh", "sigmoid", 1), ("swish", "linear", 2)]
)
def test_a_network(events, tmp_path, activation, output, n_out, precision):
    rng = np.random.default_rng(0)
    x = rng.random((100, 7))
    y = x[:, :2] if output == "linear" else rng.integers(max(n_out, 2), size=100)
    net = rb.Network([7, 33, n_out], activation, output, dropout=0.1, backend="cuda", precision=precision)
    steady_steps(rb.Trainer(net), x, y)
    assert not library.cupy_kernels()

    net.fit(x, y, 3, validation=0.2, sample_weight=rng.random(100), progress=False)
    assert not {event for event in library.cupy_kernels() if event.kind == "captured kernel"}
    net.save(tmp_path / "net")
    assert rb.load(tmp_path / "net", "cuda", precision).predict(x).shape == (100, n_out)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("changes", [{}, EVERY_OPTION | dict(n_experts=4)], ids=["plain", "every option"])
def test_decoding(events, tmp_path, changes, quantize):
    model(**changes).save(tmp_path / "model")
    lm = rb.load(tmp_path / "model", "cuda", quantize=quantize)
    lm.generate("Hello there", 5, top_k=40, top_p=0.9, min_p=0.01, repetition_penalty=1.1)
    lm.generate(["a", "bcd", "e" * 100, "fg" * 20], 40, temperature=0)
    assert library.count("graph") > 40
    assert not {event for event in library.cupy_kernels() if event.kind == "captured kernel"}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_portable_kernels_are_captured_too(precision):
    lm = model("cupy", precision, n_layers=1)
    steady_steps(rb.Trainer(lm), *batch())
    assert library.cupy_kernels()

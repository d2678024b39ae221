"""Scoring, `Trainer(loss=)`, `trainer.gradients` and an optimiser of one's own."""

import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain import nn, ops
from rustingbrain.data.examples.batches import PackedBatches
from rustingbrain.models.transformer import Block
from tests.toys import DENSE, MOE, batch, blobs, with_lively_weights
from tests.tuning import examples, padded


def lively(config=DENSE, backend="cpu", precision="float32", **options):
    return with_lively_weights(rb.TransformerLm(config, backend, precision, **options))


def mean_loss(model, inputs, targets):
    return -model.logprobs(inputs, targets).mean(axis=1)


def assert_close(found, wanted, tolerance=1e-4):
    assert list(found) == list(wanted)
    for name in wanted:
        assert np.linalg.norm(found[name] - wanted[name]) <= tolerance * np.linalg.norm(wanted[name]), name


def test_logprobs_and_hidden_states_are_those_of_the_logits(monkeypatch):
    lm, (inputs, targets) = lively(), batch(0, 5)
    targets = np.where(targets % 3, targets, -100)
    logits = lm.logits(inputs)
    monkeypatch.setattr("rustingbrain.models.transformer.BATCH_ROWS", 32)
    np.testing.assert_allclose(lm.logprobs(inputs, targets), -ops.cross_entropy(logits, targets), atol=1e-5)
    np.testing.assert_allclose(lm.hidden_states(inputs) @ lm.state_dict()["embedding.weight"].T, logits, atol=1e-5)


def test_score_sums_the_completions_log_probabilities():
    lm = lively(replace(DENSE, vocab_size=260))
    lm.tokenizer = rb.Tokenizer.byte()
    scores = lm.score("The", [" cat sat", "", "n"])
    ids = lm.tokenizer.encode("The cat sat")[None]
    assert scores[0] == pytest.approx(lm.logprobs(ids[:, :-1], ids[:, 1:])[0, 2:].sum(), rel=1e-5)
    assert scores[1] == 0 and scores[2] == pytest.approx(lm.score("The", "n"), rel=1e-5)
    with pytest.raises(ValueError, match="max_seq_len"):
        lm.score("The", ["x" * 40])


@pytest.mark.parametrize("config", [DENSE, replace(MOE, balance_loss=0, router_z_loss=0, tie_embeddings=False)])
@pytest.mark.parametrize("adapter", [None, (), (3, 7)])
@pytest.mark.parametrize("way", ["logprobs", "logits"])
def test_the_standard_loss_written_by_hand_has_the_standard_gradient(config, adapter, way):
    lm = lively(config)
    lm.backend.logits_bytes = 3000  # several chunks
    if adapter is not None:
        lm.add_adapter(rank=2, tokens=adapter)
        with_lively_weights(lm)
    by_hand = mean_loss if way == "logprobs" else lambda m, x, y: ops.cross_entropy(m.logits(x), y).mean(axis=1)
    wanted = rb.Trainer(lm).gradients(*batch(0, 5))
    assert_close(rb.Trainer(lm, loss=by_hand, micro_batch_size=2, recompute=1).gradients(*batch(0, 5)), wanted)
    assert {*wanted} == {name for name, parameter in lm.parameters().items() if parameter.trainable}


def test_gradients_are_what_a_step_follows_and_change_nothing():
    def weighted(model, inputs, targets, weights):
        return -model.logprobs(inputs, targets).sum(axis=1) * weights

    lm, arrays = lively(replace(DENSE, dropout=0.2)), (*batch(0, 3), [1, -2, 0.5])
    trainer, before = rb.Trainer(lm, rb.SGD(1.0), None, loss=weighted), lm.state_dict()
    gradients = trainer.gradients(*arrays)
    trainer.micro_batch_size = 1  # dropout's masks stay
    trainer.step(*arrays)
    assert_close({name: before[name] - value for name, value in lm.state_dict().items()}, gradients)
    assert trainer.evaluate(*arrays) == pytest.approx((-lm.logprobs(*arrays[:2]).sum(axis=1) * arrays[2]).mean(), 1e-5)


@pytest.mark.parametrize("precision", ["bfloat16", "float8"])
def test_narrow_precisions_follow_float32(precision):
    losses = []
    for each in ("float32", precision):
        trainer = rb.Trainer(rb.TransformerLm(replace(DENSE, d_ff=80), "cpu", each), rb.AdamW(3e-3), loss=mean_loss)
        losses.append([float(trainer.step(*batch(step, 4))) for step in range(20)])
    assert losses[1] == pytest.approx(losses[0], abs=0.05) and losses[0][-1] < 0.8 * losses[0][0]


def test_logprobs_never_holds_all_logits():
    lm = rb.TransformerLm(replace(DENSE, vocab_size=8000, n_layers=1), "numpy")
    lm.backend.logits_bytes = 1 << 20
    trainer, (inputs, targets) = rb.Trainer(lm, loss=mean_loss), batch(0, 64, 32)
    tracemalloc.start()
    trainer.gradients(inputs, targets)
    lm.logprobs(inputs, targets)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.4 * inputs.size * 8000 * 4


class GatedBlock(nn.Module):
    """Parameters in arithmetic, in fused functions, and in an expression without a tensor."""

    def __init__(self, config, layer):
        d = config.d_model
        self.qkv, self.mix = nn.Parameter((3 * d, d), std=0.1), nn.Parameter((d, d), std=0.1)
        self.gain, self.gate = nn.Parameter((d,)), nn.Parameter((1,))

    def __call__(self, residual, branch, positions):
        x = residual if branch is None else residual + branch
        qkv = ops.dense(ops.rms_norm(x, 1 + self.gain), self.qkv).reshape(-1, positions.seq_len, 3, 2, x.shape[1] // 2)
        y = ops.attention(ops.rope(qkv[:, :, 0]), ops.rope(qkv[:, :, 1]), qkv[:, :, 2]).reshape(x.shape)
        return x, ops.sigmoid(self.gate) * (y @ self.mix.T)


def test_a_block_of_ops_has_the_slope_of_its_loss_in_every_precision_and_generates():
    lm = lively(backend="numpy", precision="float64", block=GatedBlock)
    trainer, weights = rb.Trainer(lm), lm.state_dict()
    wanted = trainer.gradients(*batch(0))
    for name, value in weights.items():
        step, losses = np.random.default_rng(0).normal(0, 1e-6, value.shape), []
        for change in (step, -step):
            lm.load_state_dict(weights | {name: value + change})
            losses.append(trainer.evaluate(*batch(0)))
        assert (losses[0] - losses[1]) / 2 == pytest.approx((wanted[name] * step).sum(), rel=1e-4)
    for precision, tolerance in (("bfloat16", 0.05), ("float32", 1e-4)):
        lm = lively(precision=precision, block=GatedBlock)
        assert_close(rb.Trainer(lm, recompute=1).gradients(*batch(0)), wanted, tolerance)
    lm.tokenizer = rb.Tokenizer.char([chr(48 + i) for i in range(61)])
    text = "123" + lm.generate("123", 8, temperature=0)
    ids = lm.tokenizer.encode(text)
    assert lm.logits([ids])[0, 2:-1].argmax(axis=1).tolist() == ids[3:].tolist()


def test_a_block_of_ops_keeps_packed_examples_apart():
    lm, some = lively(block=GatedBlock), examples(20)
    batches = PackedBatches(some, 8, lm.config.max_seq_len, None, seed=0)
    alone = padded([some[i] for row in batches.members(0) for i in row])
    assert_close(rb.Trainer(lm).gradients(*batches(0)), rb.Trainer(lm).gradients(*alone))


def test_dropout_does_not_depend_on_the_split_of_rows_that_hold_two_sequences():
    def loss(model, inputs, targets):
        return mean_loss(model, inputs.reshape(-1, 16), targets.reshape(-1, 16)).reshape(-1, 2).sum(axis=1)

    lm, pairs = lively(replace(DENSE, dropout=0.2)), [x.reshape(3, 2, 16) for x in batch(0, 6)]
    assert_close(*(rb.Trainer(lm, loss=loss, micro_batch_size=n).gradients(*pairs) for n in (1, 3)))


def test_an_own_projection_whose_backward_reads_its_result_and_a_block_without_a_branch():
    class Squashed(nn.Module):
        def __init__(self, dense):
            self.dense, self.factor = dense, nn.Parameter((), mean=1.0)

        def __call__(self, x):
            return self.finish(ops.tanh(self.dense(x) * self.factor))

    def gradients(finish, **options):
        class Own(Block):
            def __init__(self, config, layer):
                super().__init__(config, layer)
                self.attention.qkv = Squashed(self.attention.qkv)
                self.attention.qkv.finish = finish

            def __call__(self, *arguments):
                residual, branch = super().__call__(*arguments)
                return residual + branch, None

        return rb.Trainer(lively(block=Own), **options).gradients(*batch(0))

    assert_close(gradients(lambda y: y, recompute=1), gradients(lambda y: y * 1))


def test_a_network_takes_a_loss():
    (x, y), net = blobs(), rb.Network([5, 8, 3])
    trainer = rb.Trainer(net, rb.Adam(0.05), loss=lambda net, x, y: ops.cross_entropy(net.predict(x), y))
    for _ in range(40):
        trainer.step(x, y)
    assert (net.predict(x).argmax(axis=1) == y).mean() > 0.95


@pytest.mark.parametrize(
    ("loss", "arrays", "message"),
    [
        (lambda m, x, y: mean_loss(m, x, y).mean(), batch(0), "one value a row"),
        (lambda m, x, y: x.sum(axis=1), batch(0), "ndarray"),
        (lambda m, x, y: mean_loss(m, x, y).detach(), batch(0), "does not depend"),
        (lambda m, x, y: mean_loss(m, x + 61, y), batch(0), r"inputs\[0, 0\] is"),
        (lambda m, x, y: mean_loss(m, x, y[:, 1:]), batch(0), "same shape"),
        (mean_loss, (batch(0)[0], batch(0, 3)[1]), "same number of rows"),
        (mean_loss, (batch(0)[0], ["a", "b"]), "Array 1"),
    ],
)
def test_mistakes_are_named_and_change_nothing(loss, arrays, message):
    lm = lively()
    before = lm.state_dict()
    with pytest.raises(ValueError, match=message):
        rb.Trainer(lm, loss=loss).step(*arrays)
    np.testing.assert_equal(lm.state_dict(), before)
    assert type(lm.logits([[1]])) is np.ndarray


@dataclass(frozen=True)
class OwnAdamW(rb.Optimizer):
    lr: float = 1e-3
    weight_decay: float = 0.1

    def moments(self, orthogonalised):
        return "mean", "square"

    def direction(self, xp, gradient, updates, mean, square):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.95 * square + 0.05 * gradient * gradient
        return mean / (1 - 0.9**updates) / (xp.sqrt(square / (1 - 0.95**updates)) + 1e-8), mean, square


def test_an_optimizer_of_ones_own():
    trainers = [rb.Trainer(lively(), optimizer) for optimizer in (OwnAdamW(), rb.AdamW())]
    for trainer in trainers:
        for step in range(4):
            trainer.step(*batch(step))
    assert_close(*(trainer.model.state_dict() for trainer in trainers), 1e-5)
    assert_close(*(dict(trainer.state()) for trainer in trainers))

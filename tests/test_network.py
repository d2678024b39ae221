import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import rustingbrain as rb
from rustingbrain.training import metrics
from tests.toys import blobs


def flat(net):
    return np.concatenate([value.ravel() for value in net.state_dict().values()])


def fitted(sizes=(5, 8, 3), data=None, net_options=None, **options):
    net = rb.Network(sizes, **{"output": "softmax", "backend": "cpu"} | (net_options or {}))
    net.fit(*(data or blobs()), **{"epochs": 3, "progress": False} | options)
    return net


def test_the_textbook_step():
    net = rb.Network([1, 1, 1], activation="relu")
    names = list(net.state_dict())
    assert names == ["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias"]
    net.load_state_dict(dict(zip(names, [[[0.5]], [0.1], [[-0.3]], [0.2]], strict=True)))
    trace = net.trace([[2]], [[1]])
    first, second = trace.layers
    assert (net.predict([[2]]).item(), trace.loss) == pytest.approx((-0.13, 1.2769), abs=1e-6)
    assert [first.z.item(), first.activation.item(), first.delta.item(), second.delta.item()] == pytest.approx(
        [1.1, 1.1, 0.678, -2.26]
    )
    gradients = [array.item() for layer in trace.layers for array in (layer.weight_gradient, layer.bias_gradient)]
    assert gradients == pytest.approx([1.356, 0.678, -2.486, -2.26], abs=1e-6)
    net.fit([[2]], [[1]], epochs=1, optimizer=rb.SGD(lr=0.1), progress=False)
    assert flat(net) == pytest.approx([0.3644, 0.0322, -0.0514, 0.4260], abs=1e-6)
    assert net.evaluate([[2]], [[1]])["loss"] == pytest.approx(0.3759, abs=5e-5)


@pytest.mark.parametrize(
    ("output", "loss"),
    [
        *((output, "mse") for output in ("linear", "relu", "sigmoid", "tanh", "softmax", "swish")),
        *((output, "binary_cross_entropy") for output in ("sigmoid", "linear")),
        *((output, "cross_entropy") for output in ("softmax", "linear")),
    ],
)
def test_every_allowed_pairing_has_its_true_gradient(output, loss):
    rng = np.random.default_rng(0)
    net = rb.Network([4, 6, 5, 5, 3], ["swish", "softmax", "tanh"], output, loss=loss, precision="float64")
    x, y, weights = rng.normal(size=(7, 4)), rng.dirichlet(np.ones(3), 7), net.state_dict()
    gradient, direction, ends = net.trace(x, y).layers[0].weight_gradient, rng.normal(size=(6, 4)), []
    for step in (1e-6, -1e-6):
        net.load_state_dict(weights | {"layers.0.weight": weights["layers.0.weight"] + step * direction})
        ends.append(net.evaluate(x, y)["loss"])
    assert (ends[0] - ends[1]) / 2e-6 == pytest.approx((gradient * direction).sum(), rel=1e-5)


@pytest.mark.parametrize(("output", "n", "y", "loss"), [("sigmoid", 1, [0], 1e4), ("softmax", 2, [1], 2e4)])
def test_losses_stay_exact_for_huge_logits(output, n, y, loss):
    net = rb.Network([1, n], output=output)
    net.load_state_dict({"layers.0.weight": [[1e4], [-1e4]][:n], "layers.0.bias": [0] * n})
    assert net.evaluate([[1]], y)["loss"] == loss
    assert np.isfinite(net.predict([[1], [-1]])).all()


def test_initialisation_suits_the_activation():
    weights = rb.Network([400, 200, 100], activation="relu", backend="numpy").state_dict()
    assert [weights[f"layers.{i}.weight"].var() for i in (0, 1)] == pytest.approx([2 / 400, 2 / 300], rel=0.05)


def test_equivalent_targets_train_alike():
    x, y = blobs()
    for same in (y[:, None], np.eye(3)[y], y.astype(float).tolist()):
        np.testing.assert_array_equal(flat(fitted(data=(x, same))), flat(fitted()))
    regressions = [flat(fitted((5, 4, 1), (x, each), {"output": "linear"})) for each in (x[:, 0], x[:, :1])]
    np.testing.assert_array_equal(*regressions)


@pytest.mark.parametrize("sizes", [(5, 8, 3), (5, 200, 200, 3)], ids=["tiny", "compiled"])
@pytest.mark.parametrize("optimizer", [rb.SGD(0.02, momentum=0.9), rb.Adam(), rb.AdamW()], ids=repr)
def test_cpu_trains_as_the_portable_kernels_do(sizes, optimizer):
    cpu, portable = (
        fitted(
            sizes, None, {"backend": backend, "dropout": 0.1, "activation": "swish"}, optimizer=optimizer, batch_size=40
        )
        for backend in ("cpu", "numpy")
    )
    np.testing.assert_allclose(cpu.history.losses, portable.history.losses, atol=1e-5)
    np.testing.assert_allclose(flat(cpu), flat(portable), atol=1e-4)


def test_fit_is_the_trainer_over_batches_with_a_short_last_one():
    (x, y), net = blobs(), rb.Network([5, 8, 3], output="softmax")
    trainer = rb.Trainer(net, rb.Adam(), clip_norm=None)
    for start in range(0, len(x), 64):
        trainer.step(np.asfortranarray(x[start : start + 64]), y[start : start + 64])
    np.testing.assert_allclose(flat(fitted(epochs=1, batch_size=64, shuffle=False)), flat(net), atol=1e-6)


def test_weights_act_as_repeated_rows():
    (x, y), options = blobs(), dict(batch_size=1000, optimizer=rb.SGD(0.1))
    repeats = np.arange(len(x)) % 4
    wanted = flat(fitted(data=(x.repeat(repeats, 0), y.repeat(repeats)), **options))
    np.testing.assert_allclose(flat(fitted(sample_weight=repeats, **options)), wanted, atol=1e-6)
    by_class = flat(fitted(class_weight={0: 3}, **options))
    np.testing.assert_allclose(by_class, flat(fitted(sample_weight=np.where(y == 0, 3, 1), **options)), atol=1e-6)
    twice = np.concatenate([np.arange(len(x)), np.flatnonzero(y == 0)])
    balanced = flat(fitted(data=(x[twice], y[twice]), class_weight="balanced", **options))
    np.testing.assert_allclose(balanced, flat(fitted(**options)), atol=1e-6)


def test_a_sorted_file_is_shuffled_and_validated_on_every_class():
    x, y = blobs()
    net = fitted(data=(x[y.argsort()], np.sort(y)), epochs=40, validation=0.3, optimizer=rb.Adam(0.01))
    assert net.history.val_losses[-1] < 0.1 and net.history.advice == []
    assert not np.array_equal(flat(fitted(net_options={"seed": 1})), flat(fitted()))


def test_a_callback_can_stop_training_and_progress_goes_to_standard_error(capsys):
    net = fitted(epochs=50, callbacks=[lambda history: np.int64(history.epochs) == 4], progress=True, validation=0.2)
    assert net.history.epochs == 4
    printed = capsys.readouterr()
    assert printed.out == "" and "epoch 4  loss" in printed.err and "val" in printed.err


def test_divergence_and_dead_units_are_named():
    x, _ = blobs()
    with pytest.warns(RuntimeWarning, match="learning rate 50 is too high"):
        net = fitted(
            (5, 8, 1), (x, x[:, 0]), {"output": "linear", "activation": "linear"}, optimizer=rb.SGD(50), epochs=99
        )
    assert net.history.diverged and net.history.epochs < 99
    net = rb.Network([5, 8, 3], output="softmax")
    net.load_state_dict(net.state_dict() | {"layers.0.bias": [-99] * 7 + [99]})
    assert "7 of the 8 units in layer 1" in net.fit(*blobs(), 1, optimizer=rb.SGD(0), progress=False).advice[0]


def test_advice_weighs_rows_as_training_did():
    x = blobs()[0]
    outlier = np.arange(len(x)) < 4
    data, weights = (x, np.where(outlier, 300, x[:, 0])), np.where(outlier, 1e-9, 1)
    net = fitted((5, 1), data, {"output": "linear"}, sample_weight=weights, epochs=60, optimizer=rb.Adam(0.03))
    assert net.history.advice == []


def test_split_is_stratified_seeded_and_complete():
    y = np.repeat(["a", "b", "c", "rare"], [600, 300, 99, 1])
    parts = rb.split(y, validation=0.1, test=0.2, seed=3)
    assert sorted(np.concatenate(parts)) == list(range(1000))
    counts = [[int((y[rows] == label).sum()) for label in ("a", "b", "c", "rare")] for rows in parts]
    assert counts == [[420, 210, 69, 1], [60, 30, 10, 0], [120, 60, 20, 0]]
    np.testing.assert_equal(parts, rb.split(y, 0.1, 0.2, seed=3))
    assert set(parts.test) != set(rb.split(y, 0.1, 0.2, seed=4).test)
    assert [len(rows) for rows in rb.split(np.arange(100.0), 0, 0.25, stratify=False)] == [75, 0, 25]


def test_metrics_agree_with_scikit_learns():
    from sklearn import metrics as theirs

    rng = np.random.default_rng(0)
    for n, average in ((2, "binary"), (4, "macro")):
        actual, predicted = rng.integers(n, size=(2, 90))
        ours = metrics.classification(actual, predicted, n, binary=n == 2)
        wanted = theirs.precision_recall_fscore_support(actual, predicted, average=average)[:3]
        assert (ours["precision"], ours["recall"], ours["f1"]) == pytest.approx(wanted)
        assert ours["accuracy"] == theirs.accuracy_score(actual, predicted)
        assert ours["confusion_matrix"] == theirs.confusion_matrix(actual, predicted).tolist()
    pair = rng.normal(size=(2, 30, 2))
    wanted = theirs.mean_absolute_error(*pair), theirs.mean_squared_error(*pair) ** 0.5, theirs.r2_score(*pair)
    assert tuple(metrics.regression(*pair).values()) == pytest.approx(wanted)
    assert metrics.multilabel(*pair > 0)["f1"] == pytest.approx(theirs.f1_score(*pair > 0, average="macro"))


def test_evaluate_picks_metrics_by_the_task():
    x, y = blobs()
    assert fitted(epochs=30, optimizer=rb.Adam(0.01)).evaluate(x, y)["accuracy"] > 0.95
    assert (
        fitted((5, 1), (x, y == 0), {"output": "sigmoid"}, epochs=60, optimizer=rb.Adam(0.03)).evaluate(x, y == 0)["f1"]
        > 0.95
    )
    assert (
        fitted((5, 2), (x, x[:, :2]), {"output": "linear"}, epochs=99, optimizer=rb.Adam(0.03)).evaluate(x, x[:, :2])[
            "r2"
        ]
        > 0.99
    )


def test_save_load_copy_and_summary(tmp_path):
    net, x = (
        fitted((5, 8, 4, 3), net_options={"activation": ["tanh", "swish"], "dropout": 0.2}, validation=0.2),
        blobs()[0],
    )
    net.save(tmp_path / "net")
    for twin in (rb.load(tmp_path / "net"), copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert (twin.config, twin.history.val_losses) == (net.config, net.history.val_losses)
        np.testing.assert_array_equal(twin.predict(x), net.predict(x))
    assert "swish" in net.summary() and "99 parameters" in net.summary()


def test_predict_takes_any_number_of_rows():
    net, x = fitted(), np.random.default_rng(0).normal(size=(5000, 5))
    np.testing.assert_allclose(net.predict(x)[-1:], net.predict(x[-1]), atol=1e-6)
    assert net.predict(x[:0]).shape == (0, 3)


def test_a_tiny_network_compiles_nothing():
    script = "import sys; from examples.xor import train; train('tanh'); print('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.endswith("False\n")


X, Y = np.ones((4, 5)), [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X[:, :4], Y, {}, r"shape \(4, 4\), but the network takes \[rows, 5\]"),
        (X, Y[:3], {}, "x has 4 rows, but y has 3"),
        (X, np.ones((4, 2)), {}, r"gives \[rows, 3\]"),
        (X * [1, 1, np.nan, 1, 1], Y, {}, r"x\[0, 2\] is NaN"),
        (np.append(np.ones(9999), -np.inf).reshape(-1, 5), [0, 1] * 1000, {}, r"x\[1999, 4\] is infinite"),
        (X * 1e300, Y, {}, "too large for float32"),
        (X, [0, 1, np.inf, 0], {}, r"y\[2\] is infinite"),
        (X, [0, 1, 3, 0], {}, r"y\[2\] is 3.0, but class indices .* 0 to 2"),
        (X, [0, 1, 1.5, 0], {}, "whole numbers"),
        (X, np.ones((4, 3)), {}, "sum to 1"),
        (X, ["a", "b", "a", "b"], {}, "y must be an array of numbers"),
        (X, [1, 1, 1, 1], {}, "single class"),
        (X[:0], [], {}, "no rows"),
        (X, Y, {"patience": 3}, "needs validation"),
        (X, Y, {"sample_weight": [1, 1, -1, 1]}, "negative"),
        (X, Y, {"class_weight": {7: 1}}, "0 to 2"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(x, y, options, message):
    net = rb.Network([5, 8, 3], output="softmax")
    before = flat(net)
    with pytest.raises(ValueError, match=message):
        net.fit(x, y, **options)
    np.testing.assert_array_equal(flat(net), before)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([4], {}, "sizes must list"),
        ([4, 0, 1], {}, "at least 1"),
        ([4, 3, 1], {"activation": "gelu"}, "relu, sigmoid"),
        ([4, 3, 1], {"activation": ["relu", "relu"]}, "2 names for 1 hidden"),
        ([4, 1], {"output": "softmax"}, "always 1"),
        ([4, 2], {"output": "sigmoid", "loss": "cross_entropy"}, "needs output='softmax'"),
    ],
)
def test_impossible_networks_are_refused(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        rb.Network(sizes, **options)


@pytest.mark.parametrize("names", [list("abcde"), range(5)])
def test_columns_are_matched_by_name(names, tmp_path):
    x = pd.DataFrame(blobs()[0], columns=names)
    y = pd.DataFrame({"sum": x.sum(axis=1), "max": x.max(axis=1)})
    other_x, other_y = x.iloc[:, [1, 2, 3, 4, 0]], y.iloc[:, ::-1]
    net = fitted((5, 8, 2), (x, y), {"output": "linear"}, validation=(other_x, other_y))
    expected, scores = net.predict(x.to_numpy()), net.evaluate(x.to_numpy(), y.to_numpy())
    assert net.history.val_losses[-1] == pytest.approx(scores["loss"])
    net.save(tmp_path)
    for same in (net, rb.load(tmp_path, "cpu"), pickle.loads(pickle.dumps(net))):
        for table in (other_x, pa.table(other_x.rename(columns=str)), pd.DataFrame(x.to_numpy())):
            np.testing.assert_array_equal(same.predict(table), expected)
        np.testing.assert_allclose(same.predict(other_x.iloc[3]), expected[3:4], atol=1e-5)
        assert same.evaluate(other_x, other_y) == scores
    with pytest.raises(ValueError, match=f"lacks .'{names[4]}'"):
        net.predict(x.rename(columns={names[4]: "new"}))
    twin = copy.deepcopy(net)
    net.fit(x, y, 1, progress=False)
    twin.fit(other_x, other_y, 1, progress=False)
    np.testing.assert_array_equal(flat(net), flat(twin))

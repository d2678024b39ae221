import numpy as np
import pytest

import rustingbrain as rb
from tests.toys import DENSE, blobs


@pytest.fixture
def classifier():
    x, y = blobs()
    net = rb.Network([2, 4, 3], output="softmax")
    net.fit(x[:, :2], y, 5, validation=0.2, progress=False)
    return net, x[:, :2], y


def test_the_neurons_parts_add_up_to_the_curve():
    net = rb.Network([1, 3, 1], activation="swish")
    curve, *parts = rb.plots.fitted_curve(net, [-1, 2], [0, 1]).axes[0].lines
    np.testing.assert_allclose(curve.get_ydata(), net.predict(curve.get_xdata()).ravel(), atol=1e-6)
    np.testing.assert_allclose(sum(part.get_ydata() for part in parts), curve.get_ydata(), atol=1e-6)


def test_the_loss_surface_draws_the_path_and_leaves_the_network_alone():
    net, path = rb.Network([1, 1]), []
    net.fit(
        [0, 1], [1, 3], 3, optimizer=rb.SGD(0.1), callbacks=[lambda _: path.append(net.state_dict())], progress=False
    )
    drawn = rb.plots.loss_surface(net, [0, 1], [1, 3], path).axes[0].lines[0].get_xydata()
    np.testing.assert_array_equal(drawn, [[value.item() for value in state.values()] for state in path])
    np.testing.assert_equal(net.state_dict(), path[-1])


def test_labels_stay_text(classifier, tmp_path):
    labels = [r"$\broken{$", "_under", "c"]
    figure = rb.plots.confusion_matrix([[1, 2, 3], [4, 5, 6], [7, 8, 9]], labels)
    assert [(text.get_position(), text.get_text()) for text in figure.axes[0].texts][1] == ((1, 0), "2")
    figure.savefig(tmp_path / "a.png")
    figure = rb.plots.decision_boundary(*classifier, labels)
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == labels
    figure.savefig(tmp_path / "b.png")


def test_a_language_models_losses_are_drawn_by_step(corpus):
    history = rb.TransformerLm(DENSE, "numpy").fit(corpus, 20, progress=False)
    assert list(rb.plots.losses(history).axes[0].lines[1].get_xdata()) == list(range(2, 21, 2))


def test_the_overview_has_what_suits_the_model(classifier):
    net, x, y = classifier
    titles = [ax.get_title() for ax in rb.plots.overview(net, (x, y)).axes]
    assert titles == ["Loss", "Decision boundary", "As hidden layer 1 sees the data", "Confusion matrix"]


def test_the_command(classifier, run, tmp_path):
    net, x, y = classifier
    net.save("net")
    np.savez("data.npz", x=x, y=y)
    run("plot", "net")
    run("plot", "net", "--data", "data.npz", "--kind", "surface", "--out", "surface.svg")
    assert (tmp_path / "net/plot.png").exists() and "Loss surface" in (tmp_path / "surface.svg").read_text()
    assert "one input" in run("plot", "net", "--data", "data.npz", "--kind", "curve", code=1).err
    assert "savez" in run("plot", "net", "--data", "surface.svg", code=1).err
    assert "not a language model" in run("generate", "net", "a", code=1).err


def test_a_table_models_pictures_have_its_labels(run, tmp_path):
    rows = [f"{a:.2f},{b:.2f},{['ant', 'bee', 'cat'][label]}" for (a, b, *_), label in zip(*blobs(), strict=True)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,kind", *rows, "1.5,1.5,"]))
    model = rb.fit_table("t.csv", "kind", "model", epochs=5, progress=False)
    x, y = model.arrays("t.csv")
    assert model.network.evaluate(x, y)["confusion_matrix"] == model.evaluate("t.csv")["confusion_matrix"]
    assert [ax.get_title() for ax in rb.plots.overview(rb.load("model")).axes] == ["Loss", "Confusion matrix"]
    run("plot", "model", "--data", "t.csv", "--kind", "boundary", "--out", "b.svg")
    assert "bee" in (tmp_path / "b.svg").read_text()
    curve = rb.plots.overview(rb.fit_table("t.csv", "b", drop=["kind"], epochs=2, progress=False), "t.csv", ["curve"])
    cells = [float(row.split(",")[0]) for row in rows]
    assert curve.axes[0].lines[0].get_xdata()[[0, -1]] == pytest.approx([min(cells), max(cells)], rel=0.1)

"""Each example runs, draws its picture, and shows what the tutorial says it does."""

import importlib
from pathlib import Path

import pytest

from examples import circles, line, overfitting, plateau, vanishing, xor

NAMES = sorted(path.stem for path in Path(xor.__file__).parent.glob("*.py"))


@pytest.mark.filterwarnings("ignore:Diverged")
@pytest.mark.parametrize("name", NAMES)
def test_it_draws_its_picture(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    importlib.import_module(f"examples.{name}").main()
    assert (tmp_path / f"{name}.png").stat().st_size > 10_000


def test_line():
    assert line.descend(0.02)[1].losses[-1] > 1
    assert line.descend(0.4)[0].predict([0, 1]).ravel() == pytest.approx([1, 3], abs=0.01)
    with pytest.warns(RuntimeWarning, match="learning rate 0.7"):
        assert line.descend(0.7)[1].diverged


def test_xor():
    assert xor.train("tanh").predict(xor.X).ravel() == pytest.approx(xor.Y, abs=0.02)
    linear = xor.train("linear")
    assert linear.predict(xor.X).ravel() == pytest.approx([0.5] * 4, abs=0.02)
    assert "straight line" in linear.history.advice[0]


def test_plateau():
    assert plateau.fits(plateau.train("relu")) and plateau.fits(plateau.train("swish"))
    assert sum(plateau.fits(plateau.train("relu", seed)) for seed in range(10)) < 5


def test_circles():
    x, y = circles.X, circles.Y
    accuracies = [
        circles.train(sizes, each).evaluate(each, y)["accuracy"]
        for sizes, each in [([2, 1], x), ([2, 1], x**2), ([2, 8, 2, 1], x)]
    ]
    assert accuracies[0] < 0.7 and accuracies[1:] == [1, 1]


def test_vanishing():
    (sizes, sigmoid), (_, relu) = vanishing.train("sigmoid"), vanishing.train("relu")
    assert sizes[0] < 1e-4 * sizes[-1] and sigmoid.advice[0].startswith("Vanishing")
    assert relu.losses[-1] < 0.3 < sigmoid.losses[-1] and not relu.advice


def test_overfitting():
    overfitted, stopped = overfitting.train(None), overfitting.train(50)
    assert overfitted.history.advice[0].startswith("Overfitting") and not stopped.history.advice
    loss = stopped.evaluate(overfitting.X_NEW, overfitting.Y_NEW)["loss"]
    assert loss == pytest.approx(min(stopped.history.val_losses))
    assert loss < 0.85 * overfitted.history.val_losses[-1]

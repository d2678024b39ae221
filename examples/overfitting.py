"""A large network learns the noise in 20 points. Early stopping keeps the weights from before it does."""

import numpy as np

import rustingbrain as rb

rng = np.random.default_rng(0)
X, X_NEW = rng.uniform(-3, 3, 20), rng.uniform(-3, 3, 200)
Y, Y_NEW = (np.sin(x) + rng.normal(0, 0.35, len(x)) for x in (X, X_NEW))


def train(patience):
    net = rb.Network([1, 64, 64, 1])
    options = dict(optimizer=rb.Adam(lr=0.003), validation=(X_NEW, Y_NEW), patience=patience, progress=False)
    history = net.fit(X, Y, epochs=3000, **options)
    print(f"{history.epochs} epochs: validation loss {net.evaluate(X_NEW, Y_NEW)['loss']:.3f}", *history.advice)
    return net


def main():
    losses, curves = rb.plots.panels(2)
    overfitted, stopped, grid = train(patience=None), train(patience=50), np.linspace(-3, 3, 300)
    rb.plots.losses(overfitted.history, ax=losses)
    losses.set_xscale("log")
    curves.scatter(X, Y, color="0.5", label="training data")
    curves.plot(grid, overfitted.predict(grid), color="C3", label="3,000 epochs")
    curves.plot(grid, stopped.predict(grid), color="C2", label="stopped early")
    curves.set(title="Fitted curves", xlabel="x", ylabel="y")
    curves.legend(frameon=False)
    curves.figure.savefig("overfitting.png")


if __name__ == "__main__":
    main()

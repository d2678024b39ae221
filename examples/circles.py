"""Concentric circles, made separable by squaring the inputs by hand, and by a hidden layer that finds its own way."""

import numpy as np

import rustingbrain as rb

rng = np.random.default_rng(0)
Y = np.arange(400) % 2
angle, radius = rng.uniform(0, 2 * np.pi, 400), 0.5 + Y + rng.normal(0, 0.1, 400)
X = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)


def train(sizes, x):
    net = rb.Network(sizes, activation="tanh", output="sigmoid")
    net.fit(x, Y, epochs=100, optimizer=rb.Adam(lr=0.03), progress=False)
    print(f"{sizes}: accuracy {net.evaluate(x, Y)['accuracy']:.2f}")
    return net


def main():
    plain, squared, hidden, view = rb.plots.panels(4, columns=2)
    rb.plots.decision_boundary(train([2, 1], X), X, Y, ax=plain)
    rb.plots.decision_boundary(train([2, 1], X**2), X**2, Y, ax=squared)
    rb.plots.decision_boundary(net := train([2, 8, 2, 1], X), X, Y, ax=hidden)
    rb.plots.hidden_view(net, X, Y, ax=view)
    plain.set(title="no hidden layer", xlabel="x", ylabel="y")
    squared.set(title="no hidden layer: x² + y² is a line", xlabel="x²", ylabel="y²")
    hidden.set(title="hidden layers", xlabel="x", ylabel="y")
    view.figure.savefig("circles.png")


if __name__ == "__main__":
    main()

"""Each sigmoid layer shrinks the gradient at least fourfold on its way back, so the first layers hardly learn."""

import numpy as np

import rustingbrain as rb

X = np.random.default_rng(0).normal(size=(256, 2))
Y = X[:, 0] * X[:, 1] > 0


def train(activation):
    """The size of each layer's weight gradient at the start, and how training then went."""
    net = rb.Network([2, *[16] * 9, 1], activation=activation, output="sigmoid")
    sizes = [np.linalg.norm(layer.weight_gradient) for layer in net.trace(X, Y).layers]
    history = net.fit(X, Y, epochs=60, optimizer=rb.SGD(lr=0.03), progress=False)
    print(activation, *history.advice, sep="\n  ")
    return sizes, history


def main():
    gradients, losses = rb.plots.panels(2)
    for activation in ("sigmoid", "relu"):
        sizes, history = train(activation)
        gradients.semilogy(range(1, 11), sizes, "o-", label=activation)
        rb.plots.losses(history, ax=losses)
    gradients.set(title="Size of the weight gradient", xlabel="layer")
    gradients.legend(frameon=False)
    gradients.figure.savefig("vanishing.png")


if __name__ == "__main__":
    main()

"""A line fitted by gradient descent, at a small, a good and a diverging learning rate."""

import numpy as np

import rustingbrain as rb

X = np.linspace(-1, 2, 30)
Y = 2 * X + 1


def descend(lr):
    net = rb.Network([1, 1])
    net.load_state_dict({"layers.0.weight": [[-1.0]], "layers.0.bias": [2.5]})
    path = [net.state_dict()]
    record = [lambda history: path.append(net.state_dict())]
    history = net.fit(X, Y, epochs=15, batch_size=len(X), optimizer=rb.SGD(lr), callbacks=record, progress=False)
    return net, history, path


def main():
    axes = rb.plots.panels(3)
    for ax, lr in zip(axes, (0.02, 0.4, 0.7), strict=True):
        net, history, path = descend(lr)
        print(f"lr {lr}: loss {history.losses[0]:.3g} to {history.losses[-1]:.3g}")
        rb.plots.loss_surface(net, X, Y, path, ax=ax)
        ax.set(title=f"learning rate {lr}", xlabel="slope", ylabel="intercept")
    axes[0].figure.savefig("line.png")


if __name__ == "__main__":
    main()

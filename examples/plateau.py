"""A curve that is flat, rises and levels off, from two neurons: one starts the rise and the other cancels it."""

import numpy as np

import rustingbrain as rb

X = np.linspace(0, 10, 41)
Y = np.clip((X - 3) / 4, 0, 1)

# Both neurons start out bending inside the data, at x = 2 and x = 8.
START = {
    "layers.0.weight": [[1.0], [1.0]],
    "layers.0.bias": [-2.0, -8.0],
    "layers.1.weight": [[0.1, -0.1]],
    "layers.1.bias": [0.0],
}


def train(activation, seed=None):
    """From START, or with a seed from random weights."""
    net = rb.Network([1, 2, 1], activation=activation, seed=seed or 0)
    if seed is None:
        net.load_state_dict(START)
    net.fit(X, Y, epochs=1500, batch_size=len(X), optimizer=rb.Adam(lr=0.01), progress=False)
    return net


def fits(net):
    return net.evaluate(X, Y)["rmse"] < 0.03


def main():
    random_starts = [train("relu", seed) for seed in range(10)]
    print(f"{sum(map(fits, random_starts))} of 10 random starts fit")
    failed = next(net for net in random_starts if not fits(net))
    nets = {"two ReLU neurons": train("relu"), "two Swish neurons": train("swish"), "ReLU from a random start": failed}
    for ax, (title, net) in zip(rb.plots.panels(3), nets.items(), strict=True):
        print(f"{title}: RMSE {net.evaluate(X, Y)['rmse']:.3f}")
        figure = rb.plots.fitted_curve(net, X, Y, ax=ax)
        ax.set_title(title)
    figure.savefig("plateau.png")


if __name__ == "__main__":
    main()

"""XOR, and why linear layers alone cannot learn it: stacked, they are still one straight line."""

import rustingbrain as rb

X = [[0, 0], [0, 1], [1, 0], [1, 1]]
Y = [0, 1, 1, 0]


def train(activation):
    net = rb.Network([2, 8, 1], activation=activation, output="sigmoid")
    history = net.fit(X, Y, epochs=300, optimizer=rb.Adam(lr=0.05), progress=False)
    print(activation, net.predict(X).ravel().round(2), *history.advice)
    return net


def main():
    linear, bent, view = rb.plots.panels(3)
    rb.plots.decision_boundary(train("linear"), X, Y, ax=linear)
    rb.plots.decision_boundary(net := train("tanh"), X, Y, ax=bent)
    rb.plots.hidden_view(net, X, Y, ax=view)
    linear.set_title("linear hidden layer")
    bent.set_title("tanh hidden layer")
    view.figure.savefig("xor.png")


if __name__ == "__main__":
    main()

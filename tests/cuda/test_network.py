import numpy as np
import pytest

import rustingbrain as rb
from tests.toys import blobs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NETS = {
    "softmax": dict(sizes=[5, 12, 7, 3], activation=["relu", "swish"], output="softmax", dropout=0.1),
    "sigmoid": dict(sizes=[5, 9, 3], activation="tanh", output="sigmoid"),
    "mse": dict(sizes=[5, 9, 3], activation="sigmoid", output="softmax", loss="mse"),
}


@pytest.mark.parametrize("name", ["cuda", "cupy"])
@pytest.mark.parametrize("kind", NETS)
def test_losses_and_weights_agree_with_the_cpu(card, name, kind):
    x, y = blobs()
    nets = [rb.Network(**NETS[kind], backend=backend) for backend in (card(name), "cpu")]
    options = dict(validation=0.2, patience=2, class_weight={0: 2}, progress=False)
    found, wanted = (net.fit(x, y, 3, 50, rb.Adam(0.01), **options) for net in nets)
    np.testing.assert_allclose(found.losses + found.val_losses, wanted.losses + wanted.val_losses, atol=1e-5)
    for key, value in nets[0].state_dict().items():
        np.testing.assert_allclose(value, nets[1].state_dict()[key], atol=1e-4)
    np.testing.assert_allclose(*(net.predict(x) for net in nets), atol=1e-4)


def test_the_data_stays_on_the_card_and_steps_replay(simulate):
    backend, seen = simulate(), []
    net = rb.Network(**NETS["softmax"], backend=backend, precision="bfloat16")
    net.fit(*blobs(), 3, 40, callbacks=[lambda _: seen.append(backend.gpu.counts.copy())], progress=False)
    last_epoch = seen[2] - seen[1]
    assert (last_epoch["replay"], last_epoch["H2D"]) == (4, 4)  # only row numbers go up, once a step
    assert net.history.losses[-1] < net.history.losses[0]

"""A step launches and moves little more than it must."""

from dataclasses import replace

import pytest

pytest.importorskip("triton")
pytest.importorskip("cupy")

from .traffic import MODEL, counted, fewest


def test_a_step_has_no_pass_of_its_own_for_casts_zeroing_or_additions():
    config = replace(MODEL, n_layers=2, vocab_size=4096)
    found, least = counted(config, 4, 256), fewest(config, 4, 256)
    assert found.keys() == least.keys()
    spare = {kind: found[kind][0] - least[kind][0] for kind in found if found[kind][0] != least[kind][0]}
    assert spare == {"rope": 2 * config.n_layers, "attention": config.n_layers, "clipping": 1}
    for kind in ("rms_norm", "swiglu", "cross_entropy", "clipping"):
        assert found[kind][1] == pytest.approx(least[kind][1], rel=0.01), kind
    assert sum(moved for _, moved in found.values()) < 1.2 * sum(moved for _, moved in least.values())

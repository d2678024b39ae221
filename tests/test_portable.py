"""The portable kernels are the oracle for all others, so their backwards answer to finite differences."""

import numpy as np
import pytest

from rustingbrain.backends import get_backend
from rustingbrain.backends.operands import FLOAT64
from rustingbrain.diagnostics.cases import CASES
from rustingbrain.diagnostics.parity import compare, relative_error
from rustingbrain.diagnostics.rig import Rig

STEP = 1e-6


def run(case, nudges=None):
    rig = Rig(get_backend("numpy"), FLOAT64, nudges)
    return rig.finish(case.run(rig)), rig.gradients


@pytest.mark.parametrize("case", [case for case in CASES if case.differentiable], ids=lambda case: case.name)
def test_backward_matches_finite_differences(case):
    rng = np.random.default_rng(1)
    gradients = run(case)[1]
    assert gradients
    for name, gradient in gradients.items():
        for _ in range(2):
            direction = rng.standard_normal(gradient.shape)
            slope = (run(case, {name: STEP * direction})[0] - run(case, {name: -STEP * direction})[0]) / (2 * STEP)
            assert abs(slope - (gradient * direction).sum()) <= 1e-6 * max(np.linalg.norm(gradient), 0.01), name


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_narrow_precisions_match_float64(case, precision):
    outcome = compare(case, get_backend("numpy"), precision)
    assert outcome.passed, outcome


@pytest.mark.parametrize("found", [np.array([np.nan, 1.0]), np.array([1.0, np.inf]), np.array([1.0])])
def test_nan_and_wrong_shapes_never_pass(found):
    assert relative_error(found, np.ones(2)) == np.inf

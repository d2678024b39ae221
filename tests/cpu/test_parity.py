import pytest

from rustingbrain.backends import choose_backend
from rustingbrain.diagnostics.cases import CASES
from rustingbrain.diagnostics.parity import compare


@pytest.mark.parametrize("tiny", [False, True], ids=["compiled", "tiny"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_cpu_matches_portable(case, precision, tiny):
    outcome = compare(case, choose_backend("cpu", tiny=tiny)[0], precision)
    assert outcome.passed, outcome

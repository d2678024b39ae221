import pytest

from rustingbrain.backends import get_backend
from rustingbrain.diagnostics.cases import CASES
from rustingbrain.diagnostics.parity import compare


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_cpu_matches_portable(case, precision):
    outcome = compare(case, get_backend("cpu"), precision)
    assert outcome.passed, outcome

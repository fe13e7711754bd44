import pytest

from bench.architectures import ARCHITECTURES
from bench.ledger.recorded import current, record, recorded, regressions


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_counts(architecture, pytestconfig):
    figures = current(architecture)
    if pytestconfig.getoption("record_counts"):
        record(architecture, figures)
    if worse := regressions(figures, recorded()[architecture]):
        pytest.fail("\n".join([*worse, "If that is meant, run `pytest bench/ -k counts --record-counts`."]), False)

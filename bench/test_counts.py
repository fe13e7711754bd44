import pytest

from bench.architectures import ARCHITECTURES, model_config
from bench.ledger.device import meta_device
from bench.ledger.model import meta_passes
from bench.ledger.passes import Sizes
from bench.ledger.recorded import current, record, recorded, regressions
from bench.workloads import Trees
from binac_fast.engine.budgets import activation_bytes
from binac_fast.model.families import describe


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_counts(architecture, pytestconfig):
    figures = current(architecture)
    if pytestconfig.getoption("record_counts"):
        record(architecture, figures)
    if worse := regressions(figures, recorded()[architecture]):
        pytest.fail("\n".join([*worse, "If that is meant, run `pytest bench/ -k counts --record-counts`."]), False)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_counts_of_memory_match_the_plan(architecture, backend):
    spec, sizes = describe(model_config(architecture)), Sizes(Trees(32, prompt=4, attempt=2, feedback=2, revision=128))
    with meta_device() as device:
        passes = meta_passes(spec, sizes, backend)
        peak = device.count(passes.update()).peak_bytes
    assert 0.85 < peak / (activation_bytes(spec, passes.decoder.runtime)[0] * sizes.update_tokens) <= 1

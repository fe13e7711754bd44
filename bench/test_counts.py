import pytest

from bench.architectures import ARCHITECTURES, architecture, model_config
from bench.ledger.device import meta_device
from bench.ledger.model import meta_passes
from bench.ledger.passes import Sizes
from bench.ledger.recorded import current, record, recorded, regressions
from bench.workloads import Trees
from binac_fast.model.families import ModelSpec


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_counts(model, pytestconfig):
    figures = current(model)
    if pytestconfig.getoption("record_counts"):
        record(model, figures)
    if worse := regressions(figures, recorded()[model]):
        pytest.fail("\n".join([*worse, "If that is meant, run `pytest bench/ -k counts --record-counts`."]), False)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("model", ARCHITECTURES)
def test_counts_of_memory_match_the_plan(model, backend):
    config, sizes = model_config(model), Sizes(Trees(32, prompt=4, attempt=2, feedback=2, revision=128))
    spec = architecture(config)
    with meta_device() as device:
        passes = meta_passes(spec, sizes, backend, config)
        peak = device.count(passes.update()).peak_bytes
    # The general decoder plans for transformers' own ops, since liger-kernel's, which save less, may fail their check.
    least = 0.85 if isinstance(spec, ModelSpec) or backend == "torch" else 0.6
    assert least < peak / (spec.activation_bytes(passes.decoder.runtime)[0] * sizes.update_tokens) <= 1

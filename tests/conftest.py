import functools
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import sim

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined. Only backend="triton" reaches the interpreter.
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

UNSERVED = "the simulated device cannot serve"

settings.register_profile("repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--sim", action="store_true", help="run on a simulated CUDA device")
    parser.addoption("--card", choices=sim.CARDS, default="h100", help="the GPU that --sim simulates")


def pytest_configure(config):
    config.addinivalue_line("markers", "sim: needs the simulated device; skipped without --sim")
    config.addinivalue_line("markers", "no_sim(reason): the simulated device cannot serve it; skipped there")
    config.addinivalue_line("markers", "large: takes long on the simulated device")
    if config.getoption("sim"):
        sim.install(sim.CARDS[config.getoption("card")])


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """A test on `triton_device` is a GPU test, which the interpreter runs where there is no GPU."""
    for item in items:
        if "triton_device" in item.fixturenames:
            item.add_marker(pytest.mark.gpu(interpreted=True))


def pytest_runtest_setup(item):
    if not torch.cuda.is_available() and not all(mark.kwargs.get("interpreted") for mark in item.iter_markers("gpu")):
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("sim") and not sim.device.installed:
        pytest.skip("needs --sim")
    if (mark := item.get_closest_marker("no_sim")) and sim.device.installed:
        pytest.skip(f"{UNSERVED} {mark.args[0]}")


def pytest_terminal_summary(terminalreporter):
    if sim.device.counts:
        terminalreporter.line(sim.device.summary())


@pytest.fixture(scope="session", autouse=True)
def examples_ignore_imports():
    """Hypothesis also draws the literals of whichever of our modules are imported, and has no setting against it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(providers, "_get_local_constants", providers.Constants)
        yield


@pytest.fixture(scope="session", autouse=True)
def forks_skip_the_imports():
    """A process has one fork server, and the last list set before it starts counts: this one, after collection."""
    modules = ["binac_fast.cli.doctor", "binac_fast.api", "tests.runs.test_resume", "tests.tiny", "torch._dynamo"]
    multiprocessing.set_forkserver_preload(modules)


@pytest.fixture(scope="session", autouse=True)
def state_stays_out_of_the_home(tmp_path_factory):
    """Training keeps a key of the user's there, and a card's timings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("BINAC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def everything_takes_equally_long_on_the_simulated_device():
    """The interpreter's times say nothing, so the tables' tiles hold."""
    with pytest.MonkeyPatch.context() as patch:
        if sim.device.installed:
            patch.setattr("binac_fast.engine.self_check.timing.seconds", lambda call: 1.0)
        yield


@pytest.fixture(autouse=True)
def no_tracing_on_the_simulated_device(monkeypatch):
    """torch's fake tensors do not know where a simulated one lies."""
    if sim.device.installed:
        for tracer in ("torch.compile", "torch.library.opcheck"):
            monkeypatch.setattr(tracer, lambda *_, name=tracer, **__: pytest.skip(f"{UNSERVED} {name}"))


@pytest.fixture(scope="session")
def triton_device():
    """Where backend="triton" runs: the GPU, or the CPU under the interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets that docs/tasks.md describes."""
    if "BINAC_TEST_DATA" not in os.environ:
        pytest.skip("BINAC_TEST_DATA is not set")
    return Path(os.environ["BINAC_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random model, by family."""
    from tests.tiny import save_model

    return functools.cache(lambda family="llama": save_model(tmp_path_factory.mktemp(family), family))

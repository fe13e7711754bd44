import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from bench.inputs import model_files
from bench.machine import describe_machine
from bench.tables import terminal_report
from bench.workloads import CPU, GPU, tiny

RECORDS = pytest.StashKey[list]()


def pytest_addoption(parser):
    group = parser.getgroup("binac-fast")
    group.addoption("--whole-step", action="store_true", help="also run the whole-step cases, and other slow ones")
    group.addoption("--tiny", action="store_true", help="only see whether the cases run and agree, at tiny sizes")
    group.addoption("--seconds", type=float, help="how long each measurement is repeated; 0 times one call")
    group.addoption("--settings", default="", metavar="REGEX", help="try only the peers' settings that match")
    group.addoption("--record-counts", action="store_true", help="write the ledger's counts to bench/counts.json")
    group.addoption("--results", type=Path, default=Path("bench-results"), help="the folder for the JSON files")


@pytest.fixture(scope="session")
def work(pytestconfig):
    work, seconds = GPU if torch.cuda.is_available() else CPU, pytestconfig.getoption("seconds")
    work = tiny(work) if pytestconfig.getoption("tiny") else work
    seconds = work.seconds if seconds is None else seconds
    return replace(work, seconds=seconds, settings=pytestconfig.getoption("settings"))


@pytest.fixture(scope="session")
def machine(work):
    return describe_machine(work)


@pytest.fixture(scope="session")
def model(work, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    yield cache(lambda: model_files(work, folder))
    shutil.rmtree(folder)  # pytest would keep several runs' copies, of 5 GB each


@pytest.fixture(scope="session")
def records(pytestconfig):
    return pytestconfig.stash.setdefault(RECORDS, [])


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if records := config.stash.get(RECORDS, []):
        terminalreporter.section("binac-fast beside its peers")
        terminalreporter.write_line(terminal_report(records))

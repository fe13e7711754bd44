"""Runs that an earlier version stored open whole. When this fails, mend the reader: an archive never changes."""

import json
import tarfile
from pathlib import Path

import pytest

import binac_fast
from binac_fast.runs.folder import read_log
from binac_fast.runs.state import FORMAT
from tests.runs.formats.make import logits, resume
from tests.tiny import load_base

ARCHIVES = Path(__file__).with_name("formats")
STORED = [(1, method) for method in ("binac", "grpo", "golf", "fcp", "nlac")] + [(1, "sdpo")]


@pytest.fixture(params=STORED, ids=lambda pair: "{}-{}".format(*pair))
def run(request, tmp_path, monkeypatch):
    version, method = request.param
    own = ARCHIVES / f"{version}-{method}.tar.xz"
    with tarfile.open(own if own.exists() else ARCHIVES / f"{version}.tar.xz") as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
        tar.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return Path(method)


def expected(run):
    return json.loads((run / "expected.json").read_text())


def test_the_present_format_is_among_them():
    assert FORMAT in dict(STORED)


def test_it_resumes_with_its_weights_moments_and_state(run):
    before, stored = read_log(run, "metrics"), expected(run)["held"]
    resumed, held = resume(run, steps=3)
    assert held == stored | {
        "sums": {name: pytest.approx(sums, rel=1e-5, abs=0) for name, sums in stored["sums"].items()}
    }
    assert resumed.metrics[:-1] == before
    assert [line["step"] for line in resumed.evaluations] == [0, 2, 3]


def test_it_evaluates_to_its_stored_replies(run):
    def turns(lines):
        """Role by role: the log's order is no part of the format."""
        lines = sorted((line for line in lines if line["split"] == "eval"), key=lambda line: line["role"])
        return [(line["messages"], line["reply"], line["reward"]) for line in lines]

    logged = turns(line for line in read_log(run, "samples") if line["step"] == 2)
    for path in (run, run / "checkpoints/step-000002"):
        assert turns(binac_fast.evaluate(path, trust_run=True, device="cpu", quiet=True).samples) == logged != []


def test_its_adapters_open_with_their_stored_logits(run):
    for name, stored in expected(run)["adapters"].items():
        model = binac_fast.load_peft(load_base("model"), run / "adapters" / name)
        assert logits(model, stored["ids"]) == pytest.approx(stored["logits"], abs=1e-4)
        assert logits(load_base("model"), stored["ids"]) != pytest.approx(stored["logits"], abs=1e-2)

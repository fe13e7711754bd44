"""Runs and exports that an earlier version stored open whole. If not, mend the reader: an archive never changes."""

import json
import tarfile
from pathlib import Path

import pytest

import binac_fast
from binac_fast import UserError
from binac_fast.cli import main
from binac_fast.runs.folder import read_log
from binac_fast.runs.state import FORMAT
from tests.runs.formats.make import EXPORTS, QUESTION, logits, resume, solved
from tests.tiny import load_base, user

ARCHIVES = Path(__file__).with_name("formats")
LATEST = "1-0512527"  # an archive is named after its format, and the commit that stored it
STORED = [
    *[("1", name) for name in ("binac", "grpo", "golf", "fcp", "nlac")],  # by cffeb0b
    ("1-sdpo", "sdpo"),
    *[(LATEST, name) for name in ("binac", "grpo", "sdpo", "golf", "fcp", "nlac", "tutor")],
]


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpacked(archive, name):
        with tarfile.open(ARCHIVES / f"{archive}.tar.xz") as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
            tar.extractall(tmp_path)
        monkeypatch.chdir(tmp_path)
        return Path(name)

    return unpacked


@pytest.fixture(params=STORED, ids="-".join)
def run(request, unpack):
    return unpack(*request.param)


def expected(run):
    return json.loads((run / "expected.json").read_text())


def test_the_present_format_is_among_them():
    assert LATEST.startswith(f"{FORMAT}-")


def whole(run):
    stored = expected(run)["held"]
    return stored | {"sums": {name: pytest.approx(sums, rel=1e-5, abs=0) for name, sums in stored["sums"].items()}}


def test_it_resumes_with_its_weights_moments_and_state(run):
    before = read_log(run, "metrics")
    resumed, held = resume(run, steps=3)
    assert held == whole(run)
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


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_answers_and_evaluates_as_its_run_did(unpack, name):
    run, export = unpack(LATEST, name), Path("exports", name)
    assert solved(export) == expected(run)["solved"] == solved(run, trust_run=True)
    given = {"data": "tutor.jsonl" if name == "tutor" else "rows.jsonl", "device": "cpu", "quiet": True}
    with pytest.raises(UserError, match="give --reward"):
        binac_fast.evaluate(export, **given)
    result = binac_fast.evaluate(export, reward="reward.py:score", **given)
    assert result.metrics["reward"] == read_log(run, "eval")[-1]["reward"]


@pytest.mark.parametrize("lacking", [None, "origin.json", "samples.jsonl"])  # cffeb0b stored no origin.json
def test_one_rows_system_turn_that_a_run_has_stored_is_neither_sent_nor_exported(unpack, lacking, capsys):
    run = unpack(LATEST, "customers")
    assert "card 4111" in (run / "origin.json").read_text()
    if lacking:
        (run / lacking).unlink()
    assert solved(run, trust_run=True)[0][0] == user(QUESTION)
    assert main(["export", "customers", "--output", "public", "--no-merge", "--trust-run"]) == 0
    assert ("are left out" in capsys.readouterr().out) == (lacking != "origin.json")
    assert not [file for file in Path("public").rglob("*.*") if b"card 4111" in file.read_bytes()]


def test_a_stored_system_turn_that_the_log_bears_out_is_exported(unpack, capsys):
    assert main(["export", str(unpack(LATEST, "tutor")), "--output", "public", "--no-merge", "--trust-run"]) == 0
    assert "Be a tutor." in Path("public/README.md").read_text() and "left out" not in capsys.readouterr().out


@pytest.mark.parametrize("archive", ["1", LATEST])
def test_data_that_reads_differently_is_named_and_the_flag_resumes_the_run_whole(unpack, archive):
    run, rows = unpack(archive, "binac"), Path("rows.jsonl")
    rows.write_text(rows.read_text().replace("What is", "How much is"))
    with pytest.raises(UserError, match=r"logged prompt 'What is \d+\?'.*--accept-changed-data"):
        resume(run, steps=3)
    assert resume(run, steps=3, accept_changed_data=True)[1] == whole(run)


@pytest.mark.parametrize(
    ("stored", "asked", "flags"),
    [
        ({"task": "reverse"}, "--reward", ["--reward", "task"]),
        (
            {"task": "reverse", "judge_critiques": True},
            "--reward and --judge-url",
            ["--reward", "task", "--judge-url", "none"],
        ),
        ({"task": "twenty_questions", "max_turns": 1}, "--judge-url", ["--judge-url", "none"]),
    ],
)
def test_an_export_that_names_no_grader_answers_but_is_not_scored_by_a_guess(unpack, capsys, stored, asked, flags):
    export = unpack(LATEST, "exports/grpo")
    file = export / "run/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | stored))
    binac_fast.load(export, device="cpu").close()
    assert main(["eval", str(export)]) == 1 and f"so give {asked}" in capsys.readouterr().err
    assert main(["eval", str(export), "--eval-size", "1", *flags]) == 0


@pytest.mark.parametrize(("reward", "shown"), [(1.0, True), (1.5, False)])
def test_the_card_drops_a_stored_accuracy_that_counted_any_reward_from_one_up(unpack, reward, shown):
    run = unpack(LATEST, "grpo")
    first, last = read_log(run, "eval")
    (run / "eval.jsonl").write_text(f"{json.dumps(first | {'reward': reward})}\n{json.dumps(last)}\n")
    assert main(["export", "grpo", "--output", "public", "--no-merge", "--trust-run"]) == 0
    card = Path("public/README.md").read_text()
    assert ("Accuracy" in card) == shown and f"{reward:.3f}" in card

import csv
import datetime
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import binac_fast
from binac_fast.cli import main
from binac_fast.inference.journal import Journal
from binac_fast.inference.solver import Solver
from binac_fast.runs.folder import read_log
from tests.inference.oracle import ENVIRONMENT
from tests.tiny import user

QUESTIONS = ["Why?", 'Say "é", twice.\nThen stop.', "Why?", "7", "How?", "When?"]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def solve(trained, tmp_path, capsys):
    """Returns the exit status, and all that was printed."""

    def command(source, *flags, output="out.jsonl"):
        whose = [] if {"--run", "--model"} & set(flags) else ["--run", str(trained())]
        status = main(["solve", "--input", str(source), "--output", str(tmp_path / output), *whose, *map(str, flags)])
        return status, "".join(capsys.readouterr())

    return command


@pytest.fixture
def posed(monkeypatch):
    """The problems that reach the model."""
    problems, start = [], Solver.start
    monkeypatch.setattr(Solver, "start", lambda self, p, **options: problems.append(p) or start(self, p, **options))
    return problems


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_each_row_gets_its_answer_in_order(solve, trained, tmp_path, suffix):
    source, rows = tmp_path / f"in.{suffix}", [{"id": str(n), "Question": q} for n, q in enumerate(QUESTIONS)]
    if suffix == "csv":
        with source.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    elif suffix == "parquet":
        more = {"day": datetime.date(2020, 1, 2), "score": float("nan")}
        pq.write_table(pa.Table.from_pylist([row | more for row in rows]), source)
        rows = [row | {"day": "2020-01-02", "score": None} for row in rows]
    else:
        write(source, rows)
    status, shown = solve(source, "--decode-rows", 2)
    assert status == 0 and "6/6 rows" in shown and "Wrote 6 answers" in shown
    lines, solved = read(tmp_path / "out.jsonl"), binac_fast.load(trained()).solve(QUESTIONS)
    assert [line["input"] for line in lines] == rows
    assert [[turn["content"] for turn in line["turns"]] for line in lines] == [[t["reply"] for t in s] for s in solved]
    assert [line["content"] for line in lines] == [turns[2]["reply"] for turns in solved]
    assert {path.name for path in tmp_path.iterdir()} == {source.name, "out.jsonl"}


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ({"messages": " "}, "missing or empty"),
        ({"messages": "7" * 600}, "over 512 tokens"),
        ({"messages": [*user("A?"), {"role": "system", "content": "B"}]}, "must end in a user"),
        ({"messages": [{"role": "robot", "content": "B"}]}, "needs a role"),
    ],
)
def test_a_bad_row_is_named_before_any_is_answered(solve, tmp_path, posed, row, error):
    status, shown = solve(write(tmp_path / "in.jsonl", [{"messages": user("Why?")}, row]))
    assert status == 1 and "in.jsonl, line 2: " in shown and error in shown
    assert not posed and [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_no_file_is_overwritten(solve, tmp_path):
    source = write(tmp_path / "in.jsonl", [{"prompt": "Why?"}])
    before = source.read_bytes()
    (tmp_path / "out.jsonl.partial").write_bytes(before)
    for output, error in [
        ("in.jsonl", "exists already"),
        ("out.jsonl", "another run"),
        ("out.csv", "must end in .jsonl"),
        ("none/out.jsonl", "cannot write"),
    ]:
        status, shown = solve(source, output=output)
        assert status == 1 and error in shown
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before] * 2
    journal = Journal(tmp_path / "busy.jsonl.partial", "")
    assert "another process" in solve(source, output="busy.jsonl")[1] and journal.path.exists()
    journal.close(needed=False)


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left on device"), 1)])
def test_the_same_command_goes_on_where_it_stopped(solve, tmp_path, monkeypatch, posed, error, status):
    source, add = write(tmp_path / "in.jsonl", [{"prompt": q} for q in QUESTIONS]), Journal.add
    flags = "--eval-temperature", 1, "--decode-rows", 1

    def failing(self, key, answer):
        if len(self.answers) == 2:
            self._append(b'["cut sh')
            raise error
        add(self, key, answer)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", failing)
        result, shown = solve(source, *flags)
    assert result == status and "2 of 6 answers are kept" in shown and not (tmp_path / "out.jsonl").exists()
    assert "other settings" in solve(source)[1]
    posed.clear()
    assert solve(source, *flags)[0] == 0 and len(posed) == 4
    assert solve(source, *flags, output="whole.jsonl")[0] == 0
    lines = read(tmp_path / "out.jsonl")
    assert lines == read(tmp_path / "whole.jsonl") and lines[0]["turns"] != lines[2]["turns"]


def test_a_row_that_fails_costs_no_other_its_answer(solve, tiny_model, tmp_path, posed):
    (tmp_path / "echo.py").write_text(ENVIRONMENT)
    flags = "--model", tiny_model(), "--method", "grpo", "--env", f"{tmp_path}/echo.py:Echo", "--max-new-tokens", 2
    rows = [{"prompt": "Go.", "turns": 2}, {"prompt": "bad"}, {"prompt": "Go.", "turns": 3}]
    status, shown = solve(write(tmp_path / "in.jsonl", rows), *flags)
    assert status == 1 and "line 2: environment Echo raised" in shown and "2 of 3 answers are kept" in shown
    assert solve(write(tmp_path / "in.jsonl", rows[::-2]), *flags)[0] == 0 and len(posed) == 3
    assert [len(line["turns"]) for line in read(tmp_path / "out.jsonl")] == [3, 2]


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("choice", lambda n: {"question": f"Q{n}?", "A": "x", "B": "y", "answer": "A"}),
        ("custom", lambda n: {"prompt": f"Add {n}.", "test_list": [f"assert f(0) == {n}", "assert f(1)"]}),
    ],
)
def test_a_row_of_several_columns_is_posed_as_in_training(solve, trained, tmp_path, posed, task, row):
    data = write(tmp_path / "data.jsonl", map(row, range(9)))
    run = trained("grpo", "all", task=task, data=data)
    unanswered = [{name: value for name, value in line.items() if name != "answer"} for line in read(data)]
    assert solve(write(tmp_path / "in.jsonl", unanswered), "--run", run)[0] == 0
    assert read_log(run, "samples")[0]["messages"] in [problem.messages for problem in posed]


def test_the_runs_column_is_used_where_the_file_has_it(solve, trained, tmp_path, posed):
    data = write(tmp_path / "data.jsonl", [{"ask": f"Q{n}?", "text": "No."} for n in range(9)])
    run = "--run", trained("grpo", "all", data=data, column="prompt=ask")
    assert solve(write(tmp_path / "a.jsonl", [{"ask": "A?", "text": "No."}]), *run, output="a2.jsonl")[0] == 0
    assert solve(other := write(tmp_path / "b.jsonl", [{"prompt": "B?"}]), *run, output="b2.jsonl")[0] == 0
    assert [problem.prompt for problem in posed] == ["A?", "B?"]
    assert "no such column" in solve(other, *run, "--column", "prompt=typo")[1]


@pytest.mark.parametrize("flags", [[], ["Why?", "--input", "a", "--output", "b"], ["--input", "a"]])
def test_a_question_or_two_files_are_needed(flags, capsys):
    assert main(["solve", *flags]) == 1 and "either a QUESTION" in capsys.readouterr().err


def test_a_row_is_text_and_comes_back_as_it_was_written(solve, tmp_path, posed):
    rows = [
        '{"prompt": "OpenAI\\to1", "version": 1.10, "more": {"sizes": [1e3, 2.50]}}',
        *['{"prompt": "#N/A"}', '{"prompt": "Total"}', '{"prompt": 1.10}'],
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    assert solve(tmp_path / "in.jsonl")[0] == 0
    assert [problem.messages[-1]["content"] for problem in posed] == ["OpenAI\to1", "#N/A", "Total", "1.10"]
    for row, line in zip(rows, (tmp_path / "out.jsonl").read_bytes().splitlines(), strict=True):
        assert line.startswith(f'{{"input": {row}, '.encode())


def test_the_output_is_whole_or_absent_whenever_the_process_ends(solve, tmp_path, monkeypatch, posed):
    source, fsync, left = write(tmp_path / "in.jsonl", [{"prompt": q} for q in QUESTIONS]), os.fsync, {}

    def noting(descriptor):  # what SIGTERM or SIGKILL would leave just before the last write is on the disk
        left.update({} if left else {path: path.read_bytes() for path in tmp_path.iterdir()})
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    assert solve(source)[0] == 0 and left and tmp_path / "out.jsonl" not in left
    whole = (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / "out.jsonl").unlink()
    for path, content in left.items():
        path.write_bytes(content)
    assert solve(source)[0] == 0 and len(posed) == 6 and (tmp_path / "out.jsonl").read_bytes() == whole
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_joined_columns_and_a_system_column_are_posed_as_in_training(solve, trained, tmp_path, posed):
    rows = [{"Body": f"Take {n}.", "Question": "Why?", "system": f"Be {n}."} for n in range(9)]
    run = trained("grpo", "all", data=write(tmp_path / "data.jsonl", rows), column="prompt=Body+Question")
    assert solve(tmp_path / "data.jsonl", "--run", run)[0] == 0
    assert read_log(run, "samples")[0]["messages"] in [problem.messages for problem in posed]
    assert posed[0].messages == [{"role": "system", "content": "Be 0."}, *user("Take 0.\n\nWhy?")]
    assert solve(write(tmp_path / "b.jsonl", [{"prompt": "B?"}]), "--run", run, output="b2.jsonl")[0] == 0

"""A score that is logged or shown means what its name says, and a grader that fails gives none."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean

import pytest

import binac_fast
from binac_fast import UserError
from binac_fast.cli import main
from binac_fast.runs.folder import read_log
from binac_fast.runs.state import checkpoints
from binac_fast.trainer.loop import Trainer
from tests.commands import as_flags, quick

REWARDS = """
def format(completions):
    return [1.0] * len(completions)

def correct(completions):
    return [float(sum(map(ord, str(text))) % 2) for text in completions]

def every_other(completions):
    return [1.0 if n % 2 else None for n in range(len(completions))]

def never(completions):
    return [None] * len(completions)

def naming(completions, log_metric):
    log_metric("entropy", 7)
    return correct(completions)
"""


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"]))
        text = self.server.says or f"Noted.\nVerdict: {'pass' if sum(request) % 2 else 'fail'}"
        body = json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def judge():
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.status, server.says = 200, None
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.settings = {"judge_url": url, "judge_model": "referee", "judge_retries": 0, "judge_concurrency": 2}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def settings(tiny_model, tmp_path):
    (tmp_path / "rw.py").write_text(REWARDS)

    def make(*names, **changes):
        rewards = [name if name == "judge" else f"{tmp_path}/rw.py:{name}" for name in names]
        return quick(tiny_model(), tmp_path / "run", method="grpo", group_size=4, **changes) | {"reward": rewards}

    return make


def test_of_several_rewards_accuracy_follows_the_one_named_or_is_left_out(settings, capsys):
    run = binac_fast.train(**settings("format", "correct", eval_size=12, eval_split="validation"))
    shown, last = capsys.readouterr().out, run.evaluations[-1]
    assert "No accuracy is reported" in shown and f"After:  reward {last['reward']:.3f}" in shown
    assert not any("accuracy" in name for name in last)
    for line in (run.metrics[-1], last):
        assert line["rewards/format/mean"] == 1
        assert line["reward"] == pytest.approx(1 + line["rewards/correct/mean"])
    best = max(run.evaluations, key=lambda line: line["reward"])["step"]
    assert f"Step {best} did best on validation" in shown

    accuracy = binac_fast.evaluate(run.path, accuracy_reward="correct").metrics["accuracy"]
    assert 0 < accuracy == last["rewards/correct/mean"] < 1
    assert "Accuracy follows correct." in capsys.readouterr().out


def test_an_answer_that_was_not_graded_is_not_a_wrong_one(settings):
    given = {name: value for name, value in settings("every_other").items() if name != "out"}
    metrics = binac_fast.evaluate(**given, eval_samples=4).metrics
    assert [metrics[name] for name in ("accuracy", "ungraded", "pass@2", "pass@4")] == [1, 0.5, 1, None]
    with pytest.raises(UserError, match="gave no score: no reward function gave a number"):
        binac_fast.evaluate(**given | {"reward": settings("never")["reward"]})


def test_log_metric_cannot_take_a_name_of_the_logs(settings):
    with pytest.raises(UserError, match="log_metric the name 'entropy'"):
        binac_fast.train(**settings("naming", eval_size=0))


def after_step(number, monkeypatch, action):
    step = Trainer._log

    def log(self, result):
        step(self, result)
        if result.metrics["step"] == number:
            action()

    monkeypatch.setattr(Trainer, "_log", log)


@pytest.mark.parametrize(
    ("trouble", "after", "saved", "cause"),
    [
        ({"status": 503}, 2, 2, "the judge referee at http://127.0.0.1"),
        ({"status": 503}, 6, 6, "the judge referee at http://127.0.0.1"),
        ({"says": "Hm."}, 2, 3, "judge: the judge's reply holds no single verdict"),
        ({"says": "Hm."}, 6, 6, "the last evaluation gave no score"),
    ],
)
def test_a_judge_that_fails_stops_the_run_and_leaves_no_score(
    settings, judge, monkeypatch, capsys, trouble, after, saved, cause
):
    given = settings("judge", steps=6, problems=1, **judge.settings)
    out = Path(given["out"])
    after_step(after, monkeypatch, lambda: vars(judge).update(trouble))
    assert main(["train", *as_flags(given)]) == 1
    assert cause in capsys.readouterr().err
    assert max(checkpoints(out)) == len(read_log(out, "metrics")) == saved
    assert [line["step"] for line in read_log(out, "eval")] == [0]
    assert main(["eval", str(out)]) == 1
    assert "accuracy" not in capsys.readouterr().out

    judge.status, judge.says = 200, None
    run = binac_fast.train(out=out, resume=True)
    rewards = [line["reward"] for line in read_log(out, "samples") if (line["step"], line["split"]) == (6, "eval")]
    assert [line["step"] for line in run.evaluations] == [0, 6]
    assert run.evaluations[-1]["accuracy"] == fmean(rewards)


def test_solve_asks_in_the_trained_form(settings, judge, tmp_path):
    lead = [
        {"role": role, "content": text} for role, text in [("system", "Be terse."), ("user", "A?"), ("assistant", "B")]
    ]
    rows = [{"prompt": [*lead, {"role": "user", "content": f"Question {n}?"}]} for n in range(9)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    judge.says = "Too vague."
    given = settings("correct", steps=1, data=tmp_path / "rows.jsonl", judge_critiques=True, **judge.settings)
    run = binac_fast.train(**given | {"method": "binac", "group_size": 1}).path
    trained = next(line["messages"] for line in read_log(run, "samples") if line["role"] == "feedback")
    (tmp_path / "rows.jsonl").unlink()
    question = {"role": "user", "content": "Why?"}
    for path in (run, run / "checkpoints/step-000001"):
        attempt, feedback, _ = binac_fast.solve("Why?", path)
        assert attempt["messages"] == [*lead, question]
        assert feedback["messages"][-1] == trained[-1] and "Too vague." in trained[-1]["content"]

    (run / "origin.json").unlink()  # as an earlier version left it
    assert binac_fast.solve("Why?", run, trust_run=True)[0]["messages"] == [lead[0], question]

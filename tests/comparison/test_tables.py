"""Tables and curves from hand-made logs, whose right figures can be worked out on paper."""

import csv
import json
import random
import re

import numpy as np
import pytest
from lxml import etree
from markdown_it import MarkdownIt
from scipy import stats

import binac_fast
from binac_fast import UserError
from binac_fast.comparison.chart import mean_curve, rewards
from binac_fast.comparison.findings import mean_interval
from binac_fast.comparison.results import Result

SETTINGS = {"model": "m", "task": "largest", "eval_size": 50, "eval_split": "test", "steps": 1000, "patience": 20}


def make_run(folder, scores, *, tokens=100, seconds=10, gain=None, endpoint=0, progress=(), **more):
    """A run with these attempt accuracies by step. Each step costs the same, and a revision adds `gain`."""
    data, questions, last = more.pop("data", "same"), more.pop("questions", ["Q?"]), max(scores)
    settings = SETTINGS | {"method": "grpo" if gain is None else "binac", "seed": 1, "token_budget": 400} | more

    def costs(step):
        spent = {"generated_tokens": step * tokens, "train_time": step * seconds, "processor_time": 2 * step * seconds}
        return {"step": step, **spent} | ({"critic_endpoint_tokens": step * endpoint} if endpoint else {})

    def accuracies(score):
        return {"accuracy": score} if gain is None else {"attempt_accuracy": score, "accuracy": score + gain}

    asked = [[{"role": "system", "content": data}, {"role": "user", "content": text}] for text in questions]
    logs = {
        "metrics": [costs(step) | {"reward": step / 10, "attempt_reward": step / 20} for step in range(1, last + 1)],
        "eval": [costs(step) | accuracies(score) | {"problems": 50} for step, score in scores.items()],
        "samples": [{"step": last, "split": "eval", "parent": None, "messages": messages} for messages in asked],
    }
    (checkpoint := folder / f"checkpoints/step-{last:06d}").mkdir(parents=True)
    reached = {"step": last, "evaluated": last, "generated_tokens": last * tokens} | dict(progress)
    state = {"format": 1, "config": settings, "data": data, "progress": reached}
    (checkpoint / "state.json").write_text(json.dumps(state))
    (folder / "config.json").write_text(json.dumps(settings))
    for name, lines in logs.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Compares the runs, and returns the Markdown. Drawing takes most of the time, so it is left to other tests."""
    monkeypatch.setattr("binac_fast.comparison.chart.svg", lambda *_: "")

    def run(*folders, **options):
        binac_fast.compare(*folders, out=tmp_path / "out", quiet=True, **options)
        return (tmp_path / "out/comparison.md").read_text()

    return run


@pytest.fixture
def two_arms(tmp_path):
    """Bi-NAC takes twice GRPO's time. At the end its attempts lead by 0.1, 0.2 and 0.3."""
    grpo = [make_run(tmp_path / f"g{n}", {0: 0.1, 4: 0.3 + n / 10}, seed=n) for n in (1, 2, 3)]
    ends = {n: {0: 0.1, 4: 0.3 + n / 5} for n in (3, 1, 2)}
    return grpo + [make_run(tmp_path / f"b{n}", ends[n], seed=n, seconds=20, gain=0.05, decode_rows=n) for n in ends]


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_interval_is_students():
    assert mean_interval([1, 2, 3]) == pytest.approx((2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=1e-3)  # from a table
    rng = random.Random(0)
    for size in range(2, 12):
        ours, theirs = ([rng.random() for _ in range(size)] for _ in range(2))
        expected = stats.ttest_rel(ours, theirs).confidence_interval()
        assert mean_interval(list(np.subtract(ours, theirs))) == pytest.approx(tuple(expected))


def test_arms_are_compared_at_equal_tokens_and_at_the_fastest_runs_time(compare, two_arms, tmp_path):
    _, tokens, time = compare(*two_arms).split("### ")
    assert tokens.startswith("largest, at equal tokens (400 tokens)") and "†" not in tokens
    assert "| grpo | 3 | 0.100 | 0.500 ± 0.100 |  |  |  | 400 | 40 |" in tokens
    attempt, revision = "0.700 ± 0.200 | +0.200 (−0.048 to +0.448)", "0.750 ± 0.200 | +0.250 (+0.002 to +0.498)"
    assert f"| binac | 3 | 0.100 | {attempt} | {revision} | 400 | 80 |" in tokens
    assert time.startswith("largest, at equal time (40 seconds)") and "evaluations up to 80 seconds apart" in time
    assert "| 0.500 ± 0.100 |" in time and "| 0.400 ± 0.100† | −0.100 (−0.100 to −0.100) |" in time
    summary = rows(tmp_path / "out/comparison.csv")[1]
    assert float(summary["attempt_accuracy_difference_high"]) == pytest.approx(0.2 + 0.4303 / 3**0.5, abs=1e-4)
    each = [row for row in rows(tmp_path / "out/comparison-runs.csv") if (row["at"], row["arm"]) == ("end", "binac")]
    assert [(row["seed"], round(float(row["accuracy"]), 6)) for row in each] == [("1", 0.55), ("2", 0.75), ("3", 0.95)]
    assert "at equal time (80 processor seconds)" in compare(*two_arms, clock="processor")


def test_a_step_that_passes_the_budget_is_read_as_measured(compare, tmp_path):
    text = compare(make_run(tmp_path / "a", {0: 0, 4: 0.4}), make_run(tmp_path / "b", {0: 0, 3: 0.9}, tokens=150, lr=1))
    assert "| 0.900 | +0.500 | 450 | 30 |" in text.split("### ")[1]
    assert "One seed gives no deviation and no interval" in text and "each run's end" not in text


def test_nothing_is_extrapolated_past_a_run_that_its_steps_ended(compare, tmp_path):
    long, short = make_run(tmp_path / "a", {0: 0, 4: 0.8}), make_run(tmp_path / "b", {0: 0, 1: 0.3}, steps=1)
    _, tokens, _, ends = compare(long, short).split("### ")
    assert "(100 tokens)" in tokens and "| 0.200† |" in tokens and "| 0.300 | +0.100 |" in tokens
    assert "--steps ended runs before their --token-budget (grpo steps=1)" in tokens
    assert "at each run's end" in ends and "| 0.300 | −0.500 |" in ends


def test_a_stalled_run_keeps_its_last_accuracy_and_holds_no_other_back(compare, tmp_path):
    stalled = make_run(tmp_path / "a", {0: 0.02, 2: 0.02}, progress={"idle_steps": 2}, patience=2)
    _, tokens, time = compare(stalled, make_run(tmp_path / "b", {0: 0, 4: 0.9}, gain=0, endpoint=700)).split("### ")
    assert "(400 tokens)" in tokens and "(40 seconds)" in time and "Tokens | Endpoint tokens | Seconds" in tokens
    assert "| 0.020‡ |  |  |  | 200 |  | 20 |" in tokens and "| +0.880 | 400 | 2,800 | 40 |" in tokens
    assert "| 0.020 |" in compare(stalled)


def test_only_shared_seeds_are_paired(compare, two_arms, tmp_path):
    text = compare(*two_arms[:2], *two_arms[3:])
    assert "| +0.150 (−0.485 to +0.785) |" in text and "binac shares 2 of its 3 seeds with grpo" in text
    assert "Difference" not in compare(two_arms[0], two_arms[3])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"token_budget": 900}, "stopped at step 4, before its end"),
        ({"progress": {"evaluated": 0}}, "before its end"),
        ({"scores": {0: 0.5, 4: None}}, "gave no score"),
        ({"eval_size": 0}, "no score to compare"),
        ({"lr": 1, "data": "other", "questions": ["Another?"]}, "evaluated on different problems of largest"),
        ({"eval_split": "validation"}, "different problems"),
        ({"seed": 2, "data": "other"}, "the problems of grpo changed between"),
        ({}, "the same settings and seed"),
    ],
)
def test_what_is_no_result_or_does_not_compare_is_refused(compare, tmp_path, changes, words):
    scores = {0: 0.1, 4: 0.5}
    with pytest.raises(UserError, match=words):
        compare(make_run(tmp_path / "a", scores), make_run(tmp_path / "b", **{"scores": scores} | changes))
    assert not (tmp_path / "out").exists()


def test_each_task_gets_its_tables_and_instructions_may_differ(compare, tmp_path):
    scores = {0: 0.1, 4: 0.5}
    text = compare(
        make_run(tmp_path / "a", scores),
        make_run(tmp_path / "b", scores, task="math", data="math", questions=["1 + 1?"]),
        make_run(tmp_path / "c", scores, gain=0.1, data="another system turn", model="n"),
    )
    assert re.findall(r"### (\w+), at equal tokens", text) == ["largest", "math"]
    assert text.count("The arms differ in --model.") == 2


def test_a_file_of_the_users_is_not_replaced_and_flags_are_not_ignored(compare, two_arms, tmp_path):
    with pytest.raises(UserError, match="--eval-size is for training recipes"):
        compare(*two_arms, eval_size=3)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/comparison.tex").write_text("Mine.")
    with pytest.raises(UserError, match="left alone"):
        compare(*two_arms)
    assert (tmp_path / "out/comparison.tex").read_text() == "Mine."


def test_names_stay_text_in_every_format(tmp_path):
    name = r"=a_b|<i>*c* $\x$ 5% & [#]--{~^}"
    run = make_run(tmp_path / name / "seed-1", {0: 0.1, 4: 0.5})
    out = binac_fast.compare(run, out=tmp_path / "out", quiet=True).path
    page = etree.HTML(MarkdownIt("commonmark").enable("table").render((out / "comparison.md").read_text()))
    assert page.findtext(".//td") == name
    assert rows(out / "comparison.csv")[0]["arm"] == f"'{name}"
    assert name in etree.parse(out / "comparison.svg").getroot().itertext()
    escaped = (
        r"=a\_b\textbar{}\textless{}i\textgreater{}{*}c{*} \$\textbackslash{}x\$ 5\% \& {[}\#{]}-{}-"
        r"\{\textasciitilde{}\textasciicircum{}\}"
    )
    assert rf"{escaped} & 1 & 0.100 & 0.500 & 400 & 40 \\" in (out / "comparison.tex").read_text().splitlines()


def test_a_mean_curve_ends_with_its_shortest_run_unless_that_stalled():
    curves = [(np.array([0, 2]), np.array([0, 0.2])), (np.array([0, 4]), np.array([0, 0.8]))]
    np.testing.assert_allclose(mean_curve(curves, 9, [False, False]), [[0, 2], [0, 0.3]])
    np.testing.assert_allclose(mean_curve(curves, 9, [True, False]), [[0, 2, 4], [0, 0.3, 0.5]])


def test_the_training_curve_follows_the_attempts(two_arms, monkeypatch):
    monkeypatch.setattr("binac_fast.comparison.chart.REWARD_POINTS", 2)
    np.testing.assert_allclose(rewards(Result.read(two_arms[0])), [[150, 350], [0.15, 0.35]])
    np.testing.assert_allclose(rewards(Result.read(two_arms[3])), [[150, 350], [0.075, 0.175]])

"""The comparison is fair by construction, and its tables say what its runs logged."""

import json
import re
from itertools import chain

import pytest

import binac_fast
from binac_fast import UserError
from binac_fast.problem import Problem
from binac_fast.runs.folder import read_log
from binac_fast.runs.settings import make_config
from binac_fast.tasks import Task
from study import design as designs
from study.__main__ import main
from study.chart import points
from study.design import ARMS, GRPO, Design
from study.findings import collect, lead
from study.page import fill_page, read_page
from study.tables import sections
from study.trial import Result, complete, read_transcripts
from tests import commands

PAPER = "Bi-NAC, paper"


def scripted(trial):
    """Bi-NAC takes twice GRPO's time, and its revision is 0.2 above its attempt. Seeds differ a bit."""
    config, found = make_config(trial.settings), []
    for leg in trial.legs:
        share = leg.token_budget / config.token_budget if config.steps else 0
        attempt = 0.1 + share * (0.4 + 0.01 * config.seed)
        point = {"accuracy": attempt, "attempt_accuracy": attempt, "generated_tokens": leg.token_budget}
        point["processor_time"] = share * (200 if config.method == "binac" else 150)
        if config.method == "binac":
            point |= {"accuracy": attempt + 0.2, "fixed": 0.25, "broken": 0.05}
            point |= {"repeated": 0.5, "different_feedbacks": config.seed}
        if leg.evaluation.get("eval_controls"):
            point |= {"no_feedback_accuracy": attempt + 0.1, "swapped_feedback_accuracy": attempt - 0.1}
        found.append(point)
    return Result([], found)


def test_every_arm_gets_the_same_tokens_seeds_and_test_problems():
    design = Design.given({"device": "cpu"}, 3)
    trials = design.trials()
    assert len({trial.name for trial in trials}) == len(trials) == 2 * (1 + 3 * len(ARMS))
    configs = [make_config(trial.settings) for trial in trials[2:]]
    assert {(c.task, c.seed) for c in configs} == {(task, n) for task in ("largest", "commands") for n in (1, 2, 3)}
    assert len({(c.model, c.lr, c.adapter_scope, c.dtype, c.max_staleness) for c in configs}) == 1
    assert all(config.steps >= config.token_budget <= config.patience for config in configs)
    assert {tuple(leg.token_budget for leg in trial.legs) for trial in trials[2:]} == {(6_000, 12_000)}
    assert {leg.evaluation["eval_size"] for trial in trials for leg in trial.legs} == {200}


def test_the_tables_compare_at_equal_tokens_and_at_the_fastest_runs_time():
    tables = sections(collect(Design.given({"device": "cpu", "task": "largest"}, 3), scripted))
    arms = tables["arms"].splitlines()
    assert "Attempt at 150 s" in arms[0] and len(arms) == 2 + len(ARMS) + 1
    assert f"| {GRPO} | 0.310 | 0.520 ± 0.010 |  | 0.510, 0.520, 0.530 | 0.520 | 12,000 | 150 |" in arms
    assert f"| {PAPER} | 0.510 | 0.520 ± 0.010 | 0.720 ± 0.010 | 0.710, 0.720, 0.730: **above** | 0.415 |" in arms[3]
    assert "| Untrained |  | 0.100 | 0.300 |" in arms[-1]
    controls = tables["controls"]
    assert f"| {PAPER} | +0.200 ± 0.000 | +0.100 ± 0.000 | +0.300 ± 0.000 | 25% | 5% | 50% | 1, 2, 3 |" in controls
    assert "| Bi-NAC, raw message | +0.200 ± 0.000 |  |  | 25% |" in controls and "SDPO" not in controls


def test_a_curve_follows_the_attempts_and_skips_steps_without_a_reward(monkeypatch):
    monkeypatch.setattr("study.chart.POINTS", 2)
    revising = [{"tokens": n, "attempt_reward": n / 10, "reward": 1.0} for n in (1, 2, 3, 4)]
    plain = [{"tokens": n, "reward": reward} for n, reward in ((2, 0.5), (3, None), (5, 1.0))]
    costs, rewards = points([Result(revising, []), Result(plain, [])], "tokens")
    assert costs.tolist() == [2.0, 4.25] and rewards.round(9).tolist() == [[0.15, 0.35], [0.5, 1.0]]


def test_a_gpu_gets_real_tasks_and_every_trial_is_a_valid_run(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(designs, "read_task", lambda *_, **__: Task([Problem("?")] * 300, [Problem("!")] * 90))
    design = Design.given({"model": "llama-3.2-1b", "max_feedback_tokens": 256, "kernels": "torch"}, 3)
    last = design.arm("math", PAPER, 1).legs[-1]
    assert last.evaluation == {"eval_size": 90, "device": "cuda", "kernels": "torch", "eval_controls": True}
    configs = [make_config(trial.settings) for trial in design.trials()]
    assert {(c.device, c.model) for c in configs} == {("cuda", "meta-llama/Llama-3.2-1B-Instruct")}
    assert {c.task for c in configs} == {"math", "mbpp"} and design.time == "train_time"


def test_overlapping_seeds_are_no_difference():
    ends = (0.1, 0.3), (0.3, 0.5), (0.4, 0.9)
    low, middle, high = ([Result([], [{"accuracy": end}]) for end in seeds] for seeds in ends)
    assert (lead(high, low), lead(low, high), lead(middle, low), lead(high, middle)) == (1, -1, 0, 0)


def test_transcripts_show_repeats_and_how_feedback_varies():
    def tree(n, attempt, revision):
        return [
            {"id": f"a{n}", "role": "attempt", "reply": attempt},
            {"id": f"f{n}", "role": "feedback", "reply": revision, "parent": f"a{n}"},
            {"id": f"r{n}", "role": "revision", "reply": revision, "parent": f"f{n}"},
        ]

    lines = [*chain(tree(0, "1", "1"), tree(1, "2", "1"), tree(2, "3", "3"), tree(3, "4", "4"))]
    assert read_transcripts(lines) == {"repeated": 0.75, "different_feedbacks": 3}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--method", "golf"], "sets --method itself"),
        (["--seeds", "1"], "at least 2"),
        (["--jobs", "0"], "--jobs must be"),
        (["--loss-type", "grpo"], "--loss-type"),
        (["--page", "absent.md"], "cannot read"),
        (["--page", str(commands.ROOT / "docs" / "performance.md")], "has none of the markers"),
        (["--data", "absent.jsonl"], "absent.jsonl"),
        (["--eval-size", "1"], "at least 2 test problems"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(tmp_path, capsys, flags, words):
    assert main([*flags, "--device", "cpu", "--out", str(tmp_path / "study")]) == 1
    assert words in capsys.readouterr().err and not (tmp_path / "study").exists()


OWN_TASK = """
from binac_fast import Config, Problem, TaskDefinition, setting

class Counting(TaskDefinition):
    class Config(Config):
        size: int = setting(20, "problems")

    def problems(self):
        return [Problem(f"Say {n}.") for n in range(self.config.size)]

    def reward(self, completions):
        return [0.0] * len(completions)
"""


def test_an_own_tasks_settings_reach_every_arm(tmp_path):
    (tmp_path / "counting.py").write_text(OWN_TASK)
    trials = Design.given({"device": "cpu", "task": f"{tmp_path}/counting.py:Counting", "size": 50}, 2).trials()
    assert {(make_config(t.settings).size, t.legs[-1].evaluation["eval_size"]) for t in trials} == {(50, 5)}


def test_rewards_without_an_accuracy_are_refused_by_name(tiny_model, tmp_path):
    rewards = [f"{commands.__file__}:{name}" for name in ("varied", "constant")]
    settings = {"model": str(tiny_model()), "reward": rewards, "device": "cpu", "task": "largest", "eval_size": 2}
    with pytest.raises(UserError, match="give --accuracy-reward"):
        complete(tmp_path, Design.given(settings | {"max_new_tokens": 2}, 2).untrained("largest"))


def test_a_page_keeps_all_of_its_own_text(tmp_path):
    page = tmp_path / "page.md"
    own = "<!-- note -->\r\nMine.\r\n<!-- end -->\r\n<!-- arms -->\r\n"
    page.write_bytes(f"{own}old\r\n<!-- end -->".encode())
    fill_page(page, {"arms": "a\nb"})
    assert page.read_bytes() == f"{own}\r\na\r\nb\r\n\r\n<!-- end -->".encode()
    page.write_text("<!-- arms -->\nMine.\n<!-- controls -->\n<!-- end -->\n")
    with pytest.raises(UserError, match="<!-- arms --> is not closed"):
        read_page(page)


def test_the_command_runs_continues_and_keeps_to_one_design(tiny_model, tmp_path, monkeypatch, capsys):
    for module in ("design", "findings"):
        monkeypatch.setattr(f"study.{module}.ARMS", {name: ARMS[name] for name in (GRPO, PAPER)})
    out, page = tmp_path / "study", tmp_path / "page.md"
    frame = "Mine.\n<!-- arms -->\n{}<!-- end -->\nAlso mine.\n<!-- controls -->\n{}<!-- end -->\n"
    page.write_text(frame.format("old\n", ""))
    settings = {"model": str(tiny_model("gemma")), "reward": [f"{commands.__file__}:varied"], "device": "cpu"}
    settings |= {"task": "largest", "token_budget": 600, "accuracy_threshold": 1}
    settings |= {"eval_size": 6, "lora_rank": 4, "max_new_tokens": 4, "max_feedback_tokens": 3}
    flags = [*commands.as_flags(settings), "--seeds", "2", "--out", str(out), "--page", str(page)]

    design = Design.given(settings, 2)
    trial = design.arm("largest", PAPER, 1)
    out.mkdir()
    (out / "study.json").write_text(json.dumps(design.identity))
    binac_fast.train(out=out / trial.name, quiet=True, **trial.settings | {"steps": 1})  # as a signal leaves it
    assert main(flags) == 0

    whole = binac_fast.train(out=tmp_path / "whole", quiet=True, **trial.settings)
    assert len(whole.metrics) > 1
    assert read_log(out / trial.name, "samples")[-50:] == read_log(whole.path, "samples")[-50:]
    final = binac_fast.evaluate(whole.path, quiet=True, eval_size=6).metrics
    text = page.read_text()
    assert re.search(rf"\| {PAPER} \| [^|]+ \| [^|]+ \| [^|]+ \| {final['accuracy']:.3f}, ", text)
    arms, controls = re.fullmatch(frame.format("(.+)", "(.+)"), text, re.DOTALL).groups()
    findings = (out / "findings.md").read_text()
    assert f"## Arms\n{arms}##" in findings and findings.endswith(f"## Controls\n{controls[:-1]}")
    assert "another's feedback" in controls
    assert "Bi-NAC" in (tmp_path / "page-curves.svg").read_text()

    written = {path: path.stat().st_mtime_ns for path in out.glob("*/*")}
    assert main([*flags, "--decode-rows", "8"]) == 0 and page.read_text() == text
    assert written == {path: path.stat().st_mtime_ns for path in out.glob("*/*")}
    assert main([*flags, "--lr", "0.1"]) == 1 and "holds a study with --lr 0.0003" in capsys.readouterr().err

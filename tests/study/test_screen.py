"""The screen sends the prompts that it says it does, and counts what came back."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from binac_fast.rollout import RolloutContext
from study.screen import Screening, main, paired_interval, summary
from tests import commands

PROBLEMS = 12
TASK = f"""
from binac_fast import Problem, TaskDefinition

class Letters(TaskDefinition):
    defaults = {{"revision_template": "{{problem}}|{{feedback}}", "temperature": 0.7, "max_new_tokens": 16}}

    def problems(self):
        return [Problem("train")]

    def eval_problems(self):
        return [Problem(f"q{{n}}") for n in range({PROBLEMS})]

    def reward(self, completions, prompts, **_):
        return [None if (p, c) == ("q1", "right") else float(c == "right") for p, c in zip(prompts, completions)]

    def diagnose(self, problem, reply):
        return f"{{reply}} fails {{problem.prompt}}"
"""


def test_each_second_try_gets_its_prompt_and_is_counted(tiny_model, tmp_path, monkeypatch, capsys):
    """The scripted model solves q0 alone, and others by their own message while the attempt is hidden."""
    generate, sent = RolloutContext.generate, []

    async def scripted(self, messages, adapter, params, n=1, **options):
        turns = tuple(message["content"] for message in messages)
        sent.append((turns, adapter, params.temperature))
        right = turns == ("q0",) or re.fullmatch(r"(q\d+)\|no fails \1", turns[0])
        replies = await generate(self, messages, adapter, replace(params, max_tokens=1), n, **options)
        return [replace(reply, text="right" if right else "no") for reply in replies]

    monkeypatch.setattr(RolloutContext, "generate", scripted)
    (tmp_path / "task.py").write_text(TASK)
    settings = {"model": tiny_model(), "task": f"{tmp_path}/task.py:Letters", "device": "cpu", "eval_split": "test"}
    assert main(commands.as_flags(settings | {"group_size": 3, "transcripts": tmp_path / "all.jsonl"})) == 0

    assert {(adapter, temperature) for _, adapter, temperature in sent} == {(None, 0.7)}
    asked = [turns for turns, *_ in sent if turns[-1].startswith("q5|")]
    (other,) = {turns[-1] for turns in asked} - {"q5|no fails q5", "q5|Try again."}
    assert re.fullmatch(r"q5\|no fails q\d+", other)
    last = ("q5|no fails q5", "q5|Try again.", other)
    assert sorted(asked) == sorted((*before, turn) for before in ((), ("q5", "no")) for turn in last)
    assert [turns for turns, *_ in sent].count(("q5",)) == 2  # the group, and the fresh attempt
    out = capsys.readouterr().out
    assert "3 of 36 attempts are right: 8.3%" in out and "1 of 12 problems have a right one" in out
    assert "at 10 problems" in out  # neither the solved q0, nor q1 with its ungraded reply
    assert "| hidden | 10 | 0 | 0 | 0 | +1.000 (" in out and "| shown | 0 | 0 | 0 | 0 | +0.000 (-" in out
    assert out.endswith("does not clearly beat a blind second try with the attempt shown.\n")
    lines = [json.loads(line) for line in (tmp_path / "all.jsonl").read_text().splitlines()]
    assert len(lines) == 3 * PROBLEMS + 7 * (PROBLEMS - 1)


@pytest.mark.parametrize(("again", "fresh", "passes"), [(1, 1, True), (12, 1, False), (1, 12, False)])
def test_the_message_must_clearly_beat_both_blind_tries(again, fresh, passes):
    outcomes = [{"message": n >= 85, "again": n < again, "fresh": n < fresh, "swapped": False} for n in range(100)]
    found = Screening([[False]] * 100, [{"hidden": each, "shown": each} for each in outcomes])
    assert ("The message beats" in summary(found)) == passes


@pytest.mark.parametrize("cells", [(0.01, 0.2, 0.01, 0.78), (0.0, 0.03, 0.03, 0.94), (0.4, 0.1, 0.05, 0.45)])
def test_the_interval_covers_the_true_gain_about_95_times_in_100(cells):
    pairs = np.array([(True, True), (True, False), (False, True), (False, False)])
    draws = pairs[np.random.default_rng(0).choice(4, (1000, 200), p=cells)]
    intervals = [paired_interval(*draw.T.tolist()) for draw in draws]
    assert 0.93 <= np.mean([low <= cells[1] - cells[2] <= high for low, high in intervals]) <= 0.98


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task reverse --eval-split test", "no checker's message"),
        ("--task secret --eval-split test --eval-size 1", "at least 2 problems"),
        ("--method grpo", "no other --method"),
        ("--transcripts no/such/folder.jsonl", "a folder that exists"),
    ],
)
def test_what_cannot_be_screened_is_refused_before_the_weights_are_read(
    tiny_model, monkeypatch, capsys, flags, message
):
    monkeypatch.setattr("study.screen.assemble", None)
    assert main(["--model", str(tiny_model()), "--device", "cpu", *flags.split()]) == 1
    assert message in capsys.readouterr().err

"""The tasks `sql` and `options`."""

import re

import pytest

from binac_fast.config import read_settings
from binac_fast.config.sparse import SPARSE_REWARD
from binac_fast.runs.settings import make_config
from binac_fast.tasks import TaskOptions, load_task
from tests.commands import ROOT

NAME = re.compile(r"[a-z]+[_-][a-z]+")


def load(name, **settings):
    return load_task(name, make_config({"task": name, "device": "cpu"} | settings))


@pytest.fixture(params=["sql", "options"])
def task(request):
    return load(request.param)


def test_no_prompt_holds_a_name_and_no_held_out_question_is_trained_on(task):
    names = {NAME.search(problem.columns["answer"])[0] for problem in task.train}
    assert names == {NAME.search(problem.columns["answer"])[0] for problem in task.test} and len(names) >= 12
    assert not any(names & set(NAME.findall(str(problem.messages))) for problem in task.test)
    assert not {problem.prompt for problem in task.train} & {problem.prompt for problem in task.test}


def test_only_the_meant_name_is_paid_and_the_message_does_not_tell_it_from_the_others(task):
    for problem in task.test[:16]:
        gold = problem.columns["answer"]
        (message,) = task.diagnose([problem], ["?"])
        listed = NAME.findall(message)
        replies = [NAME.sub(name, gold) for name in listed]
        assert len(listed) == 4
        assert task.reward(completions=replies, answer=[gold] * 4) == [reply == gold for reply in replies]
        assert len({tuple(sorted(re.findall(r"\w+", note))) for note in task.diagnose([problem] * 4, replies)}) == 1


def test_the_meant_column_is_equally_often_at_each_place_of_the_list():
    task = load("sql")
    notes = task.diagnose(task.train, ["?"] * len(task.train))
    places = [
        NAME.findall(n).index(NAME.search(p.columns["answer"])[0]) for n, p in zip(notes, task.train, strict=True)
    ]
    assert [places.count(place) / len(places) for place in range(4)] == pytest.approx([0.25] * 4, abs=0.04)


@pytest.mark.parametrize(
    ("reply", "reward", "parsed"),
    [
        ("select staff.pay_usd from staff where id=7;\n", 1, True),
        ("<think>Hm.</think>SELECT pay_usd FROM staff LIMIT 1 OFFSET 7", 1, True),
        ("SELECT pay_usd FROM staff WHERE id = 8", 0, True),
        ("SELECT pay_usd FROM staff", 0, True),
        ("SELECT * FROM staff WHERE id = 7", 0, True),
        ("SELECT salary FROM staff WHERE id = 7", 0, True),
        ("I do not know.", 0, False),
    ],
)
def test_a_query_is_graded_by_what_it_returns(reply, reward, parsed):
    (score,) = load("sql").reward(completions=[reply], answer=["SELECT pay_usd FROM staff WHERE id = 7"])
    assert (score, score.parsed) == (reward, parsed)


@pytest.mark.parametrize(
    ("settings", "turns"),
    [
        ({}, ["{q}", "{wrong}", "{note} Which one?", "Use sung_by.", "{q} Use sung_by.", "{right}"]),
        ({"critic": "diagnostics"}, ["{q}", "{wrong}", "{q} {note}", "{right}"]),
        (
            {"critic": "diagnostics", "revision_template": "{feedback}!"},
            ["{q}", "{wrong}", "{q}\n\n{note}!", "{right}"],
        ),
        ({"method": "grpo"}, ["{q}", "{right}"]),
    ],
)
def test_the_worked_examples_show_what_the_run_will_read(settings, turns):
    examples = [turn["content"] for turn in load("sql", **settings).test[0].examples]
    wrong, right = (f"SELECT {column} FROM songs WHERE id = 12" for column in ("singer", "sung_by"))
    note = re.search(r"no such column: singer\. Columns: [^.]+\.", str(examples))
    values = {"q": "Get the singer of row 12 in songs.", "wrong": wrong, "right": right, "note": note and note[0]}
    assert examples[: len(examples) // 3] == [turn.format(**values) for turn in turns]


@pytest.mark.parametrize(("name", "listing"), [("sql", "Tables: staff"), ("options", "Tools: player")])
def test_a_question_about_something_else_gets_a_message_too(name, listing):
    task = load_task(name, TaskOptions())
    assert listing in task.diagnose([type(task.test[0])("Why?")], [""])[0]


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({}, "sql"),
        ({"model": "gemma-2b"}, "sql"),
        ({"device": "cuda"}, "sql"),
        ({"method": "grpo"}, "numbers"),
        ({"reward": ["math_reward"]}, "numbers"),
    ],
)
def test_sql_is_bi_nacs_default_job(given, name):
    assert make_config({"device": "cpu"} | given).task == name


def test_the_default_job_has_the_recipes_form_and_other_tasks_keep_the_papers():
    assert read_settings(ROOT / "recipes/sparse-reward.toml") == SPARSE_REWARD
    assert SPARSE_REWARD.items() <= dict(make_config({"device": "cpu"})).items()
    paper = make_config({"device": "cpu", "task": "largest"})
    assert (paper.critique_on, paper.revision_context, paper.distill_weight) == ("all", "attempt", 0)
    assert (paper.group_size, paper.feedbacks, paper.revisions, paper.explore_share) == (2, 2, 2, 0)


def test_unsolved_brings_its_sizes_below_the_tasks_and_the_users():
    def sizes(**given):
        config = make_config({"device": "cpu", "critique_on": "unsolved"} | given)
        return config.problems, config.group_size, config.feedbacks, config.revisions, config.max_critiqued

    assert sizes(task="largest") == (6, 4, 2, 1, 1)
    assert sizes(task="largest", group_size=3, max_critiqued=None) == (6, 3, 2, 1, None)
    assert sizes(task="secret") == (4, 1, 4, 1, 1)

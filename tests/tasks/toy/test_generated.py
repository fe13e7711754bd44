import re

import pytest

from binac_fast.tasks import TaskOptions, load_task, pose
from binac_fast.tasks.toy.numbers import number_reward
from binac_fast.tasks.toy.secret import secret_reward


def essence(problem):
    return re.sub(r"\d+", "", problem.prompt), *sorted(re.findall(r"\d+", problem.prompt))


@pytest.mark.parametrize("name", ["numbers", "largest", "secret", "commands", "files"])
def test_evaluation_problems_are_never_trained_on_even_reordered(name):
    task = load_task(name, TaskOptions())
    assert len(task.train) > len(task.test) >= 160
    assert not set(map(essence, task.train)) & set(map(essence, task.test))
    assert load_task(name, TaskOptions(eval_size=20), training=False).test == task.test[:20]


@pytest.mark.parametrize("name", ["numbers", "largest"])
def test_the_number_problems_answers_are_right(name):
    for problem in load_task(name, TaskOptions()).train[:500]:
        text = problem.prompt
        formula = re.search(r"\d[\d +*-]+[+*-] \d+", text)
        expected = eval(formula[0]) if formula else max(map(int, re.findall(r"\d+", text)))
        assert problem.columns["answer"] == str(expected)


@pytest.mark.parametrize(
    ("reply", "reward", "parsed"),
    [
        ("61", 1, True),
        ("Answer: 61", 1, True),
        ("The largest of 61, 35 and 47 is **61**.", 1, True),
        (r"52 + 9 = \boxed{61}", 1, True),
        ("The largest of 61, 35 and 47 is 47.", 0, True),
        ("Answer: -61", 0, True),
        ("Answer: 61.5", 0, True),
        ("The largest of 35, 47 and 61", 0, False),
        ("It is 35, 47 or 61", 0, False),
        ("It is 61 or 35", 0, False),
        ("It is 35 or it is 61", 0, False),
        ("No idea.", 0, False),
    ],
)
def test_only_a_marked_number_is_paid(reply, reward, parsed):
    (score,) = number_reward(completions=[reply], answer=["61"])
    assert (score, score.parsed) == (reward, parsed)


def test_the_secret_is_in_the_diagnostics_alone_and_guessing_several_digits_earns_nothing():
    task = load_task("secret", TaskOptions())
    assert not any(re.search(r"\d", problem.prompt) for problem in task.train + task.test)
    assert task.test[7].columns["answer"] in task.diagnose([task.test[7]], [""])[0]
    assert secret_reward(["It is 7.", "7 or 8", "78", "seven"], answer=["7"] * 4) == [1, 0, 0, 0]


@pytest.mark.parametrize("name", ["commands", "files", "largest", "numbers", "reverse", "reverse_shown", "sql"])
def test_a_free_question_gets_the_worked_turns_of_training(name):
    (problem,) = load_task(name, TaskOptions(eval_size=1), training=False).test
    assert pose(name, problem.prompt).messages == problem.messages

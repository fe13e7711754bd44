import re

import pytest

from binac_fast.tasks import TaskOptions, load_task
from binac_fast.tasks.toy.commands import check, command_reward

CHOICES = "Error: use blink, brighten, dim or stop."
FORM = "Error: give one command and one number."


@pytest.fixture(scope="module")
def task():
    return load_task("commands", TaskOptions())


def test_no_held_out_answer_is_trained_on_and_both_sides_have_every_command(task):
    train, test = ({problem.columns["answer"] for problem in side} for side in (task.train, task.test))
    assert not train & test
    commands = {answer.split()[0] for answer in train}
    assert len(commands) == 40 and commands == {problem.columns["answer"].split()[0] for problem in task.test[:300]}


def test_a_request_has_one_answer_which_the_manual_offers_and_the_request_does_not_hold(task):
    problems = task.train + task.test
    assert len({problem.prompt for problem in problems}) == len(problems)
    manual = dict(re.findall(r"^(\w+): (.+)$", problems[0].messages[0]["content"], re.MULTILINE))
    for problem in problems:
        command, number = problem.columns["answer"].split()
        (device,) = re.findall(rf"(\w+) {number}\b", problem.prompt)
        assert command in manual[device].split(", ") and command not in problem.prompt.lower()


def test_the_worked_turns_give_away_no_problems_command(task):
    shown = {turn["content"].split()[0] for turn in task.test[0].examples if turn["role"] == "assistant"}
    assert not shown & {problem.columns["answer"].split()[0] for problem in task.test}


@pytest.mark.parametrize(
    ("reply", "reward", "message"),
    [
        ("dim 61", 1, "No errors."),
        (" dim 61\n", 1, "No errors."),
        ("stop 61", 0, "No errors."),
        ("dim 16", 0, "No errors."),
        ("dim 610", 0, "No errors."),
        ("lower 61", 0, CHOICES),  # a curtain's
        ("Turn down lamp 61.", 0, CHOICES),
        (CHOICES, 0, CHOICES),
        ("blink, brighten, dim or stop 61", 0, CHOICES),
        ("not dim 61", 0, CHOICES),
        ("", 0, CHOICES),
        ("dim", 0, FORM),
        ("dim or stop 61", 0, FORM),
        ("dim 61 or stop 61", 0, FORM),
        ("dim 61\nstop 61", 0, FORM),
        ("stop 61 dim 61", 0, FORM),
        ("dim 61 62", 0, FORM),
        ("dim lamp the 61 dim", 0, FORM),
    ],
)
def test_only_the_bare_command_is_paid_and_no_echo_hedge_or_salad(reply, reward, message):
    assert command_reward(completions=[reply], answer=["dim 61"]) == [reward]
    assert check("Turn down lamp 61.", reply) == message


def test_a_free_question_may_name_no_device():
    assert check("What is 3 + 4?", "7") == "Error: no such device."

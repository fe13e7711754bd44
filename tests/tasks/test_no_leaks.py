"""What a model can read must stay the same when only the secret changes."""

from dataclasses import replace

import pytest

from binac_fast.errors import UserError
from binac_fast.rewards import WeightedRewards
from binac_fast.tasks import TaskOptions, load_task

VISIBLE = "assert double(1) == 2"
RIGHT, LUCKY, WRONG = (f"```python\ndef double(x):\n    return {body}\n```" for body in ("2 * x", "2", "0"))


def gpqa(correct, other):
    wrong = {f"Incorrect Answer {n}": text for n, text in enumerate([other, "y", "z"], 1)}
    return {"Question": "q", "Correct Answer": correct, "Explanation": correct, **wrong}


def mbpp(*hidden):
    return [{"text": "Double it.", "code": f"# {hidden}", "test_list": [VISIBLE, *hidden], "test_setup_code": ""}]


@pytest.mark.parametrize("own_reward", [False, True])
@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("custom", {"prompt": "q", "answer": "1"}, {"prompt": "q", "answer": "2"}),
        ("math", {"problem": "q", "solution": r"\boxed{1}"}, {"problem": "q", "solution": r"\boxed{2}"}),
        ("gsm8k", {"question": "q", "answer": "So\n#### 1"}, {"question": "q", "answer": "So\n#### 2"}),
        ("choice", *({"question": "q", "choices": ["x", "y"], "answer": letter} for letter in "AB")),
        ("gpqa", gpqa("w", "x"), gpqa("x", "w")),
    ],
)
def test_the_gold_answer_changes_no_prompt_and_there_are_no_diagnostics(load_one, name, one, other, own_reward):
    first, second = (load_one(name, [row], own_reward=own_reward) for row in (one, other))
    assert first.test[0].columns["answer"] != second.test[0].columns["answer"]
    assert first.test[0].prompt == second.test[0].prompt
    assert first.diagnose is None


def test_the_commands_checker_knows_the_device_and_not_the_answer():
    task = load_task("commands", TaskOptions(), training=False)
    lamps = [problem for problem in task.test if "lamp" in problem.prompt]
    assert len({problem.columns["answer"].split()[0] for problem in lamps}) == 4
    blind = [replace(problem, columns={}) for problem in lamps]
    assert set(task.diagnose(blind, ["glow 12"] * len(lamps))) == {"Error: use blink, brighten, dim or stop."}
    right = task.diagnose(lamps, [problem.columns["answer"] for problem in lamps])
    assert set(right) == set(task.diagnose(lamps, ["dim 1"] * len(lamps))) == {"No errors."}  # so no verdict either


def test_mbpp_shows_one_test_and_scores_on_all(load_one):
    first, second = (load_one("mbpp", mbpp(f"assert double(21) == {n}"), unsafe_code=True) for n in (42, 43))
    assert VISIBLE in first.test[0].prompt and first.test[0].prompt == second.test[0].prompt
    replies = [RIGHT, LUCKY, WRONG]
    assert [grade.reward for grade in WeightedRewards([first.reward])(first.test * 3, replies)] == [1, 0, 0]
    assert [grade.reward for grade in WeightedRewards([second.reward])(second.test * 3, replies)] == [0, 0, 0]
    right, lucky, wrong = first.diagnose(first.test * 3, replies)
    assert right == lucky != wrong  # the verdict cannot be read from them
    assert second.diagnose(second.test * 3, replies) == [right, lucky, wrong]


def test_mbpp_needs_a_hidden_test(load_one):
    with pytest.raises(UserError, match="line 1: at least two different tests"):
        load_one("mbpp", mbpp(VISIBLE), unsafe_code=True)


@pytest.mark.parametrize("test, message", [("double(2) == 4", "cannot fail"), ("assert double(2", "not valid Python")])
def test_mbpp_names_the_row_of_a_broken_test(load_one, test, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        load_one("mbpp", mbpp(test), unsafe_code=True)


def test_a_published_task_without_a_hidden_test_gets_no_verdict(load_one):
    mark = {"task_id": 11, "text": "Remove it.", "test_list": ["assert remove_Occ(1)", "assert remove_Occ(2)"]}
    task = load_one("mbpp", [mark, mbpp(VISIBLE)[0] | {"task_id": 37}], unsafe_code=True)
    (problem,) = (problem for problem in task.test if VISIBLE in problem.prompt)
    right, wrong = task.diagnose([problem] * 2, [RIGHT, WRONG])
    assert right == wrong


def test_mbpp_needs_the_sandbox_unless_told(load_one, monkeypatch):
    def absent():
        raise UserError("no sandbox")

    rows = mbpp("assert double(0) == 0")
    monkeypatch.setattr("binac_fast.tasks.mbpp.require_sandbox", absent)
    with pytest.raises(UserError, match="no sandbox"):
        load_one("mbpp", rows)
    assert len(load_one("mbpp", rows, unsafe_code=True).test) == 1


def test_ifeval_names_only_the_broken_constraints(load_one):
    row = {
        "prompt": "Greet me in lower case, with no commas.",
        "instruction_id_list": ["punctuation:no_comma", "keywords:existence"],
        "kwargs": [{"keywords": None}, {"keywords": ["hello"]}],
        "response": "SECRET",
    }
    task = load_one("ifeval", [row], own_reward=True)
    assert task.test[0].prompt == row["prompt"]
    comma, keyword = task.diagnose(task.test * 2, ["hello, you", "hi you"])
    assert "comma" in comma and "hello" not in comma
    assert "hello" in keyword and "comma" not in keyword
    assert "SECRET" not in comma + keyword

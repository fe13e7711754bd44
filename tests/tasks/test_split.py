import random

import pytest

from binac_fast.data.split import set_aside, unseen
from binac_fast.errors import UserError
from binac_fast.tasks import TaskOptions, load_task

ROWS = [{"question": f"What's {i} + 1?", "answer": i + 1} for i in range(200)]
OVERLAP = "also in the evaluation set"


def prompts(problems):
    return {problem.prompt for problem in problems}


def test_the_held_out_share_depends_on_the_problems_alone(write):
    whole = load_task("custom", TaskOptions(write(ROWS)))
    assert (len(whole.train), len(whole.test), whole.dropped) == (180, 20, {})
    assert not prompts(whole.train) & prompts(whole.test)
    shuffled = write(random.Random(0).sample(ROWS, len(ROWS)))
    for size in (0, 5, 1000):
        task = load_task("custom", TaskOptions(shuffled, eval_size=size))
        assert prompts(task.train) == prompts(whole.train) and task.test == whole.test[:size]
    evaluation = load_task("custom", TaskOptions(shuffled), training=False)
    assert (evaluation.train, evaluation.test) == ([], whole.test)


def test_copies_of_a_held_out_problem_are_dropped_and_counted(write):
    copies = [{**row, "question": row["question"].upper().replace(" ", "\xa0").replace("'", "’")} for row in ROWS]
    task = load_task("custom", TaskOptions(write(ROWS + copies)))
    assert (len(task.train), len(task.test), task.dropped) == (360, 20, {OVERLAP: 20})
    assert not {p.columns["answer"] for p in task.train} & {p.columns["answer"] for p in task.test}
    assert load_task("custom", TaskOptions(write(copies + ROWS))).test == task.test


@pytest.mark.parametrize("name", ["custom", "math"])
def test_overlap_is_with_the_whole_evaluation_set_in_any_wrapping(write, name):
    system = {"role": "system", "content": "Be brief."}
    chats = [{"prompt": [system, {"role": "user", "content": r["question"]}], "answer": r["answer"]} for r in ROWS[:50]]
    task = load_task(name, TaskOptions(write(ROWS), write(chats, "eval.jsonl"), eval_size=3))
    assert (len(task.test), task.dropped) == (3, {OVERLAP: 50})
    assert [int(problem.columns["answer"]) for problem in task.train] == list(range(51, 201))


def customers(numbers):
    turns = (
        [{"role": "system", "content": f"Balance: {n}."}, {"role": "user", "content": "Is it odd?"}] for n in numbers
    )
    return [{"prompt": prompt, "answer": n % 2} for n, prompt in zip(numbers, turns, strict=True)]


def systems(problems):
    return {problem.prompt[0]["content"] for problem in problems}


def test_rows_that_differ_only_in_the_system_turn_are_different_problems(write):
    task = load_task("custom", TaskOptions(write(customers(range(200)))))
    assert (len(task.train), len(task.test), task.dropped) == (180, 20, {})
    rest, aside = set_aside(task.train, 30)
    assert (len(rest), len(aside), len(systems(rest + aside + task.test))) == (150, 30, 200)
    assert unseen(task.test, (problem.messages for problem in task.train + task.test[:1])) == task.test[1:]


@pytest.mark.parametrize("held", [range(1), range(190, 210)])
def test_the_overlap_of_such_rows_is_found_by_the_system_turn(write, held):
    task = load_task("custom", TaskOptions(write(customers(range(200))), write(customers(held), "eval.jsonl")))
    assert systems(task.train) == {f"Balance: {n}." for n in range(200) if n not in held}


def test_a_question_with_no_system_turn_overlaps_with_it_under_any(write):
    data = write([*customers(range(3)), {"prompt": "Other?", "answer": 1}])
    task = load_task("custom", TaskOptions(data, write([{"prompt": "Is it odd?", "answer": 1}], "eval.jsonl")))
    assert (len(task.train), task.dropped) == (1, {OVERLAP: 3})


def test_an_evaluation_subset_is_a_sample_and_not_the_head(load_one):
    answers = [int(problem.columns["answer"]) for problem in load_one("custom", ROWS, eval_size=40).test]
    assert len(answers) == 40 and {(answer - 1) // 50 for answer in answers} == {0, 1, 2, 3}


def test_an_empty_side_is_refused(write):
    with pytest.raises(UserError, match="nothing is left to train on"):
        load_task("custom", TaskOptions(write(ROWS), write(ROWS)))
    with pytest.raises(UserError, match="too few"):
        load_task("custom", TaskOptions(write(ROWS[:1])))
    assert len(load_task("custom", TaskOptions(write(ROWS[:1]), eval_size=0)).train) == 1
    objects = write("cat\ndog\n", "objects.txt")
    with pytest.raises(UserError, match="nothing is left to train on"):
        load_task("twenty_questions", TaskOptions(objects, objects))

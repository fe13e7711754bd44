import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from binac_fast.errors import UserError
from binac_fast.problem import Grade, Problem
from binac_fast.rewards import Judge, Score, WeightedRewards, code_reward, load_reward, math_reward

PROBLEM = Problem("3 + 4?", {"answer": "7"})


def returning(values):
    def mine(completions):
        return values

    return mine


def test_keywords_are_trls():
    calls = []

    def spy(log_metric, log_extra, trainer_state, **keywords):
        calls.append((trainer_state.global_step, trainer_state.max_steps, keywords))
        log_metric("mean", 0.5)
        log_extra("note", ["x", "y"])
        return [0, 1]

    turns = [{"role": "user", "content": "Hi"}]
    problems, logged = [PROBLEM, Problem(turns, {"topic": "x"})], {}
    WeightedRewards([spy])(problems, ["a", "b"], [(1,), (2, 3)], steps_done=3, max_steps=8, logged=logged)
    expected = {
        "prompts": ["3 + 4?", turns],
        "completions": ["a", [{"role": "assistant", "content": "b"}]],
        "completion_ids": [[1], [2, 3]],
        "answer": ["7", None],
        "topic": [None, "x"],
    }
    assert calls == [(3, 8, expected)]
    assert logged == {"mean": [0.5]}


def test_weighted_sum_over_the_functions_that_apply():
    first, second = returning([1, None, None, Score(0, parsed=False)]), returning([(0.5, "Terse."), 1, None, True])
    grader = WeightedRewards([first, second], [2, -0.5], ["first", "second"], accuracy="first")
    assert grader([PROBLEM] * 4, [""] * 4) == [
        Grade(1.75, correct=True, feedback="Terse.", scores={"first": 1, "second": 0.5}),
        Grade(-0.5, scores={"second": 1}),
        Grade(None),
        Grade(-0.5, correct=False, parsed=False, scores={"first": 0, "second": 1}),
    ]


def test_arrays_are_accepted():
    assert WeightedRewards([returning(np.float32([0.5]))])([PROBLEM], [""]) == [
        Grade(0.5, scores={"mine": 0.5}, no_verdict="mine")
    ]


@pytest.mark.parametrize(
    "functions, accuracy, correct",
    [
        ([returning([1]), returning([0])], None, None),
        ([returning([1]), returning([0])], "mine_2", False),
        ([returning([1]), math_reward], None, False),
        ([Judge(lambda _: ["Verdict: pass"]), partial(math_reward)], None, False),
        ([returning([0]), Judge(lambda _: ["Verdict: pass"])], None, True),
        ([math_reward, returning([1])], "mine", True),
    ],
)
def test_accuracy_follows_a_built_in_grader_or_the_named_function_and_never_the_order(functions, accuracy, correct):
    assert WeightedRewards(functions, accuracy=accuracy)([PROBLEM], ["8"])[0].correct is correct


def on_threads(completions, answer):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda reply, gold: math_reward([reply.strip()], [gold])[0], completions, answer))


async def awaited(completions, answer):
    return [*math_reward(completions, answer)]


@pytest.mark.parametrize(
    "function",
    [math_reward, on_threads, awaited, lambda **keywords: [s and 1.0 * s for s in math_reward(**keywords)]],
)
def test_a_failed_grader_withholds_the_whole_reward_also_behind_a_wrapper(function):
    grader = WeightedRewards([function, returning([1, 1])], names=["math", "mine"])
    failed, fine = grader([Problem("?", {"answer": ""}), PROBLEM], ["7", "7"])
    assert failed == Grade(None, error="math: the gold answer '' has no value") and fine.reward == 2
    assert grader([Problem("?", {"answer": None}), PROBLEM], ["7", "7"])[0].reward == 1  # it does not apply


def test_a_wrapper_that_hides_or_trips_over_a_failure_does_not_lose_its_reason():
    problems = [Problem("?", {"answer": gold}) for gold in ("", None)]
    hidden, _ = WeightedRewards([lambda **keywords: [s or 0 for s in math_reward(**keywords)]])(problems, ["7"] * 2)
    assert hidden.reward == 0 and "has no value" in hidden.error
    assert [bool(grade.error) for grade in WeightedRewards([awaited])(problems, ["7"] * 2)] == [True, False]
    with pytest.raises(UserError, match=r"TypeError.*has no value"):
        WeightedRewards([lambda **keywords: [2 * s for s in math_reward(**keywords)]])(problems, ["7"] * 2)


def test_a_scored_error_is_counted():
    assert WeightedRewards([returning([Score(0, error="slow")])])([PROBLEM], [""])[0].error == "mine: slow"


def test_sys_exit_is_an_exception_like_any_other():
    async def later(completions):
        sys.exit()

    async def in_a_task(completions):
        return await asyncio.gather(later(completions))

    for function in (lambda completions: sys.exit(0), later, in_a_task):
        with pytest.raises(UserError, match="raised SystemExit"):
            WeightedRewards([function])([PROBLEM], [""])


def test_the_step_cannot_be_logged_over():
    with pytest.raises(UserError, match="log_metric the name 'step'"):
        WeightedRewards([lambda log_metric: log_metric("step", 99)])([PROBLEM], [""])


def test_a_lone_surrogate_becomes_a_question_mark():
    (grade,) = WeightedRewards([returning([Score(0, feedback="a\udc80", error="b\ud800")])])([PROBLEM], [""])
    assert (grade.feedback, grade.error) == ("a?", "mine: b?")


def test_trls_own_functions_read_messages():
    rewards = pytest.importorskip("trl.rewards")
    grader = WeightedRewards(
        [rewards.accuracy_reward, rewards.think_format_reward, lambda prompts: list(map(len, prompts))]
    )
    problem = Problem([{"role": "user", "content": "3 + 4?"}], {"solution": "7"})
    grades = grader([problem] * 2, [r"\boxed{7}", r"<think>a</think>\boxed{8}"])
    assert [list(grade.scores.values()) for grade in grades] == [[1, 0, 1], [0, 1, 1]]
    with pytest.raises(UserError, match=r"string indices.*messages only where the data's prompt is"):
        grader([Problem("3 + 4?", {"solution": "7"})], [r"\boxed{7}"])


@pytest.mark.parametrize("gold", [{"reward_model": {"style": "rule", "ground_truth": "7"}}, {"answer": "7"}])
def test_verls_compute_score(gold):
    calls = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        calls.append((data_source, solution_str, ground_truth, extra_info))
        return float(solution_str == ground_truth)

    async def shaped(solution_str, ground_truth):
        return {"score": 0.9 if solution_str == ground_truth else -1, "acc": solution_str == ground_truth, "pred": ""}

    problems = [Problem([{"role": "user", "content": "?"}], gold | {"data_source": "s", "extra_info": {"n": 1}})] * 2
    assert [grade.reward for grade in WeightedRewards([compute_score])(problems, ["7", "8"])] == [1, 0]
    assert [grade.reward for grade in WeightedRewards([math_reward])(problems, ["7", "8"])] == [1, 0]
    assert calls == [("s", "7", "7", {"n": 1}), ("s", "8", "7", {"n": 1})]
    assert [(g.reward, g.correct) for g in WeightedRewards([shaped])(problems, ["7", "8"])] == [
        (0.9, True),
        (-1, False),
    ]
    with pytest.raises(UserError, match="needs a column `reward_model`"):
        WeightedRewards([compute_score])([Problem("?")], ["7"])


def test_async_functions_keep_one_loop_and_run_inside_another():
    loops = set()

    async def slow(completions):
        loops.add(asyncio.get_running_loop())
        return [1]

    async def notebook():
        return WeightedRewards([slow])([PROBLEM], [""])

    assert asyncio.run(notebook()) == WeightedRewards([slow])([PROBLEM], [""]) == [Grade(1, True, scores={"slow": 1})]
    assert len(loops) == 1


@pytest.mark.parametrize("values", [[float("nan")], [float("inf")], ["1"], [1, 2], [[1]], [(1, 2)], 1.0, None, "1"])
def test_bad_results_name_the_function(values):
    with pytest.raises(UserError, match=r"^reward mine "):
        WeightedRewards([returning(values)])([PROBLEM], [""])


def test_an_exception_names_the_function_and_the_line():
    def broken(completions):
        raise ValueError("two\nlines")

    with pytest.raises(UserError, match=r"^reward broken raised ValueError: two lines \(.*test_grader.py, line \d+\)$"):
        WeightedRewards([broken])([PROBLEM], [""])


def test_check_names_a_missing_column():
    WeightedRewards([math_reward]).check(PROBLEM)
    with pytest.raises(UserError, match="code_reward needs a column `test_list`"):
        WeightedRewards([math_reward, partial(code_reward, unsafe=True)]).check(PROBLEM)


@pytest.mark.parametrize("functions, weights", [([], None), ([math_reward], [1, 2]), ([math_reward], [float("nan")])])
def test_bad_weights(functions, weights):
    with pytest.raises(UserError):
        WeightedRewards(functions, weights)


def test_load_reward_runs_a_file_once_with_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "restores-the-path")
    (tmp_path / "beside_my_reward.py").write_text("VALUE = 2")
    (tmp_path / "json.py").write_text("from beside_my_reward import VALUE\ndef f(completions): return [VALUE]")
    function = load_reward(f"{tmp_path}/json.py:f")
    assert function([""]) == [2] and load_reward(f"{tmp_path}/json.py:f") is function
    (tmp_path / "json.py").write_text("from beside_my_reward import VALUE\ndef f(completions): return [12345]")
    assert load_reward(f"{tmp_path}/json.py:f")([""]) == [12345]
    assert load_reward("math_reward") is math_reward


@pytest.mark.parametrize(
    "source, name, message",
    [
        ("", "mine.py", "neither FILE.py:FUNC"),
        ("", "other.py:f", "does not exist"),
        ("f = 1", "mine.py:f", "no function 'f'"),
        ("def f(", "mine.py:f", "SyntaxError.*line 1"),
        ("\nimport no_such_module", "mine.py:f", "no_such_module.*line 2"),
    ],
)
def test_load_reward_errors(tmp_path, monkeypatch, source, name, message):
    monkeypatch.syspath_prepend(tmp_path / "restores-the-path")
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        load_reward(f"{tmp_path}/{name}")

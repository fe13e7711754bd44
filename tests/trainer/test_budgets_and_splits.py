"""What a fair comparison needs: runs of equal generated tokens, and a validation set apart from the test set."""

from itertools import pairwise

import pytest

import binac_fast
from binac_fast import UserError
from binac_fast.data.split import set_aside
from binac_fast.problem import Problem
from binac_fast.runs.folder import read_log
from binac_fast.runs.stored import open_trained
from binac_fast.tasks import TaskOptions, load_task
from tests.commands import small


def test_a_run_ends_and_evaluates_by_its_tokens_also_across_a_resume(tiny_model, tmp_path, capsys):
    settings = {"steps": 99, "eval_every_tokens": 300, "quiet": True}
    whole = binac_fast.train(**small(tiny_model("gemma"), tmp_path / "a", token_budget=1000, **settings))
    spent = [0] + [line["generated_tokens"] for line in whole.metrics]
    assert spent[-2] < 1000 <= spent[-1]
    assert spent[-1] == sum(line["tokens"] for line in read_log(whole.path, "samples") if line["split"] == "train")
    crossings = [after for before, after in pairwise(spent) if any(before < n <= after for n in (300, 600, 900))]
    assert [line["generated_tokens"] for line in whole.evaluations] == sorted({0, *crossings, spent[-1]})
    times = [line["processor_time"] for line in whole.evaluations]
    assert times == sorted(times) and times[-1] > times[0] == 0

    binac_fast.train(**small(tiny_model("gemma"), tmp_path / "b", token_budget=300, **settings))
    resumed = binac_fast.train(out=tmp_path / "b", resume=True, token_budget=1000)
    assert [line["step"] for line in resumed.evaluations] == [line["step"] for line in whole.evaluations]
    assert f"step {len(whole.metrics)}, {spent[-1]:,}/1,000 tokens" in capsys.readouterr().out


def questions(lines, split):
    return {line["messages"][-1]["content"] for line in lines if (line["split"], line["role"]) == (split, "attempt")}


def test_validation_problems_are_neither_trained_on_nor_test_problems(tiny_model, tmp_path):
    data = tmp_path / "sums.csv"
    data.write_text("question,answer\n" + "".join(f"What is {n} + 1?,{n + 1}\n" for n in range(10)))
    settings = small(tiny_model("gemma"), tmp_path / "run", data=data, steps=4, eval_size=3, eval_split="validation")
    run = binac_fast.train(quiet=True, **settings)
    samples = read_log(run.path, "samples")
    trained, validation = questions(samples, "train"), questions(samples, "eval")
    test = questions(binac_fast.evaluate(run.path, eval_split="test", quiet=True).samples, "eval")
    assert (len(trained), len(validation), len(test), len(trained | validation | test)) == (6, 3, 1, 10)
    assert questions(binac_fast.evaluate(run.path, quiet=True).samples, "eval") == validation
    with pytest.raises(UserError, match="set 3 problems aside"):
        binac_fast.evaluate(run.path, eval_size=4, quiet=True)

    # Problems that are asked for by name are evaluated, and not a share of some training set.
    (tmp_path / "other.csv").write_text("question,answer\nWhat is 7 * 6?,42\n")
    other = binac_fast.evaluate(run.path, eval_data=tmp_path / "other.csv", quiet=True)
    assert questions(other.samples, "eval") == {"What is 7 * 6?"}
    assert open_trained(run.path, {"task": "gsm8k"})[0].eval_split == "test"


def test_copies_of_a_validation_problem_leave_training_and_some_problem_must_stay():
    problems = load_task("largest", TaskOptions()).train[:20]
    rest, aside = set_aside(problems + problems, 5)
    assert (len(rest), len(aside)) == (30, 5) and not any(problem in rest for problem in aside)
    with pytest.raises(UserError, match="no problem to train on"):
        set_aside([Problem("Why?"), Problem("why ?")], 1)


def test_problems_that_differ_in_their_answer_alone_are_set_aside_together():
    rest, aside = set_aside(load_task("secret", TaskOptions()).train, 25)
    assert len(aside) == 25 and len({problem.columns["answer"] for problem in aside}) == 10
    assert not {problem.prompt for problem in aside} & {problem.prompt for problem in rest}

"""Built-in tasks and users' tasks are the same kind of class."""

import pytest

from binac_fast import Problem, TaskDefinition, UserError
from binac_fast.config import Objects
from binac_fast.methods import METHODS, config_class
from binac_fast.tasks import TASKS, TaskOptions, load_task, task_class
from binac_fast.tasks.math import Math
from binac_fast.tasks.toy.guess import GuessTask
from binac_fast.tasks.toy.reverse import Reverse


def load(kind, *sources, **settings):
    name = f"<python>:{kind.__name__}"
    return load_task(name, TaskOptions(*sources, **settings).with_objects(Objects({("task", name): kind})))


@pytest.mark.parametrize("name", TASKS)
def test_a_built_in_task_is_a_definition_whose_defaults_are_settings(name):
    settings = {setting for method in METHODS for setting in config_class(method).model_fields}
    assert issubclass(kind := task_class(name), TaskDefinition)
    for device in ("cpu", "cuda"):
        assert kind.defaults_for(device, "binac").keys() - {"cpu", "cuda"} <= settings


def test_a_subclass_of_a_built_in_task_rewords_grades_and_diagnoses_its_data(write):
    class Terse(Math):
        def pose(self, question):
            return Problem(f"{question} Be brief.")

        def reward(self, completions, answer):
            return [text == gold for text, gold in zip(completions, answer, strict=True)]

        def diagnose(self, problem, reply):
            return f"{len(reply)} characters"

    task = load(Terse, write([{"question": "1+1?", "answer": 2}]), write([{"question": "2+2?", "answer": 4}], "e.json"))
    assert (task.train, task.test) == (
        [Problem("1+1? Be brief.", {"answer": "2"})],
        [Problem("2+2? Be brief.", {"answer": "4"})],
    )
    assert task.reward(completions=["4", "$4$"], answer=["4", "4"]) == [True, False]
    assert task.diagnose(task.test, ["four"]) == ["4 characters"]


def test_a_generated_tasks_problems_may_follow_the_config():
    class Seeded(Reverse):
        def pose(self, question):
            return Problem(question, examples=[{"role": "system", "content": str(self.config.seed)}])

    task = load(Seeded, seed=7)
    assert {problem.messages[0]["content"] for problem in task.train + task.test} == {"7"}


def test_a_methods_defaults_outrank_a_devices_which_outrank_the_general_ones():
    kind = type("Kind", (Reverse,), {"defaults": {"lr": 1, "cpu": {"lr": 2}, "grpo": {"lr": 3}}})
    scopes = [("cuda", "binac"), ("cpu", "binac"), ("cpu", "grpo"), ("cuda", "binac")]
    assert [kind.defaults_for(*scope)["lr"] for scope in scopes] == [1, 2, 3, 1]


@pytest.mark.parametrize("name", ["secret", "ifeval"])
def test_diagnostics_that_need_columns_are_not_run_on_a_free_question(name):
    definition = task_class(name)(TaskOptions())
    assert definition.diagnoser() and definition.diagnoser(free_questions=True) is None


def test_a_users_game_is_refused_as_a_task():
    with pytest.raises(UserError, match="--env instead"):
        load(GuessTask)

"""What a user's reward function is given in a real run."""

import json
import pickle
import threading
from copy import deepcopy

import pytest

import binac_fast
from binac_fast import Problem, TaskDefinition, UserError
from binac_fast.environments import Environment, Outcome
from binac_fast.methods.grpo.method import Grpo
from binac_fast.model.chat import Context
from binac_fast.rewards import math_reward
from binac_fast.runs.folder import read_log
from binac_fast.types import Completion
from tests.api.scripts import rows, settings
from tests.commands import varied
from tests.methods.staging import Policy, stage


def test_one_odd_reply_stops_the_run_and_the_function_never_gets_messages(tiny_model, tmp_path):
    kinds = []

    def reward(completions, trainer_state):
        kinds.extend(isinstance(completion, str) for completion in completions)
        return [json.loads('"7"' if trainer_state.global_step else "{}").get("answer", 0) for _ in completions]

    with pytest.raises(UserError, match=r"no attribute 'get'.*messages only where the data's prompt is"):
        binac_fast.train(**settings(tiny_model(), tmp_path, reward=reward))
    assert all(kinds) and len(read_log(tmp_path, "metrics")) == 1


def test_a_function_sees_the_steps_that_the_epochs_come_to(tiny_model, tmp_path):
    seen = set()

    def reward(completions, trainer_state):
        seen.add((trainer_state.global_step, trainer_state.max_steps))
        return varied(completions)

    given = settings(tiny_model(), tmp_path, data=rows()[:4], reward=reward, problems=2, epochs=1, eval_size=0)
    del given["steps"]
    binac_fast.train(**given)
    assert seen == {(0, 2), (1, 2)}


def test_each_reply_has_its_own_copy_of_its_row(tiny_model, tmp_path):
    def spend(nums, puzzle, prompts, **_):
        pairs = zip(nums, puzzle, prompts, strict=True)
        return [own.pop() + cell["left"].pop() + len(prompt.pop()["content"]) for own, cell, prompt in pairs]

    def table():
        turns = ([{"role": "user", "content": f"Q{n}"}] for n in range(3))
        return [{"prompt": prompt, "nums": [1, 2], "puzzle": {"left": [10, 20]}} for prompt in turns]

    given = settings(tiny_model(), tmp_path, data=(data := table()), reward=[spend, spend], group_size=8)
    run = binac_fast.train(**given)
    assert {line["reward"] for line in read_log(run.path, "samples")} == {48} and data == table()


def test_a_tasks_diagnostics_cannot_spoil_a_row(tiny_model, tmp_path):
    class Countdown(TaskDefinition):
        def problems(self):
            return [Problem(f"Q{n}", {"nums": [1, 2]}) for n in range(4)]

        def reward(self, nums):
            return list(map(len, nums))

        def diagnose(self, problem, reply):
            return f"{problem.columns['nums'].pop()} is unused."

    given = settings(tiny_model(), tmp_path, method="binac", task=Countdown, steps=1, max_feedback_tokens=2)
    lines = read_log(binac_fast.train(**given | {"data": None, "reward": []}).path, "samples")
    assert {(line["reward"], line["diagnostics"]) for line in lines if line["role"] == "attempt"} == {
        (2, "2 is unused.")
    }


def test_an_environment_cannot_spoil_a_row(tiny_model):
    class Spending(Environment):
        problems = classmethod(lambda cls: [Problem(f"Game {n}.", {"nums": [0, 1]}) for n in range(20)])

        def reset(self, problem):
            self.last = problem.columns["nums"].pop()

        def step(self, action):
            return Outcome(reward=self.last, done=True)

    given = {"model": tiny_model(), "method": "grpo", "max_new_tokens": 2, "device": "cpu", "quiet": True}
    assert binac_fast.evaluate(**given, env=Spending, eval_samples=2).metrics["reward"] == 1


def test_a_cell_that_cannot_be_copied_is_named_before_the_run_starts(tiny_model, tmp_path):
    data = [row | {"lock": threading.Lock()} for row in rows()]
    with pytest.raises(UserError, match="column `lock` cannot be copied"):
        binac_fast.train(**settings(tiny_model(), tmp_path / "run", data=data))
    assert not (tmp_path / "run").exists()


def test_a_function_gets_the_sampled_text_without_the_prefill(tiny_model, tmp_path):
    seen = {"trl": [], "verl": []}

    def trl(completions):
        seen["trl"] += [turn["content"] for (turn,) in completions]
        return [0] * len(completions)

    def verl(solution_str, ground_truth):
        seen["verl"].append(solution_str)
        return 0

    start = {"role": "assistant", "content": "<think>"}
    data = [row | {"prompt": [{"role": "user", "content": row["prompt"]}, start]} for row in rows()]
    run = binac_fast.train(**settings(tiny_model(), tmp_path, data=data, reward=[trl, verl], steps=1))
    lines = read_log(run.path, "samples")
    assert {line["prefill"] for line in lines} == {"<think>"}
    assert sorted(seen["trl"]) == sorted(seen["verl"]) == sorted(line["reply"] for line in lines)


def wrapper(completions, answer):
    return list(math_reward(pickle.loads(pickle.dumps(deepcopy(completions))), answer))


@pytest.mark.parametrize("reward", [math_reward, wrapper])
@pytest.mark.parametrize("prompt", ["3 + 4?", [{"role": "user", "content": "3 + 4?"}]])
@pytest.mark.parametrize(
    ("opening", "markers", "text", "score"),
    [
        ("<think>\n", None, r"Try \boxed{7}. Hmm", 0),
        ("<think>\n", None, r"Try 6.</think>\boxed{7}", 1),
        (r"Not 6 but \boxed{", None, "7} and not 8", 1),
        ("", ("[THINK]", "[/THINK]"), r"[THINK]Try \boxed{7}. Hmm", 0),
        ("", ("[THINK]", "[/THINK]"), r"[THINK]Try \boxed{6}.[/THINK]\boxed{7}", 1),
    ],
)
def test_a_built_in_grader_reads_the_whole_reply_also_inside_a_function(reward, prompt, opening, markers, text, score):
    class Saying(Policy):
        def reply(self, messages, adapter, params):
            return Completion(messages, Context((), 0, opening, thought_markers=markers), [1], text, adapter)

    (sample,) = stage(Grpo, Saying(), reward).evaluate([Problem(prompt, {"answer": "7"})]).samples
    assert sample.reward == score

"""Accuracy is reported, and decides, only where the rewards say which replies are right."""

import random
from functools import partial
from itertools import cycle

import pytest
from transformers import EarlyStoppingCallback, TrainerCallback

import binac_fast
from binac_fast import UserError
from binac_fast.cli import main
from binac_fast.environments import Environment, Outcome, Problem
from binac_fast.methods.grpo.method import Grpo
from binac_fast.rewards import Score
from binac_fast.runs.folder import read_log
from binac_fast.runs.state import checkpoints
from binac_fast.types import Completion
from tests.api.scripts import rows, settings
from tests.commands import varied
from tests.methods.staging import Policy, scripted, stage

FROM_VERDICTS = ("accuracy", "pass@", "fixed", "broken")


@pytest.fixture
def train(tiny_model, tmp_path):
    def run(reward, **changes):
        changes = {"accuracy_threshold": None} | changes
        return binac_fast.train(
            **settings(tiny_model(), tmp_path / "run", reward=reward, eval_data=rows(4, 50)) | changes
        )

    return run


def paying(*values):
    """By the number in the prompt, so that the order of grading does not matter."""

    def reward(answer):
        return [values[int(gold) % len(values)] for gold in answer]

    return reward


def by_step(*values):
    def reward(answer, trainer_state):
        return paying(*values[trainer_state.global_step])(answer)

    return reward


def accuracies(line):
    return {name: value for name, value in line.items() if any(part in name for part in FROM_VERDICTS)}


def verdicts(run, step=None):
    return {line.get("correct") for line in read_log(run.path, "samples") if step in (None, line["step"])}


@pytest.mark.parametrize("values", [(0, 1, 1, 3), (3, 1, 1, 0), (1, 2, 4, 5), (1, 1, 1, -1)])
def test_a_scale_of_rewards_gives_no_accuracy(train, capsys, values):
    run = train(paying(*values), method="binac", steps=1, max_feedback_tokens=2, eval_samples=2, quiet=False)
    shown = capsys.readouterr().out
    assert [accuracies(line) for line in run.evaluations] == [{}, {}] and verdicts(run) == {None}
    assert shown.count("No accuracy is reported") == 1 and f"After:  reward {sum(values) / 4:.3f}" in shown
    assert "right:" not in shown


@pytest.mark.parametrize(
    ("values", "threshold", "accuracy"),
    [
        ((0, 1, 1, 1), None, 0.75),
        ((0, 1, 1, 3), 3, 0.25),
        ((0, 1, 1, 1), 3, 0),
        ((0, Score(1, correct=False), Score(1, correct=False), Score(3, correct=True)), None, 0.25),
    ],
)
def test_accuracy_comes_from_zeros_and_ones_a_threshold_or_a_verdict(tiny_model, values, threshold, accuracy):
    given = {"model": tiny_model(), "eval_data": rows(4), "max_new_tokens": 2, "device": "cpu", "method": "grpo"}
    result = binac_fast.evaluate(**given, reward=paying(*values), accuracy_threshold=threshold, quiet=True)
    assert result.metrics["accuracy"] == accuracy


def test_a_reward_that_once_gave_another_number_has_no_accuracy_after_a_resume_or_in_eval(train):
    reward = by_step((1, 3), (0, 1), (0, 1))
    train(reward, steps=1)
    run = train(reward, steps=2, resume=True)
    assert [accuracies(line) for line in run.evaluations] == [{}] * 3 and verdicts(run) == {None}
    evaluate = partial(binac_fast.evaluate, run, eval_data=rows(4, 50), quiet=True)
    assert accuracies(evaluate(reward=paying(0, 1)).metrics) == {}
    assert evaluate(reward=paying(0, 1), accuracy_threshold=1).metrics["accuracy"] == 0.5


def test_an_earlier_checkpoint_has_no_accuracy_that_its_run_has_lost(train, tmp_path):
    run = train(by_step((0, 1), (1, 3), (1, 3)), save_every=1)
    first = checkpoints(run.path)[0]
    assert "accuracy" in run.evaluations[0]
    assert main(["export", str(first), "--output", str(tmp_path / "public"), "--no-merge"]) == 0
    assert "| Step | Mean reward |" in (tmp_path / "public/README.md").read_text()
    evaluate = partial(binac_fast.evaluate, first, reward=paying(0, 1), eval_data=rows(4, 50), quiet=True)
    assert accuracies(evaluate().metrics) == {}
    assert evaluate(task="math").metrics["accuracy"] == 0.5


def test_accuracies_from_before_a_threshold_was_given_are_not_compared_with_later_ones(train, capsys):
    """At first every reply is a near miss, which passes for right."""
    best = []

    class Watch(TrainerCallback):
        def on_train_end(self, args, state, control, **_):
            best.append(state.best_metric)

    reward, given = by_step((1,), (0,)), {"eval_split": "validation", "eval_data": None}
    train(reward, steps=0, **given)
    train(reward, steps=1, resume=True, accuracy_threshold=3, callbacks=[Watch], quiet=False, **given)
    shown = capsys.readouterr().out
    assert best == [0] and "Step 1 did best" in shown and "Before: reward 1.000" in shown


def test_a_scale_that_ties_is_not_called_right(train):
    def reward(completions, trainer_state):
        return (
            [1 + 4 * score for score in varied(completions)]
            if not trainer_state.global_step
            else [1] * len(completions)
        )

    with pytest.raises(UserError, match=r"no reply had an advantage.*without a reward$"):
        train(reward, steps=9, patience=2)


@pytest.mark.parametrize("first", [0.0, 0.05])
def test_a_reward_that_rises_below_one_decides_early_stopping_and_the_best_checkpoint(train, tmp_path, first):
    reward = by_step((first,), (0.1,), (0.2,), (0.4,), (0.3,), (0.2,), (0.9,))
    given = {"steps": 6, "eval_every": 1, "eval_split": "validation", "eval_data": None, "keep_checkpoints": 1}
    with pytest.raises(UserError, match="no reply had an advantage"):  # its groups are all tied
        train(reward, callbacks=[EarlyStoppingCallback(2)], **given)
    assert len(read_log(tmp_path / "run", "metrics")) == 5 and list(checkpoints(tmp_path / "run")) == [3, 5]


def test_an_accuracy_that_is_withdrawn_does_not_hold_the_best_place(train, capsys):
    """It is 1 at first, and the weight makes every later reward lower than that."""
    given = {"eval_every": 1, "eval_split": "validation", "eval_data": None, "reward_weights": [0.1], "quiet": False}
    train(by_step((1,), (3,), (2,)), **given)
    shown = capsys.readouterr().out
    assert "Step 1 did best" in shown and "Before: reward 0.100" in shown


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "sdpo"},
        {"method": "golf"},
        {"method": "fcp", "offline_steps": 0},
        {"method": "nlac", "replay_batch": 2},
        {"method": "binac", "critique_on": "unsolved", "max_feedback_tokens": 2},
    ],
)
def test_a_method_that_reads_verdicts_asks_for_a_threshold(train, tmp_path, changes):
    with pytest.raises(UserError, match=r"reward gives rewards other than 0 and 1.*--accuracy-threshold"):
        train(paying(1, 2, 3), steps=1, **changes)
    assert not read_log(tmp_path / "run", "metrics")
    run = train(paying(1, 2, 3), steps=1, resume=True, accuracy_threshold=3, **changes)
    lines = [line for line in read_log(run.path, "samples") if line["step"] and line["reward"] is not None]
    assert all(line["correct"] == (line["reward"] == 3) for line in lines) and len(run.metrics) == 1


@pytest.mark.parametrize(("reward", "success", "accuracy"), [(1, None, 1), (2, None, None), (2, False, 0)])
def test_an_environments_total_follows_the_same_rule(tiny_model, reward, success, accuracy):
    class Game(Environment):
        problems = classmethod(lambda cls: [Problem(f"Game {n}.") for n in range(20)])

        def reset(self, problem):
            pass

        def step(self, action):
            return Outcome(reward=reward, done=True, success=success)

    result = binac_fast.evaluate(
        model=tiny_model(), env=Game, method="grpo", max_new_tokens=2, device="cpu", quiet=True
    )
    assert result.metrics.get("accuracy") == accuracy


def test_dynamic_sampling_drops_groups_that_differ_only_in_a_length_penalty(train, tmp_path):
    def brief(completions):
        return [-sum(map(ord, text)) / 1e6 for text in completions]

    def kept(**changes):
        given = {"steps": 1, "eval_size": 0, "dynamic_sampling": True, "max_oversampling": 2}
        return train([paying(0, 1), brief], **given | changes).metrics[0]["dynamic_sampling/kept"]

    assert kept(accuracy_reward="reward", out=tmp_path / "known") == 0
    assert kept(out=tmp_path / "unknown") == 2


@pytest.mark.parametrize("seed", range(8))
def test_dynamic_sampling_follows_the_whole_step_in_any_order(seed):
    """The second function is a length penalty. In odd cases one group shows that a 1 is no verdict."""
    groups = [(0, 0), (1, 1), (0, 1), (1, 3 if seed % 2 else 0)]
    random.Random(seed).shuffle(groups)

    class Silent(Policy):
        def reply(self, messages, adapter, params):
            return Completion(messages, self.engine.chat.encode(messages), [1], "", adapter)

    def penalty(completions):
        return [value for value, _ in zip(cycle([0, -0.1]), completions)]

    rewards = [scripted(value for group in groups for value in group), penalty]
    given = {"reward": rewards, "accuracy_reward": "reward", "dynamic_sampling": True, "group_size": 2}
    (update,) = stage(Grpo, Silent(), accuracy_threshold=None, **given).collect([Problem("?")] * 4, 1).updates
    assert len(update.examples) == (8 if seed % 2 else 4)


def test_an_evaluation_gives_the_counts_behind_its_score(tiny_model, capsys):
    data = rows(5) + [{"prompt": f"{n} " * 200, "answer": "0"} for n in range(10, 25)]
    given = {"model": tiny_model(), "eval_data": data, "max_prompt_tokens": 100, "max_new_tokens": 2, "device": "cpu"}
    rewards = {"reward": [paying(1, None, None, None, None), varied], "accuracy_reward": "reward"}
    metrics = binac_fast.evaluate(**given, **rewards, method="grpo", eval_samples=2).metrics
    assert [metrics[name] for name in ("accuracy", "graded", "answers", "problems", "too_long")] == [1, 2, 10, 5, 15]
    assert "on 2 of 10 answers (8 were not graded); 15 of 20 problems were too long" in capsys.readouterr().out

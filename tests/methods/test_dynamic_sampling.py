"""Real runs whose problems say whether their group gets an advantage."""

import json
import os
import time
from collections import Counter

import pytest

import binac_fast
from binac_fast import UserError
from binac_fast.data.order import draw
from binac_fast.methods.grpo.method import Grpo
from binac_fast.problem import Problem
from binac_fast.runs.folder import read_log
from tests.commands import small
from tests.methods.staging import Staged, scripted, stage
from tests.runs.test_resume import outcome
from tests.tiny import make_engine

ROWS, USEFUL, PROBLEMS, GROUP = 30, 10, 3, 2


def mixed(prompts, completions, **_):
    """The replies to the first few problems get rewards that differ, and all others get 0."""
    time.sleep(0.07 * (int(prompts[0]) % 2 and "SLOW_GRADER" in os.environ))
    pairs = zip(prompts, completions, strict=True)
    return [sum(map(ord, text)) / 1e6 if int(prompt) < USEFUL else 0.0 for prompt, text in pairs]


@pytest.fixture(scope="module")
def train(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name, numbers in {"train": range(ROWS), "test": [99]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": str(n)}) + "\n" for n in numbers))
    common = {"method": "grpo", "dynamic_sampling": True, "problems": PROBLEMS, "group_size": GROUP, "quiet": True}
    common |= {"data": folder / "train.jsonl", "eval_data": folder / "test.jsonl", "reward": [f"{__file__}:mixed"]}

    def run(out, **changes):
        settings = small(tiny_model(), out, accuracy_threshold=None) | common | changes
        return binac_fast.train(**{name: value for name, value in settings.items() if value is not None})

    return run


def replies(run, step=None):
    return [line for line in read_log(run.path, "samples") if line["split"] == "train" and step in (None, line["step"])]


def numbers(run, step=None):
    return [int(line["messages"][-1]["content"]) for line in replies(run, step)[::GROUP]]


def test_a_step_draws_on_in_the_datas_order_until_it_has_its_share(train, tmp_path):
    run, tokens = train(tmp_path, steps=3), 0
    assert numbers(run) == draw(range(ROWS), 0, 0, len(numbers(run)))
    for line in run.metrics:
        drawn, lines = numbers(run, line["step"]), replies(run, line["step"])
        assert line["dynamic_sampling/drawn"] == len(drawn)
        assert line["dynamic_sampling/kept"] == sum(number < USEFUL for number in drawn) >= PROBLEMS
        tokens += sum(reply["tokens"] for reply in lines)
        assert line["generated_tokens"] == tokens


def test_the_logged_reward_is_that_of_a_step_without_the_filter(train, tmp_path):
    (ours,), (plain,) = (train(tmp_path / str(on), steps=1, dynamic_sampling=on).metrics for on in (True, False))
    assert ours["generated_tokens"] > plain["generated_tokens"]
    for name in ("reward", "reward_std", "rewards/mixed/mean", "frac_reward_zero_std"):
        assert ours[name] == plain[name] > 0


def test_groups_without_an_advantage_leave_the_loss_and_its_normaliser(tiny_model):
    """The last group's only advantages are those of replies that were cut off."""
    rewards, lengths = [1, 1, 1, 1, 0, None, None, 1, None, 0, 1, 2], [2, 2, 2, 3, 2, 1, 2, 2, 2, 4, 2, 4]
    settings = {"group_size": 3, "max_new_tokens": 4, "mask_truncated_completions": True, "beta": 0.1}
    policy = Staged(make_engine(tiny_model(), "all"), lengths)
    result = stage(Grpo, policy, scripted(rewards), dynamic_sampling=True, accuracy_threshold=None, **settings).collect(
        [Problem("?")] * 4, 1
    )
    (update,) = result.updates
    assert ([example.completion for example in update.examples], update.normaliser) == (result.samples[3:6], 6)


@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_a_model_that_solves_nothing_or_everything_meets_the_bound(train, tmp_path, reward):
    with pytest.raises(UserError, match="no reply had an advantage in the last 2 steps"):
        train(tmp_path, reward=lambda prompts, **_: [reward] * len(prompts), max_oversampling=4, steps=9, patience=2)
    lines = read_log(tmp_path, "metrics")
    assert [(line["dynamic_sampling/drawn"], line["dynamic_sampling/kept"]) for line in lines] == [(12, 0)] * 2


def test_further_draws_count_towards_the_token_budget(train, tmp_path):
    assert len(train(tmp_path, steps=9, token_budget=2 * PROBLEMS * GROUP * 5).metrics) == 1


@pytest.mark.parametrize("staleness", [0, 1])
def test_an_epoch_is_one_pass_and_the_schedule_follows_it(train, tmp_path, staleness):
    run = train(tmp_path, steps=None, epochs=1, max_staleness=staleness, lr_schedule="linear", lr=0.001)
    assert set(numbers(run)) == set(range(ROWS))
    assert set(numbers(run)[: -len(numbers(run, len(run.metrics)))]) != set(range(ROWS))
    assert max(Counter(numbers(run)).values()) <= 2
    order, seen = draw(range(ROWS), 0, 0, ROWS), set()
    for line in run.metrics:
        passed = next(place for place, number in enumerate(order) if number not in seen)
        assert line["learning_rate"] == pytest.approx(0.001 * (1 - passed // PROBLEMS * PROBLEMS / ROWS))
        seen.update(numbers(run, line["step"]))


@pytest.mark.parametrize("staleness", [0, 1])
def test_neither_a_resume_nor_a_slow_grader_changes_the_run(train, tmp_path, monkeypatch, staleness):
    whole = train(tmp_path / "whole", steps=4, max_staleness=staleness)
    monkeypatch.setenv("SLOW_GRADER", "1")
    train(tmp_path / "halves", steps=2, max_staleness=staleness)
    assert outcome(train(tmp_path / "halves", steps=4, resume=True).path) == outcome(whole.path)


def test_no_problem_is_skipped_or_repeated_when_the_staleness_changes(train, tmp_path):
    train(tmp_path, steps=1, max_staleness=2)
    run = train(tmp_path, steps=4, max_staleness=0, resume=True)
    assert Counter(numbers(run)) == Counter(draw(range(ROWS), 0, 0, len(numbers(run))))

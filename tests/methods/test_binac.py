"""The estimator under the paper's protocol, and what each role may read."""

import itertools
import math
import re
from dataclasses import replace

import pytest
import torch

from binac_fast.config.templates import fill
from binac_fast.methods.groups import leave_one_out
from binac_fast.problem import Problem
from tests.methods.game import PROBLEM, REWARDS, Game, chance, estimate, method
from tests.methods.staging import Staged, assert_same_update, scripted
from tests.tiny import make_engine, peft_twin, twin_logp


def expected_gradient(game, binac):
    """One step holds every tree that there is."""
    config = binac.config
    draws = config.group_size * (1 + config.feedbacks * (1 + config.revisions))
    game.spelled = {str(choices): iter(choices) for choices in itertools.product((0, 1), repeat=draws)}
    result = binac.collect(list(map(Problem, game.spelled)), step=1)
    assert sum(map(chance, result.trees)) == pytest.approx(1)
    return estimate(game, result)


def exact_gradient(game):
    """Of E[R(attempt) + R(revision)]."""
    attempt, feedback, revision = (logits.softmax(-1) for logits in game.logits.values())
    first, final = (
        torch.tensor([REWARDS[f"{role} {n}"] for n in "01"], dtype=torch.float64) for role in ("attempt", "revision")
    )
    return game.gradient(attempt @ first + torch.einsum("y,yf,yfa,a->", attempt, feedback, revision[:, :2], final))


@pytest.mark.parametrize("shape", [(2, 2, 1), (1, 2, 2), (1, 3, 1), (1, 2, 3), (2, 1, 2), (3, 1, 1)])
def test_the_expected_gradient_is_the_games_for_any_tree_shape(shape):
    game = Game()
    binac = method(game, *shape, utility_weight=0, critic="learned" if shape[1] > 1 else "frozen")
    expected = exact_gradient(game)
    if shape[0] == 1:
        expected[:2] = 0  # a lone attempt has no baseline, and is not trained on
    if shape[1] == 1:
        expected[2:6] = 0
    if shape[1:] == (1, 1):
        expected[6:] = 0
    torch.testing.assert_close(expected_gradient(game, binac), expected, atol=1e-12, rtol=1e-9)


def test_gain_only_scales_the_revisions_gradient_and_influence_turns_it():
    game = Game()
    plain, gain, influence = (
        expected_gradient(game, method(game, 2, 2, 1, utility=utility, utility_weight=weight))
        for utility, weight in [("gain", 0), ("gain", 1), ("influence", 1)]
    )
    torch.testing.assert_close(gain[6:], 2 * plain[6:])
    assert torch.cosine_similarity(influence[6:], plain[6:], dim=0) < 0.999
    for gradient in (gain, influence):
        torch.testing.assert_close(gradient[:2], plain[:2])  # the utility never reaches the attempt


def test_scores_and_baselines_of_one_tree():
    game = Game()
    game.play([0, 0, 1, 0, 1, 1, 1])
    actor, critic = method(game, 1, utility_weight=0.5).collect([PROBLEM], step=1).updates
    q = (-0.3 + 1.0) / 2
    assert [(e.reward, e.baseline, e.weight) for e in critic.examples] == [
        pytest.approx((q + 0.5 * (q - 1), 1.0, 1 / 2)),
        pytest.approx((1.0, q + 0.5 * (q - 1), 1 / 2)),
    ]
    logp = game.logits["revision"][0].log_softmax(-1).tolist()
    utilities = [
        (r - 0.2) * math.tanh(max(0, logp[f][a] - logp[2][a]))
        for f, a, r in [(0, 0, -0.3), (0, 1, 1), (1, 1, 1), (1, 1, 1)]
    ]
    revisions = actor.examples[1:]
    assert [e.utility for e in revisions] == pytest.approx(utilities)
    assert revisions[0].baseline == pytest.approx(1 + 0.5 * sum(utilities[1:]) / 3)
    assert {e.weight for e in revisions} == {1 / 4}


def test_only_revisions_whose_reward_changed_are_scored_again():
    game = Game()
    game.play([0, 0, 1, 0, 1, 1, 1])
    method(game, 1, reward=lambda completions: [float(c == "revision 0") for c in completions]).collect([PROBLEM], 1)
    assert game.scored == 1


@pytest.mark.parametrize(
    ("settings", "step", "trained"),
    [
        ({}, 1, {"actor": 10, "critic": 4}),
        ({"actor": "frozen"}, 1, {"critic": 4}),
        ({"critic": "frozen"}, 1, {"actor": 10}),
        ({"critic": "shared"}, 1, {"actor": 14}),
        ({"critic_every": 2}, 1, {"actor": 10}),
        ({"critic_every": 2}, 2, {"actor": 10, "critic": 4}),
    ],
)
def test_who_is_trained(settings, step, trained):
    game = Game()
    game.play(itertools.cycle([0, 1, 1]))
    updates = method(game, **settings).collect([PROBLEM], step).updates
    assert {update.adapter: len(update.examples) for update in updates} == trained
    assert all(example.completion.adapter == update.adapter for update in updates for example in update.examples)


def test_equal_rewards_and_a_group_of_one_have_exactly_no_advantage():
    assert leave_one_out([0.2] * 8, 8) == [0.2] * 8
    assert leave_one_out([0.1] * 4, 4) == [0.1] * 4
    assert leave_one_out([0.7, None], 1) == [0.7, None]


def test_a_reply_without_a_reward_is_not_trained_on_and_is_no_zero():
    game = Game()
    game.play([0, 0, 1, 0, 1, 1, 1])
    binac = method(game, 1, reward=lambda completions: [None if c == "revision 0" else 1.0 for c in completions])
    updates = binac.collect([PROBLEM], 1).updates
    assert [len(update.examples) for update in updates] == [4, 2]
    assert not any(example.advantage(update.objective) for update in updates for example in update.examples)


def test_no_answer_or_verdict_reaches_a_prompt_in_evaluation_and_only_the_critic_reads_diagnostics():
    def telling(completions, answer):
        return [(1.0, f"VERDICT {gold}") for gold in answer]

    game = Game()
    task = {"reward": telling, "diagnose": lambda problems, replies: ["VISIBLE"] * len(replies)}
    binac = method(game, **task, eval_rounds=2, eval_controls=True)
    game.play(itertools.cycle([0, 1]))
    binac.evaluate([PROBLEM, replace(PROBLEM)])
    assert not re.search("VERDICT|GOLD", str(game.seen))
    assert all(("VISIBLE" in str(messages)) == (game.state(messages)[0] == "feedback") for messages in game.seen)
    game.play(itertools.cycle([0, 1]))
    binac.collect([PROBLEM], 1)
    assert all(("VERDICT" in str(messages)) == (game.state(messages)[0] == "feedback") for messages in game.seen)


def test_evaluation_revises_right_answers_too_and_reports_the_controls():
    game = Game()
    task = {"reward": lambda completions: [float(text.endswith("1")) for text in completions]}
    attempts, feedbacks, revisions, controls = [1, 0, 0], [0, 1, 1], [0, 1, 1], [1, 1, 1, 0, 0, 0]
    game.play(attempts + feedbacks + revisions + controls)
    metrics = method(game, **task, eval_controls=True).evaluate([replace(PROBLEM) for _ in range(3)]).metrics
    assert metrics == {
        "attempt_accuracy": [1, 0, 0],
        "accuracy": [0, 1, 1],
        "fixed": [0, 1, 1],
        "broken": [1, 0, 0],
        "attempt_reward": [1, 0, 0],
        "reward": [0, 1, 1],
        "rewards/<lambda>/mean": [0, 1, 1],
        "no_feedback_accuracy": [1, 1, 1],
        "swapped_feedback_accuracy": [0, 0, 0],
    }
    assert [game.state(messages)[1] for messages in game.seen[9:]] == [(1, 2), (0, 2), (0, 2), (1, 1), (0, 1), (0, 0)]


@pytest.mark.parametrize("masking", [False, True])
def test_the_gradients_are_the_formulas_and_a_masked_reply_still_counts_in_baselines(tiny_model, masking):
    engine = make_engine(tiny_model(), "reply", dtype="float32")
    lengths = [4, 2, 3, 1, 2, 3, 1, 4, 3, 4]  # 4 cuts off an attempt or a revision, and 3 a feedback
    sizes = {"max_new_tokens": 4, "max_feedback_tokens": 3, "utility_weight": 0, "mask_truncated_completions": masking}
    result = method(Staged(engine, lengths), 2, 2, 1, scripted([1, 0, 0, 1, 0.25, 0]), **sizes).collect([PROBLEM], 1)
    turns = result.samples
    scores = {"actor": {0: 1.375 / 2, 1: -1.375 / 2, 6: -1 / 4, 7: 1 / 4, 8: 1 / 16, 9: -1 / 16}}
    scores["critic"] = {2: -1 / 4, 3: 1 / 4, 4: 1 / 16, 5: -1 / 16}  # each is the advantage times the weight
    assert [n for n, turn in enumerate(turns) if turn.cut_off] == [0, 2, 5, 7, 9]
    for update in result.updates:
        twin, masked = peft_twin(tiny_model(), engine, update.adapter), (0, 7, 9) if masking else ()
        kept = [(turns[n], score) for n, score in scores[update.adapter].items() if n not in masked]
        gain = sum(score * (twin_logp(twin, turn) - torch.tensor(turn.logp)).exp().sum() for turn, score in kept)
        assert_same_update(engine, update, twin, -gain / 4)


def test_filled_in_text_and_other_braces_stay_text():
    assert fill(r"{feedback} \boxed{x} {attempt}", feedback=r"{attempt} \1", attempt="a") == r"{attempt} \1 \boxed{x} a"

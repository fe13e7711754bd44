"""The estimator on a game small enough to enumerate, and what each role may read."""

import itertools
import math
import re
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from binac_fast.methods._groups import leave_one_out
from binac_fast.methods._templates import fill
from binac_fast.methods.binac import Binac
from binac_fast.model.chat import Context
from binac_fast.problem import Problem
from binac_fast.types import Completion
from tests.methods.staging import Policy, Staged, assert_same_update, scripted, stage
from tests.tiny import make_engine, peft_twin, twin_logp

TEMPLATES = {"critique_template": "critique {diagnostics}", "revision_template": "revise {feedback}"}
REWARDS = {"attempt 0": 0.2, "attempt 1": -0.2, "revision 0": -0.3, "revision 1": 1.0}
PROBLEM = Problem("x", {"answer": "GOLD"})


class Game(Policy):
    """A policy with two replies in every state. It plays the choices that it is given, or that a problem spells."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        shapes = {"attempt": (2,), "feedback": (2, 2), "revision": (2, 3, 2)}  # the third feedback is "Try again."
        self.logits = {
            k: torch.randn(s, generator=generator, dtype=torch.float64).requires_grad_() for k, s in shapes.items()
        }
        with torch.no_grad():
            for logits in self.logits.values():
                logits *= 0.3
            self.logits["revision"][:, 2] = torch.tensor([[2.0, -2.0], [-2.0, 2.0]])  # so that feedback matters
        self.play([])

    def play(self, choices):
        self.choices, self.spelled, self.seen = iter(choices), {}, []

    def state(self, messages):
        if len(messages) == 1:
            return "attempt", ()
        attempt, request = int(messages[1]["content"][-1]), messages[2]["content"]
        if request.startswith("critique"):
            return "feedback", (attempt,)
        return "revision", (attempt, 2 if "Try again" in request else int(request[-1]))

    def logp(self, reply):
        role, index = self.state(reply.messages)
        return self.logits[role][index].log_softmax(0)[reply.ids[0]]

    def reply(self, messages, adapter, params):
        choice = next(self.spelled.get(messages[0]["content"], self.choices))
        reply = Completion(messages, Context((), 0), [choice], f"{self.state(messages)[0]} {choice}", adapter)
        self.seen.append(messages)
        return replace(reply, logp=[self.logp(reply).item()])

    def score(self, replies, adapter):
        self.scored = len(replies)
        return [[self.logp(reply).item()] for reply in replies]

    def gradient(self, value):
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(value, list(self.logits.values()), materialize_grads=True)]
        )


def reward(completions, **_):
    return [REWARDS[text] for text in completions]


def method(game, i=2, j=2, k=2, reward=reward, **settings):
    return stage(Binac, game, reward, **{"group_size": i, "feedbacks": j, "revisions": k} | TEMPLATES | settings)


def expected_gradient(game, binac):
    """One step holds every tree that there is."""
    config, factors = binac.config, defaultdict(float)
    draws = config.group_size * (1 + config.feedbacks * (1 + config.revisions))
    game.spelled = {str(choices): iter(choices) for choices in itertools.product((0, 1), repeat=draws)}
    result = binac.collect(list(map(Problem, game.spelled)), step=1)
    chances = {tree.problem.prompt: math.exp(sum(turn.logp[0] for turn in tree.turns)) for tree in result.trees}
    assert sum(chances.values()) == pytest.approx(1)
    for update in result.updates:
        for example in update.examples:
            reply = example.completion
            factor = chances[reply.messages[0]["content"]] * example.weight * example.advantage(update.objective)
            factors[*game.state(reply.messages), reply.ids[0]] += factor
    return game.gradient(sum(f * game.logits[role][at].log_softmax(0)[n] for (role, at, n), f in factors.items()))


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
    engine = make_engine(tiny_model(), "reply")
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

"""Bi-NAC's estimators beyond the paper's: critiques of unsolved problems, a hidden attempt, distillation, no critic."""

import itertools
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from binac_fast import UserError
from binac_fast.model.chat import Context
from binac_fast.problem import Problem
from binac_fast.rewards import Score
from binac_fast.rollout import RolloutContext
from binac_fast.types import Completion
from tests.methods.game import PROBLEM, REWARDS, Game, chance, distilled, estimate, method
from tests.methods.staging import Policy, Staged, assert_same_update, descend, of_role, scripted
from tests.tiny import make_engine, peft_twin, twin_logp

Q = 0.25
# The draws of two attempts on each side of Q, with their probabilities. One order will do: the attempts come in both.
DRAWS = {(0.1, 0.2): Q**2, (0.1, 0.9): 2 * Q * (1 - Q), (0.8, 0.9): (1 - Q) ** 2}
UNSOLVED = {"critique_on": "unsolved", "critique_share": 0, "max_critiqued": None}


def verdicts(completions, **_):
    """Attempt 0 and revision 1 are right."""
    return [Score(REWARDS[text], correct=REWARDS[text] > 0) for text in completions]


def echo(problems, replies):
    return [f"note {1 - int(reply[-1])}" for reply in replies]


def expected_gradient(game, binac, monkeypatch):
    """Over every draw, and every tree of two attempts that can follow it."""
    config, total, mass = binac.config, 0, 0
    below = config.feedbacks * (config.revisions + (config.critic != "diagnostics"))
    for draws, probability in DRAWS.items():
        monkeypatch.setattr(RolloutContext, "rng", lambda _, d=draws: SimpleNamespace(random=lambda _: np.array(d)))
        game.spelled = {}
        for attempts in itertools.product((0, 1), repeat=2):
            critiqued = sum(d < config.critique_share for d in draws) if 0 in attempts else config.max_critiqued or 2
            for rest in itertools.product((0, 1), repeat=critiqued * below):
                game.spelled[str(attempts + rest)] = iter(attempts + rest)
        result = binac.collect(list(map(Problem, game.spelled)), step=1)
        total, mass = total + probability * estimate(game, result), mass + probability * sum(map(chance, result.trees))
    assert mass == pytest.approx(1)
    return total


def stated_gradient(game, config):
    """What docs/methods.md says, for two attempts."""
    attempt, feedback, revision = (logits.softmax(-1) for logits in game.logits.values())
    first, final = (
        torch.tensor([REWARDS[f"{role} {n}"] for n in "01"], dtype=torch.float64) for role in ("attempt", "revision")
    )
    if config.critic == "diagnostics":
        feedback = 1 - torch.eye(2, dtype=torch.float64)
    if config.revision_context == "problem":
        revision = revision[[0, 0]]
    pairs = torch.outer(attempt, attempt).detach()  # of an attempt and its sibling
    if not config.critique_share:
        pairs = pairs * torch.tensor([[0, 0], [0, 1]])
    joint = torch.einsum("ys,yf,yfa->ysa", pairs, feedback, revision[:, :2])
    advantage = final - ((first[:, None] + first) / 2)[..., None]
    imitation = (joint.detach() * advantage.clamp(min=0) * attempt.log()).sum()
    return game.gradient(attempt @ first + (joint * final).sum() + config.distill_weight * imitation)


@pytest.mark.parametrize(
    ("j", "k", "settings"),
    [
        (2, 1, {"critique_share": 0, "max_critiqued": 1, "revision_context": "problem", "distill_weight": 0.3}),
        (2, 2, {"critique_share": 0, "max_critiqued": 1, "revision_context": "problem", "critic": "shared"}),
        (2, 1, {"critique_share": Q, "max_critiqued": 1, "distill_weight": 0.3}),
        (2, 1, {"critique_share": Q, "critic": "diagnostics", "diagnose": echo, "distill_weight": 0.3}),
    ],
)
def test_the_expected_gradient_is_the_stated_one(monkeypatch, j, k, settings):
    game = Game()
    binac = method(game, 2, j, k, verdicts, utility_weight=0, critique_on="unsolved", **settings)
    expected = expected_gradient(game, binac, monkeypatch)
    torch.testing.assert_close(expected, stated_gradient(game, binac.config), atol=1e-12, rtol=1e-9)


def test_a_solved_problem_costs_no_feedback_and_its_attempts_keep_their_advantages():
    game = Game()
    game.play([0, 1, 1])
    result = method(game, 3, reward=verdicts, **UNSOLVED, distill_weight=1).collect([PROBLEM], 1)
    actor, critic = result.updates
    assert [e.advantage(actor.objective) for e in actor.examples] == pytest.approx([0.4, -0.2, -0.2])
    assert (len(game.seen), actor.terms, critic.examples) == (3, [], [])
    assert (result.metrics["frac_unsolved"], result.metrics["frac_critiqued"]) == ([0], [0, 0, 0])


@pytest.mark.parametrize(
    ("context", "critic", "roles"),
    [
        ("attempt", "learned", {"attempt", "feedback", "revision"}),
        ("attempt", "frozen", {"attempt", "revision"}),
        ("problem", "learned", {"attempt", "feedback"}),
        ("problem", "frozen", {"attempt"}),
    ],
)
def test_at_a_solved_problem_a_revision_that_cannot_see_the_attempt_is_not_trained(context, critic, roles):
    game = Game()
    game.play(itertools.cycle([0, 1]))
    settings = {"critique_share": 1, "revision_context": context, "critic": critic, "distill_weight": 1}
    result = method(game, 2, 2, 1, verdicts, **UNSOLVED | settings).collect([PROBLEM], 1)
    assert {e.completion.role for update in result.updates for e in (*update.examples, *distilled(update))} == roles
    assert len(game.seen) == (2 if roles == {"attempt"} else 10)


def test_the_share_is_drawn_for_each_attempt_and_seeded():
    def critiqued(step, seed=0):
        game = Game()
        game.play(itertools.repeat(0))
        binac = method(game, 8, 2, 1, verdicts, critique_on="unsolved", critique_share=Q, seed=seed)
        return binac.collect([PROBLEM] * 50, step).metrics["frac_critiqued"]

    assert critiqued(3, 1) != (first := critiqued(3)) == critiqued(3) != critiqued(4)
    assert np.mean(first) == pytest.approx(Q, abs=0.06)  # three standard deviations
    assert len({tuple(row) for row in np.reshape(first, (50, 8))}) > 20


def test_the_utility_compares_a_revision_with_its_own_attempt_and_a_hidden_attempt_stays_hidden(monkeypatch):
    monkeypatch.setattr(RolloutContext, "rng", lambda _: SimpleNamespace(random=lambda _: np.array([0.9, 0.1])))
    game = Game()
    game.play([0, 1, 0, 1, 1, 1])
    settings = {"critique_on": "unsolved", "max_critiqued": 1, "revision_context": "problem", "utility_weight": 0.5}

    def unsolved(completions, **_):
        return [Score(REWARDS[text], correct=False) for text in completions]

    actor, _ = method(game, 2, 2, 1, unsolved, **settings).collect([PROBLEM], 1).updates
    logp = game.logits["revision"][0].log_softmax(-1).detach()
    assert actor.objective.utility_weight == 0.5
    assert [e.utility for e in actor.examples[2:]] == pytest.approx((1.2 * (logp[:2, 1] - logp[2, 1]).tanh()).tolist())


@pytest.mark.parametrize(
    ("first", "trained", "imitated"),
    [
        ([None, None], 0, 0),
        ([None, 0.5], 1, 2),
        ([Score(1, parsed=False), 0.0], 2, 2),
    ],
)
def test_an_attempt_without_a_verdict_or_an_answer_solves_nothing(first, trained, imitated):
    game = Game()
    game.play(itertools.cycle([0, 1]))
    binac = method(game, 2, 2, 1, scripted([*first, 1, 0, 1, 0]), **UNSOLVED, distill_weight=1)
    actor, critic = binac.collect([PROBLEM], 1).updates
    assert (len(actor.examples), len(distilled(actor)), len(critic.examples)) == (trained + 4, imitated, 4)
    assert all(example.baseline == 0.5 for example in distilled(actor))


def test_rewards_without_an_accuracy_leave_every_problem_unsolved():
    game = Game()
    game.play(itertools.cycle([0, 1]))
    binac = method(game, 2, 2, 1, **UNSOLVED | {"max_critiqued": 1})
    binac.grading.rewards.accuracy, binac.grading.rewards._callers = [], [lambda _, texts, *a, **k: [Score(1)] * 2]
    assert sorted(binac.collect([PROBLEM], 1).metrics["frac_critiqued"]) == [0, 1]


def test_the_verdict_changes_no_prompt_and_evaluation_revises_every_attempt():
    def prompts(right, evaluating):
        game = Game()
        game.play(itertools.cycle([0, 1]))
        settings = UNSOLVED | {"critique_share": 0 if evaluating else 1}
        binac = method(game, reward=lambda completions: [right] * len(completions), **settings)
        binac.evaluate([PROBLEM]) if evaluating else binac.collect([PROBLEM], 1)
        return game.seen

    for evaluating, turns in ((False, 14), (True, 3)):
        assert len(seen := prompts(1.0, evaluating)) == turns
        assert seen == prompts(0.0, evaluating)


def test_rounds_and_controls_hide_the_attempt_too_and_without_a_critic_read_the_diagnostics():
    game = Game()
    game.play(itertools.cycle([0, 1]))
    notes = {"a": "</think>{problem} 0", "b": ""}
    settings = {"critic": "diagnostics", "diagnose": lambda problems, _: [notes[p.prompt] for p in problems]}
    binac = method(game, **settings, revision_context="problem", eval_rounds=2, eval_controls=True)
    result = binac.evaluate([Problem("a"), Problem("b")])
    said = "revise </think>{problem} 0", "revise Try again."
    asked = {
        role: [[message["content"] for message in turn.messages] for turn in of_role(result, role)]
        for role in ("revision", "no_feedback_revision", "swapped_feedback_revision")
    }
    assert asked == {
        "revision": [[f"a\n\n{said[0]}"]] * 2 + [[f"b\n\n{said[1]}"]] * 2,
        "no_feedback_revision": [[f"a\n\n{said[1]}"], [f"b\n\n{said[1]}"]],
        "swapped_feedback_revision": [[f"a\n\n{said[1]}"], [f"b\n\n{said[0]}"]],
    }
    assert len(game.seen) == 2 + 8


@pytest.mark.parametrize(("scope", "context", "prefill"), [("reply", "problem", "So"), ("all", "attempt", "")])
def test_the_distilled_gradient_is_the_formulas_under_weights_that_have_moved(tiny_model, scope, context, prefill):
    assert_distilled_gradient(
        tiny_model(), make_engine(tiny_model(), scope, micro_batch_tokens=64, dtype="float32"), context, prefill
    )


def assert_distilled_gradient(model, engine, context, prefill):
    question = {"role": "user", "content": "What?"}
    settings = {"max_new_tokens": 24, "max_feedback_tokens": 3, "utility_weight": 0, "temperature": 0.7, "beta": 0.5}
    settings |= {"distill_weight": 0.3, "revision_context": context, "mask_truncated_completions": True}
    policy, rewards = Staged(engine, [3, 3, 2, 2, 2, 20, 23, 24]), scripted([0.5, 0, 1, 0, 1])
    problem = Problem([question, {"role": "assistant", "content": "So"}])
    result = method(policy, 2, 3, 1, rewards, **UNSOLVED | {"max_critiqued": 1}, **settings).collect([problem], 1)
    update = result.updates[0]
    descend(engine, update, 0.01)
    twin, bare = peft_twin(model, engine), engine.chat.encode([question | {"prefill": prefill}])
    with torch.no_grad(), twin.disable_adapter():
        references = [twin_logp(twin, example.completion) for example in update.examples]
    loss = 0
    for example, reference in zip(update.examples, references, strict=True):
        logp, advantage = twin_logp(twin, example.completion), example.reward - example.baseline
        ratio, gap = (logp - torch.tensor(example.completion.logp)).exp(), reference - logp
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        loss += example.weight * (0.5 * (gap.exp() - gap - 1) - gain).sum()
    moved = twin_logp(twin, replace(of_role(result, "revision")[0], context=bare))  # the second is no better
    term = -0.3 / 3 * (1 - 0.25) * moved.sum()
    sums = assert_same_update(engine, update, twin, (loss + term) / 24)
    assert 0 < (moved < -5).sum() < len(moved)  # tokens that are new to the actor count like the others
    assert sums.metrics()["distill/loss"] == pytest.approx(term.item() / 24, rel=1e-4)
    assert sums.metrics()["distill/nll"] == pytest.approx(-moved.mean().item(), rel=1e-4)
    assert sums.tokens == 3 + 3 + 43


@pytest.mark.parametrize(("scope", "critic"), [("reply", "learned"), ("all", "learned"), ("reply", "shared")])
def test_the_critic_learns_from_the_base_models_feedbacks_by_the_stated_formula(tiny_model, scope, critic):
    engine = make_engine(tiny_model(), scope, dtype="float32")
    settings = {"max_new_tokens": 4, "max_feedback_tokens": 24, "utility_weight": 0, "explore_share": 0.5}
    policy, rewards = Staged(engine, [3, 2, 3, 20, 22, 2, 2, 2, 2]), scripted([0, 0, 0.5, 1, 0])
    result = method(policy, 1, 4, 1, rewards, critic=critic, **settings).collect([Problem("What?")], 1)
    feedbacks, update = of_role(result, "feedback"), result.updates[-1]
    assert [turn.adapter for turn in feedbacks] == [update.adapter] * 2 + [None] * 2
    twin, advantages = peft_twin(tiny_model(), engine, update.adapter), [-1 / 2, 1 / 6, 5 / 6, -1 / 2]
    turns = feedbacks[:2] + (of_role(result, "revision") if critic == "shared" else [])
    loss = -sum(a * (logp - logp.detach()).exp().sum() for a, logp in zip(
        advantages[:2] + advantages, [twin_logp(twin, turn) for turn in turns], strict=False
    ))  # fmt: skip
    imitation = -advantages[2] * twin_logp(twin, feedbacks[2]).sum()  # the fourth did worse than its siblings
    sums = assert_same_update(engine, update, twin, (loss + imitation) / 4 / 4)
    assert sums.metrics()["explore/loss"] == pytest.approx(imitation.item() / 4 / 4, rel=1e-4)


@pytest.mark.parametrize(
    ("share", "feedbacks", "critic", "explorers"),
    [
        (0.5, 4, "learned", 2),
        (0.5, 3, "learned", 1),
        (0.99, 2, "learned", 1),
        (0.58, 50, "learned", 29),
        (0.5, 4, "frozen", 0),
    ],
)
def test_the_base_model_writes_its_share_in_training_and_nothing_in_evaluation(share, feedbacks, critic, explorers):
    game = Game()
    game.play(itertools.cycle([0, 1]))
    binac = method(game, 1, feedbacks, 1, explore_share=share, critic=critic)
    writers = [turn.adapter for turn in of_role(binac.collect([PROBLEM], 1), "feedback")]
    assert writers == ["critic"] * (feedbacks - explorers) + [None] * explorers
    assert [turn.adapter for turn in of_role(binac.evaluate([PROBLEM]), "feedback")] == ["critic"]


@pytest.mark.parametrize(
    ("note", "quotes"),
    [("ab  cd\nef <think>", {"ab cd ef", "cd ef", "ef", "<think>"}), ("abcdefghijkl", {"abcdefgh"})],
)
def test_half_of_the_other_feedbacks_quote_the_diagnostics_and_reach_the_revision_as_text(note, quotes):
    class Plain(Policy):
        def reply(self, messages, adapter, params):
            return Completion(messages, Context((), 0), [0], "Hm.", adapter, logp=[0.0])

    settings = {
        "explore_share": 0.5,
        "max_feedback_tokens": 9,
        "utility_weight": 0,
        "diagnose": lambda p, _: [note] * len(p),
    }
    reward = lambda completions: [0] * len(completions)  # noqa: E731
    result = method(Plain(), 1, 8, 1, reward, **settings).collect([PROBLEM] * 20, 1)
    feedbacks, revisions = of_role(result, "feedback"), of_role(result, "revision")
    writers = [(turn.adapter, turn.text == "Hm.") for turn in feedbacks[:8]]
    assert writers == [("critic", True)] * 4 + [(None, True)] * 2 + [(None, False)] * 2
    assert {turn.text for turn in feedbacks} == quotes | {"Hm."}
    assert all(len(turn.ids) <= 9 and turn.parent.role == "attempt" for turn in feedbacks)
    assert all(turn.messages[-1]["content"] == f"revise {turn.parent.text}" for turn in revisions)
    unread = method(Plain(), 1, 8, 1, reward, **settings, critique_template="Why?").collect([PROBLEM], 1)
    assert {turn.text for turn in of_role(unread, "feedback")} == {"Hm."}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critique_share": 1.5}, "--critique-share 1.5"),
        ({"feedbacks": 100_000, "revisions": 100_000}, "--feedbacks and --revisions must not exceed 16,777,216"),
        ({"explore_share": 0.25}, "--explore-share 0.25 of 2 feedbacks is less than one"),
        ({"explore_share": 1}, "--explore-share 1"),
        ({"distill_weight": -1}, "--distill-weight -1"),
        ({"critic": "diagnostics", "init_critic": "folder"}, "--critic diagnostics has no adapter"),
        ({"critic": "diagnostics", "actor": "frozen"}, "--actor frozen needs --critic learned"),
        ({"critic": "frozen", "feedbacks": 1, "revisions": 1, **UNSOLVED}, "a lone revision teaches nothing"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        method(Game(), **settings)

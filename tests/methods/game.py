"""Bi-NAC on a game small enough to enumerate."""

import math
from collections import defaultdict
from dataclasses import replace

import torch

from binac_fast.methods.binac.method import Binac
from binac_fast.model.chat import Context
from binac_fast.problem import Problem
from binac_fast.types import Completion
from tests.methods.staging import Policy, stage

PAPER = {"critique_on": "all", "revision_context": "attempt", "distill_weight": 0.0}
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
        request = messages[-1]["content"]
        if len(messages) == 1 and "revise" not in request:
            return "attempt", ()
        attempt = int(messages[1]["content"][-1]) if len(messages) > 1 else 0  # a hidden one counts as the first
        if request.startswith("critique"):
            return "feedback", (attempt,)
        return "revision", (attempt, 2 if "Try again" in request else int(request[-1]))

    def logp(self, reply):
        role, index = self.state(reply.messages)
        return self.logits[role][index].log_softmax(0)[reply.ids[0]]

    def reply(self, messages, adapter, params):
        choice = next(self.spelled.get(messages[0]["content"].split("\n")[0], self.choices))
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
    return stage(
        Binac, game, reward, **{"group_size": i, "feedbacks": j, "revisions": k} | PAPER | TEMPLATES | settings
    )


def chance(tree):
    return math.exp(sum(sum(turn.logp or ()) for turn in tree.turns))


def distilled(update):
    return [example for term in update.terms for example in term.examples]


def estimate(game, result):
    """The sum of the trees' gradients, each times its chance. Each tree's prompt is its own, and one line."""
    chances, factors = {tree.problem.prompt: chance(tree) for tree in result.trees}, defaultdict(float)
    for update in result.updates:
        for example in (*update.examples, *distilled(update)):
            reply = example.completion
            factor = chances[reply.messages[0]["content"].split("\n")[0]] * example.weight
            factors[*game.state(reply.messages), reply.ids[0]] += factor * example.advantage(update.objective)
    return game.gradient(sum(f * game.logits[role][at].log_softmax(0)[n] for (role, at, n), f in factors.items()))

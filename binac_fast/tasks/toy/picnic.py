"""A game that a small critic can learn to judge: pick one of two things twice, by a rule that is never told.

Only animals may come. The reward arrives after the second pick, so the first is judged by what follows it.
"""

import random
from collections.abc import Sequence
from typing import ClassVar

from binac_fast.environments import Environment, Outcome
from binac_fast.errors import UserError
from binac_fast.problem import Problem
from binac_fast.rewards.columns import final_text
from binac_fast.tasks.base import ungraded
from binac_fast.tasks.toy.generated import GeneratedTask, turns

PICKS = 2
GAMES = 1000  # for training, and as many for evaluation
ANIMALS = "dog cat horse cow sheep goat lion bear duck frog mouse rabbit tiger wolf pig fox deer monkey owl snake"
THINGS = "chair lamp book cup clock table pen shoe knife hat box rope spoon bottle key coat plate brush drum bag"
HELD_OUT = 8  # the last words of each kind, which no training game has


class Picnic(Environment):
    def reset(self, problem: Problem) -> None:
        self.offers = list(problem.columns["offers"])

    def step(self, action: str) -> Outcome:
        """The reply must be the word alone, so naming both wins nothing."""
        pick = final_text(action).strip(" .\n").lower()
        if pick not in self.offers.pop(0) or pick not in ANIMALS.split():
            return Outcome("No.", done=True)
        return Outcome(f"Yes. {_request(self.offers[0])}") if self.offers else Outcome("Yes.", reward=1.0, done=True)


class PicnicTask(GeneratedTask):
    defaults: ClassVar = {"cpu": {"max_new_tokens": 3, "max_feedback_tokens": 2, "problems": 12}}
    multi_turn = True
    reward = staticmethod(ungraded)

    def problems(self) -> list[Problem]:
        return _games(slice(-HELD_OUT))

    def eval_problems(self) -> list[Problem]:
        return _games(slice(-HELD_OUT, None))

    def pose(self, question: str) -> Problem:
        """The question is the words on offer, two for each pick."""
        words = question.lower().replace(",", " ").split()
        offers = list(zip(words[::2], words[1::2], strict=False))
        if len(words) != 2 * PICKS or any(map(set(ANIMALS.split()).isdisjoint, offers)):
            raise UserError(f"for the task picnic, give words such as 'cat cup pen owl', not {question!r:.40}")
        return _game(offers)


def _games(words: slice) -> list[Problem]:
    """Draw games from this slice of the animals and of the things."""
    rng = random.Random(0)
    draws = ([rng.sample(kind.split()[words], PICKS) for kind in (ANIMALS, THINGS)] for _ in range(GAMES))
    return [_game([tuple(rng.sample(pair, 2)) for pair in zip(*kinds, strict=True)]) for kinds in draws]


def _game(offers: Sequence[Sequence[str]]) -> Problem:
    """The prompt starts with two finished picks, which show what a reply looks like but not the rule."""
    first, second, third = map(_request, [("north", "summer"), ("music", "seven"), offers[0]])
    prompt = turns(first, "summer", f"Yes. {second}", "music", f"Yes. {third}")
    return Problem(prompt, {"offers": tuple(offers)}, Picnic)


def _request(offer: Sequence[str]) -> str:
    return "Pick one: {} or {}?".format(*offer)

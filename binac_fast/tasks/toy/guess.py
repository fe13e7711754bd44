"""A game: find a digit in a range in three guesses, with the hints higher and lower. Perfect play always wins."""

import re
from typing import ClassVar

from binac_fast.environments import Environment, Outcome
from binac_fast.errors import UserError
from binac_fast.problem import Problem
from binac_fast.rewards.columns import final_text
from binac_fast.tasks.base import ungraded
from binac_fast.tasks.toy.generated import GeneratedTask, turns

GUESSES = 3
RANGES = [range(low, low + size) for size in (7, 6, 5) for low in range(11 - size)]
HELD_OUT = RANGES[1::4]


class GuessTheNumber(Environment):
    def reset(self, problem: Problem) -> None:
        self.allowed, self.number, self.left = problem.columns["allowed"], problem.columns["number"], GUESSES

    def step(self, action: str) -> Outcome:
        """A reply that names no number, several, or one outside the range wastes a guess."""
        named, self.left = set(re.findall(r"-?\d+", final_text(action))), self.left - 1
        if named == {str(self.number)}:
            return Outcome("Correct.", reward=1.0, done=True)
        if len(named) != 1 or not named <= set(map(str, self.allowed)):
            return Outcome(f"Not allowed. {_request(self.allowed)}", done=not self.left)
        guess = int(named.pop())
        return Outcome(f"{'Higher' if guess < self.number else 'Lower'} than {guess}.", done=not self.left)


class GuessTask(GeneratedTask):
    defaults: ClassVar = {"cpu": {"max_new_tokens": 4, "max_feedback_tokens": 6, "problems": 24}}
    multi_turn = True
    reward = staticmethod(ungraded)

    def problems(self) -> list[Problem]:
        return [_game(allowed, number) for allowed in RANGES if allowed not in HELD_OUT for number in allowed]

    def eval_problems(self) -> list[Problem]:
        return [_game(allowed, number) for allowed in HELD_OUT for number in allowed]

    def pose(self, question: str) -> Problem:
        """The question is the digit to find, which the actor is not shown."""
        if not re.fullmatch("[0-9]", question.strip()):
            raise UserError(f"for the task guess, give the digit to find, not {question!r:.40}")
        return _game(next(allowed for allowed in RANGES if int(question) in allowed), int(question))


def _game(allowed: range, number: int) -> Problem:
    """The prompt starts with a finished round, which shows the model what a reply looks like."""
    prompt = turns(_request(range(1, 4)), "2", f"Correct. {_request(allowed)}")
    return Problem(prompt, {"allowed": allowed, "number": number}, GuessTheNumber)


def _request(allowed: range) -> str:
    return f"Guess a number from {allowed[0]} to {allowed[-1]}."
